"""Matching a stored adapter to a model."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from itertools import combinations
from typing import NoReturn

import torch
from torch import nn

from backendmap.adapters import inject, peft_format, trainable
from backendmap.adapters.layers import AnyLora, Bias, Lora, get_loras
from backendmap.adapters.parameter_lora import ParameterLora, is_stored_transposed
from backendmap.adapters.renaming import Conversion, Factors
from backendmap.adapters.targets import ModuleIndex, is_bias
from backendmap.core import dispatch, fqn
from backendmap.core.messages import suggest
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.storage import ParamRef

_OTHER_MODEL = "Use the model that it was made for"
_NOT_A_TARGET = "its config does not have that among the target_modules"
_MAX_CHOICES = 8


class AdapterLoadPlan:
    """How a stored adapter is loaded into a model.

    The constructor runs all checks, changes nothing, and never communicates.
    """

    def __init__(
        self,
        model: nn.Module,
        config: peft_format.PeftConfig,
        tensors: dict[str, torch.Tensor],
        trained: set[str],
        conversion: Conversion,
    ) -> None:
        self._trained = trained
        self._model, self._config, self._layers = model, config, ModuleIndex(model)
        named = self._layers.named
        self._linears = [name for name in named if dispatch.kind_of(named[name]) == "linear"]
        self._where = config.path.with_name(peft_format.WEIGHTS)
        self._loras: dict[nn.Module, list[tuple[AnyLora, list[torch.Tensor]]]] = {}
        self._new_biases: list[nn.Module] = []
        self._writes: list[tuple[ParamRef, torch.Tensor]] = []
        if not tensors:
            raise ValueError(f"{self._where} holds no tensor. Save the adapter again.")
        factors: dict[tuple[str, bool], dict[int, Factors]] = defaultdict(dict)
        for key, value in tensors.items():
            stored, name, is_embedding = peft_format.parse_key(key)
            if is_embedding is not None and stored in conversion.sources:
                continue
            path, depth = peft_format.unnest(conversion.renamed.get(stored, stored), named)
            if path not in named:
                raise KeyError(
                    f"{self._where} has {key!r:.200}, and the model has no such layer."
                    f"{suggest(path, list(named))} Use the model that it was made for."
                )
            if is_embedding is None:
                self._plan_tensor(
                    ParamRef(traversal.join_name(path, name), named[path], name), value
                )
            else:
                factors[path, is_embedding].setdefault(depth, {})[name] = value
        for (path, is_embedding), nested in factors.items():
            self._plan_module(path, is_embedding, nested)
        self._plan_fused(conversion)
        self._check_ties()
        self._check_replaces_existing()
        self._is_new = bool(self._new_biases) or not trainable.adapted_layers(model)
        if self._is_new:
            trainable.before_params_change(model)
        full_tensor.warn_if_lossy([(ref, ref.piece()) for ref in self._existing_writes()])

    def _existing_writes(self) -> dict[ParamRef, torch.Tensor]:
        """Return the writes to tensors that the model has before the adapter is added."""
        new = self._new_biases
        return {
            ref: value for ref, value in self._writes if ref.name != "bias" or ref.layer not in new
        }

    def _check_shape(self, name: str, value: torch.Tensor, shape: tuple[int, ...]) -> None:
        if value.shape != shape or not value.is_floating_point():
            raise ValueError(
                f"{self._where}: the model and the config give {name} the shape {shape}, but it "
                f"is {value.dtype} of {tuple(value.shape)}. Use the model that it was made for."
            )

    def _plan_tensor(self, ref: ParamRef, value: torch.Tensor) -> None:
        layer = ref.layer
        if ref.name in (own.name for own in traversal.own_tensors("", layer)):
            full_tensor.check_assignable(ref, ref.piece(), value, ref.piece().shape)
        elif (
            ref.name == "bias"
            and self._config.is_bitfit
            and not inject.bias_unsupported_reason(self._layers, layer)
        ):
            self._check_shape(ref.path, value, trainable.weight_shape(layer)[:1])
            self._new_biases.append(layer)
        else:
            raise KeyError(
                f"{self._where} has {ref.path!r:.200}, and the model has no such tensor. Use the "
                "model that it was made for."
            )
        self._writes.append((ref, value))

    def _refuse(self, name: str, cause: str, hint: str = _OTHER_MODEL) -> NoReturn:
        raise ValueError(f"{self._where} has a LoRA for {name}, but {cause}. {hint}.")

    def _plan_module(self, path: str, is_embedding: bool, nested: dict[int, Factors]) -> None:
        """Plan a module's LoRAs, which are given by how deep PEFT has nested their wrappers."""
        layer, pairs = self._layers.named[path], [nested.get(i, {}) for i in range(len(nested))]
        if any(len(pair) < 2 for pair in pairs):
            self._refuse(path, "one of its two factors is missing", "Save the adapter again")
        own = [ref for ref in traversal.own_parameters(path, layer) if not ref.is_adapter]
        is_named = any(self._config.targets_parameter(ref.path) for ref in own)
        if is_embedding or not (is_named or self._layers.unsupported_reason(layer) or pairs[1:]):
            self._plan_layer(path, is_embedding, pairs[0])
            return
        for ref, pair in zip(
            self._find_parameters(path, own, pairs[::-1]), pairs[::-1], strict=True
        ):
            shape = ref.piece().shape
            if not _fits(ref, pair):
                found = " and ".join(str(tuple(pair[name].shape)) for name in Lora.names)
                self._refuse(ref.path, f"its factors of {found} do not fit the shape {shape}")
            factors = {
                n: peft_format.unflatten_factor(n, value, shape) for n, value in pair.items()
            }
            self._plan_parameter(ref, factors)

    def _find_parameters(
        self, path: str, own: list[ParamRef], pairs: list[Factors]
    ) -> list[ParamRef]:
        """Return the parameters that the pairs are for. PEFT's keys do not name them."""
        config, layer = self._config, self._layers.named[path]
        named = [ref for ref in own if config.targets_parameter(ref.path)]
        if len(named) == len(pairs):
            return named
        # PEFT has converted targets of transformers 4, where only linears could be targets.
        is_layer = dispatch.kind_of(layer) in ("linear", "embedding")
        possible = [
            ref
            for ref in own
            if ref in named or (not is_layer and config.may_convert(ref.path, self._linears))
            if any(_fits(ref, pair) for pair in pairs)
        ]
        choices = [
            refs
            for refs in combinations(possible[:_MAX_CHOICES], len(pairs))
            if set(named) <= set(refs) and all(map(_fits, refs, pairs))
        ]
        if len(choices) != 1 or possible[_MAX_CHOICES:]:
            if reason := not named and is_layer and self._layers.unsupported_reason(layer):
                self._refuse(path, reason)
            cause = f"target_parameters names {len(named)} of its parameters, not {len(pairs)}"
            self._refuse(path, cause, f"{_OTHER_MODEL}, and the config that it was saved with")
        return list(choices[0])

    def _plan_fused(self, conversion: Conversion) -> None:
        refs = self._layers.parameters()
        for source in conversion.sources:
            if self._config.excludes(source):
                self._refuse(source, _NOT_A_TARGET)
        loras = [self._plan_parameter(refs[path], pair) for path, pair in conversion.fused.items()]
        sizes = map(self._config.rank_and_alpha, conversion.sources)
        old = sorted({round(alpha / rank, 6) for rank, alpha in sizes})
        if old != (new := sorted({round(lora.scale, 6) for lora in loras})):
            warnings.warn(
                f"{self._where} has LoRAs of single experts with the scales {old}. PEFT gives them "
                f"{new} as it fuses them, and so does this. To keep a scale, give the fused "
                "parameter an entry in the config's alpha_pattern.",
                stacklevel=4,
            )

    def _plan_layer(self, path: str, is_embedding: bool, pair: Factors) -> None:
        layer = self._layers.named[path]
        if reason := self._layers.unsupported_reason(layer):
            self._refuse(path, reason)
        if is_embedding != (dispatch.kind_of(layer) == "embedding"):
            self._refuse(path, "it is of another kind")
        if self._config.excludes(path):
            self._refuse(path, _NOT_A_TARGET)
        lora = Lora(*self._config.rank_and_alpha(path), self._config.dropout, is_embedding)
        self._plan_lora(path, lora, pair)

    def _plan_parameter(self, ref: ParamRef, pair: Factors) -> AnyLora:
        config = self._config
        if reason := self._layers.parameter_unsupported_reason(ref):
            self._refuse(ref.path, reason)
        if config.dropout:
            cause = "a LoRA on a parameter can have no dropout, as in PEFT"
            self._refuse(ref.path, cause, 'Set "lora_dropout" to 0 in the config')
        rank, alpha = config.rank_and_alpha(ref.path)
        if not config.targets_parameter(ref.path):
            # The ranks of the linears that PEFT has fused add up.
            rank, alpha = config.rank_and_alpha(ref.path, max(pair["lora_B"].shape[-1] // rank, 1))
        lora: AnyLora = Lora(rank, alpha, 0.0, is_lookup=False)
        if not self._layers.is_linear_weight(ref):
            is_transposed = is_stored_transposed(ref.layer, ref.piece().shape)
            lora = ParameterLora(rank, alpha, is_transposed, ref.name)
        self._plan_lora(fqn.parent_name(ref.path), lora, pair)
        return lora

    def _plan_lora(self, path: str, lora: AnyLora, pair: Factors) -> None:
        layer, values = self._layers.named[path], [pair[name] for name in Lora.names]
        shapes = inject.lora_shapes(layer, lora)
        for name, value, shape in zip(lora.names, values, shapes, strict=True):
            self._check_shape(traversal.join_name(path, name), value, shape)
            if (lora.kind, lora.rank) in ((each.kind, each.rank) for each in get_loras(layer)):
                ref = ParamRef(traversal.join_name(path, name), layer, name)
                ref.check_not_meta()
                full_tensor.check_writable(ref, ref.piece())
        self._loras.setdefault(layer, []).append((lora, values))

    def _check_ties(self) -> None:
        refs_by_tensor = traversal.refs_by_tensor(traversal.tensor_refs(self._model))
        given = {(ref.layer, ref.name): value for ref, value in self._writes}
        for ref, value in self._existing_writes().items():
            for other in refs_by_tensor[id(ref.raw)]:
                other_value = given.get((other.layer, other.name))
                is_untied = (
                    self._config.in_modules_to_save(ref.path)
                    if other_value is None
                    else not other_value.equal(value)
                )
                if is_untied:
                    raise NotImplementedError(
                        f"{self._where} has {ref.path} separate from {other.path}, as "
                        "modules_to_save makes it, but the model ties them. Untie them first."
                    )

    def _check_replaces_existing(self) -> None:
        """Raise unless the model's current adapter is replaced entirely: the two must not mix."""
        adapted = trainable.adapted_layers(self._model)
        written = {(ref.layer, ref.name) for ref, _ in self._writes}
        written_tensors = {id(ref.raw) for ref in self._existing_writes()}
        for name, layer in self._layers.unique.items() if adapted else ():
            state = adapter_state.get_adapter_state(layer) or adapter_state.AdapterState()
            old = {lora.kind: lora.rank for lora in get_loras(layer)}
            new = {lora.kind: lora.rank for lora, _ in self._loras.get(layer, ())}
            owned = [*state.originals, *["bias"] * (Bias() in state.additions.values())]
            unreplaced = [
                own
                for own in owned
                if (layer, own) not in written
                and id(ParamRef(own, layer, own).raw) not in written_tensors
            ]
            if unreplaced or old != new:
                raise ValueError(
                    f"The model has an adapter that differs from that in {self._where.parent} at "
                    f"{name or 'its root'}. Call remove() or merge() first."
                )

    def apply(self) -> None:
        """Collective if the model is sharded: attach the adapter, and write its tensors."""
        trainable.freeze_base(self._model)
        for layer, loras in self._loras.items():
            for lora, values in loras:
                _set_lora(layer, lora, values)
        for layer in self._new_biases:
            inject.attach_bias(layer)
        existing = self._existing_writes()
        trained = [ref for ref in existing if self._is_trainable(ref)]
        for ref in existing:
            piece = ref.piece()
            # PEFT stores an adapted embedding whether or not it has changed.
            if ref in trained or not full_tensor.gather_full_tensor(piece).cpu().equal(
                existing[ref].to(piece.dtype)
            ):
                trainable.backup_original(ref)
        for ref, value in self._writes:
            full_tensor.write_local_shard(ref, ref.piece(), value)
        if self._is_new:
            trainable.set_requires_grad(trained, True)
            trainable.after_params_change(self._model)

    def _is_trainable(self, ref: ParamRef) -> bool:
        is_trained_bias = self._config.trains_biases and is_bias(ref.name)
        is_named = ref.path in self._trained or self._config.in_modules_to_save(ref.path)
        return ref.is_parameter and (is_trained_bias or is_named)


def _fits(ref: ParamRef, pair: Factors) -> bool:
    """Whether two matrices of PEFT's are factors for the parameter, of any rank."""
    shape, a, b = ref.piece().shape, pair["lora_A"], pair["lora_B"]
    if len(shape) not in (2, 3) or not all(shape) or a.dim() != 2 or b.dim() != 2:
        return False
    features = shape[-2:][:: -1 if is_stored_transposed(ref.layer, shape) else 1]
    is_whole = len(a) == b.shape[1] > 0 and len(a) % math.prod(shape[:-2]) == 0
    return is_whole and (len(b), a.shape[1]) == features


def _set_lora(layer: nn.Module, lora: AnyLora, values: list[torch.Tensor]) -> None:
    """Attach a LoRA, or put it in the place of the one that the layer has."""
    if lora.kind not in (each.kind for each in get_loras(layer)):
        inject.attach_lora(layer, lora, values)
        return
    adapter_state.ensure_adapter_state(layer).additions[lora.kind] = lora
    for name, value in zip(lora.names, values, strict=True):
        ref = ParamRef(name, layer, name)
        full_tensor.write_local_shard(ref, ref.piece(), value)
