"""Matching a stored adapter to a model."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from dataclasses import replace
from itertools import combinations
from typing import NoReturn

import torch
from torch import nn

from backendmap.adapters import (
    inject,
    inject_planner,
    peft_format,
    tokens,
    trainable,
    trained_weights,
)
from backendmap.adapters.layers import (
    FACTORS,
    LORA_BIAS,
    MAGNITUDE,
    AnyLora,
    Bias,
    Lora,
    get_adapters,
)
from backendmap.adapters.load_weights import Stored, WeightLoadPlan
from backendmap.adapters.parameter_lora import ParameterLora, is_stored_transposed
from backendmap.adapters.peft_config import PeftConfig
from backendmap.adapters.renaming import Conversion, Factors
from backendmap.adapters.replacements import TOKENS, WeightCopy
from backendmap.adapters.targets import ModuleIndex
from backendmap.adapters.trainable import Addition
from backendmap.core import dispatch, fqn
from backendmap.core.messages import suggest
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.adapter_state import DEFAULT, Adapter
from backendmap.model.storage import ParamRef

_OTHER_MODEL = "Use the model that it was made for"
_NOT_A_TARGET = "its config does not have that among the target_modules"
_MAX_CHOICES = 8
_OPTIONS = {MAGNITUDE: "use_dora", LORA_BIAS: "lora_bias"}


class AdapterLoadPlan:
    """How a stored adapter is loaded into a model.

    The constructor and `finish` run all checks, change nothing, and never communicate.

    Attributes:
        weights: the plan for the base model's tensors.
    """

    def __init__(
        self,
        model: nn.Module,
        config: PeftConfig,
        tensors: dict[str, torch.Tensor],
        trained: set[str],
        conversion: Conversion,
        adapter_name: str,
    ) -> None:
        self._model, self._config, self._layers = model, config, ModuleIndex(model)
        named, self._name = self._layers.named, adapter_name
        self._linears = [name for name in named if dispatch.kind_of(named[name]) == "linear"]
        self._where = f"The adapter in {config.path.parent}"
        self._additions: list[Addition] = []
        self._stored: Stored = []
        # What else than factors each layer's adapters have.
        self._vectors: dict[tuple[nn.Module, str], tuple[str, torch.Tensor]] = {}
        if not tensors:
            raise ValueError(f"{self._where} holds no tensor. Save the adapter again.")
        factors: dict[tuple[str, bool], dict[int, Factors]] = defaultdict(dict)
        for key, value in tensors.items():
            stored, name, is_embedding = peft_format.parse_key(key)
            if stored in conversion.sources and (is_embedding is not None or name in _OPTIONS):
                continue
            path, depth = peft_format.unnest(conversion.renamed.get(stored, stored), named)
            if path not in named:
                raise KeyError(
                    f"{self._where} has {key!r:.200}, and the model has no such layer."
                    f"{suggest(path, list(named))} {_OTHER_MODEL}."
                )
            if is_embedding is not None:
                factors[path, is_embedding].setdefault(depth, {})[name] = value
            elif name in (*_OPTIONS, TOKENS):
                self._vectors[named[path], name] = path, value
            else:
                ref = ParamRef(traversal.join_name(path, name), named[path], name)
                self._plan_tensor(ref, value)
        for (path, is_embedding), nested in factors.items():
            self._plan_module(path, is_embedding, nested)
        self._plan_fused(conversion)
        if config.has("ensure_weight_tying"):
            self._tie_loras()
        if config.has(tokens.OPTION):
            self._plan_tokens()
        for (_, name), (path, _) in self._vectors.items():
            raise ValueError(
                f"{self._where} has {name} for {path}, which {_OPTIONS.get(name, tokens.OPTION)} "
                "in its config does not account for. Use the config that it was saved with."
            )
        with_tokens = {each.layer for each in self._additions if each.adapter.indices}
        self.weights = WeightLoadPlan(
            model, self._layers, config, self._stored, trained, with_tokens, self._name
        )
        trained_weights.check_beside_default(model, self._layers, adapter_name)

    def _check_shape(self, name: str, value: torch.Tensor, shape: tuple[int, ...]) -> None:
        if value.shape != shape or not value.is_floating_point():
            raise ValueError(
                f"{self._where}: the model and the config give {name} the shape {shape}, but it "
                f"is {value.dtype} of {tuple(value.shape)}. {_OTHER_MODEL}."
            )

    def _plan_tensor(self, ref: ParamRef, value: torch.Tensor) -> None:
        layer = ref.layer
        added = {name for each in get_adapters(layer) for name in each.names}
        if ref.name in {own.name for own in traversal.own_tensors("", layer)} - added:
            self._stored.append((ref, value))
            return
        is_bitfit = ref.name == "bias" and self._config.is_bitfit
        if not is_bitfit or inject.bias_unsupported_reason(self._layers, layer):
            raise KeyError(
                f"{self._where} has {ref.path!r:.200}, and the model has no such tensor. "
                f"{_OTHER_MODEL}."
            )
        if self._name != DEFAULT:
            raise NotImplementedError(
                f"{self._where} has BitFit's new biases, which only the default adapter can have. "
                "Load it without an adapter_name."
            )
        self._check_shape(ref.path, value, trainable.weight_shape(layer)[:1])
        self._additions.append(inject.new_bias(layer, value))

    def _pop_vector(self, path: str, name: str, option: str) -> torch.Tensor:
        if (found := self._vectors.pop((self._layers.named[path], name), None)) is None:
            raise ValueError(
                f"{self._where} has {option} in its config, but no {name} for {path}. Use the "
                "config that it was saved with."
            )
        return found[1]

    def _plan_tokens(self) -> None:
        config = self._config
        is_tied = config.has("ensure_weight_tying")
        copied = {ref.layer for ref, _ in self._stored if config.in_modules_to_save(ref.path)}
        adapted = {each.layer for each in self._additions if isinstance(each.adapter, AnyLora)}
        for rows in tokens.choose_tokens(
            self._layers, config.token_indices, ensure_weight_tying=is_tied
        ):
            first, *others = rows.refs
            value = self._pop_vector(fqn.parent_name(first.path), TOKENS, tokens.OPTION)
            self._check_shape(
                f"{first.path}'s tokens", value, (len(rows.indices), first.piece().shape[1])
            )
            for ref in rows.refs:
                has_lora = ref.layer in adapted and not tokens.allows_lora(self._layers, ref.layer)
                if has_lora or ref.layer in copied:
                    raise NotImplementedError(
                        f"{self._where} has {tokens.OPTION} for {ref.path}, and also has its "
                        "layer in target_modules or modules_to_save. Load the adapter with PEFT."
                    )
            shared = [first]
            for ref in others:
                if (ref.layer, TOKENS) not in self._vectors and not tokens.peft_ties(self._model):
                    continue
                _, own = self._vectors.pop((ref.layer, TOKENS), ("", value))
                if own.equal(value):
                    shared.append(ref)
                else:
                    self._check_shape(f"{ref.path}'s tokens", own, tuple(value.shape))
                    self._additions += replace(rows, refs=[ref]).additions(self._name, own)
            self._additions += replace(rows, refs=shared).additions(self._name, value)

    def _tie_loras(self) -> None:
        """Give each head that has the factors of its tied embedding those very parameters."""
        loras = {each.layer: each for each in self._additions if isinstance(each.adapter, Lora)}
        for embedding in (each for each in loras.values() if _is_lookup(each.adapter)):
            a, b = embedding.values[:2]
            for ref in self._layers.tied_heads(embedding.layer):
                if (head := loras.get(ref.layer)) is None:
                    if self._config.ties_loras:
                        cause = f"{ref.path} lacks the factors that ensure_weight_tying gives it"
                        self._refuse("an embedding", cause, "Use the config that it was saved with")
                elif head.values[0].equal(b.T) and head.values[1].equal(a.T):
                    assert isinstance(head.adapter, Lora)
                    head.adapter = replace(head.adapter, is_tied=True)
                    head.values = [a, b, *head.values[2:]]
                elif self._config.ties_loras:
                    warnings.warn(
                        f"{self._where} has ensure_weight_tying, but other factors for {ref.path} "
                        "than for the embedding, as PEFT leaves them in half precision. They stay "
                        "apart, as they were trained.",
                        stacklevel=4,
                    )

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
            if not _factors_fit(ref, pair):
                found = " and ".join(str(tuple(pair[name].shape)) for name in FACTORS)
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
            if any(_factors_fit(ref, pair) for pair in pairs)
        ]
        choices = [
            refs
            for refs in combinations(possible[:_MAX_CHOICES], len(pairs))
            if set(named) <= set(refs) and all(map(_factors_fit, refs, pairs))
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
        config = self._config
        # PEFT takes a head out of the targets as it ties its LoRA.
        is_tied = (
            config.has("ensure_weight_tying") and self._layers.ties(trainable.weight_ref(layer))[1:]
        )
        if config.excludes(path) and not is_tied:
            self._refuse(path, _NOT_A_TARGET)
        if is_embedding and config.has("lora_bias"):
            self._refuse(path, "an embedding can have no lora_bias", "Turn that off in the config")
        flags = config.has("use_dora"), config.has("lora_bias")
        lora = Lora(
            *config.rank_and_alpha(path),
            config.dropout,
            is_embedding,
            *flags,
            adapter_name=self._name,
        )
        self._plan_lora(path, lora, pair)

    def _plan_parameter(self, ref: ParamRef, pair: Factors) -> AnyLora:
        config = self._config
        if reason := self._layers.parameter_unsupported_reason(ref):
            self._refuse(ref.path, reason)
        if config.dropout:
            cause = "a LoRA on a parameter can have no dropout, as in PEFT"
            self._refuse(ref.path, cause, 'Set "lora_dropout" to 0 in the config')
        for option in filter(config.has, _OPTIONS.values()):
            self._refuse(ref.path, f"a LoRA on a parameter cannot have {option}, as in PEFT")
        rank, alpha = config.rank_and_alpha(ref.path)
        if not config.targets_parameter(ref.path):
            # The ranks of the linears that PEFT has fused add up.
            rank, alpha = config.rank_and_alpha(ref.path, max(pair["lora_B"].shape[-1] // rank, 1))
        lora: AnyLora = Lora(rank, alpha, 0.0, is_lookup=False, adapter_name=self._name)
        if not self._layers.is_linear_weight(ref):
            is_transposed = is_stored_transposed(ref.layer, ref.piece().shape)
            lora = ParameterLora(rank, alpha, is_transposed, ref.name, self._name)
        self._plan_lora(fqn.parent_name(ref.path), lora, pair)
        return lora

    def _plan_lora(self, path: str, lora: AnyLora, pair: Factors) -> None:
        layer, values = self._layers.named[path], [pair[name] for name in FACTORS]
        values += [self._pop_vector(path, n, o) for n, o in _OPTIONS.items() if self._config.has(o)]
        shapes = inject_planner.lora_shapes(layer, lora)
        for name, value, shape in zip(lora.names, values, shapes, strict=True):
            self._check_shape(traversal.join_name(path, name), value, shape)
        dtype = trainable.default_dtype(layer, lora.target)
        frozen = () if self._config.trains_lora_b else lora.names[1:2]
        self._additions.append(Addition(layer, lora, values, dtype, frozen))

    def finish(self) -> None:
        """Run the checks that need to know which of the base model's tensors have changed."""
        self._additions += self.weights.plan_copies()
        exists = self._name in trainable.adapter_names(self._model)
        if exists:
            self._check_replaces_existing()
        self._new = [each for each in self._additions if _get_existing(each) is None]
        self._is_new = bool(self._new) or not exists
        if self._is_new:
            trainable.before_params_change(self._model)

    def _check_replaces_existing(self) -> None:
        """Raise unless the adapter of this name is replaced entirely: the two must not mix."""
        planned: dict[nn.Module, list[Addition]] = defaultdict(list)
        for addition in self._additions:
            planned[addition.layer].append(addition)
        written = self.weights.written_in_place()
        originals = trained_weights.get_originals(self._model)
        unreplaced = {ref.layer for ref, _ in originals if id(ref.raw) not in written}
        # Two layers share a parameter if, and only if, they are to.
        values: dict[int, int] = {}
        parameters: dict[int, int] = {}
        for name, layer in self._layers.unique.items():
            old = {_form(each) for each in get_adapters(layer, self._name)}
            kept = [
                e
                for e in planned[layer]
                if _get_existing(e) or not isinstance(e.adapter, Bias | WeightCopy)
            ]
            is_same = layer not in unreplaced and old == {_form(each.adapter) for each in kept}
            for addition in kept if is_same else ():
                for own, value in zip(addition.adapter.names, addition.values, strict=True):
                    ref = ParamRef(traversal.join_name(name, own), layer, own)
                    ref.check_not_meta()
                    full_tensor.check_writable(ref, ref.piece())
                    is_same &= values.setdefault(id(ref.raw), id(value)) == id(value)
                    is_same &= parameters.setdefault(id(value), id(ref.raw)) == id(ref.raw)
            if not is_same:
                raise ValueError(
                    f"The model has an adapter that differs at {name or 'its root'} from that in "
                    f"{self._config.path.parent}. Call remove() or merge() first, or pass another "
                    "adapter_name."
                )

    def apply(self) -> None:
        """Collective if the model is sharded: attach the adapter, and write its tensors."""
        active = trainable.active_name(self._model, self._name)
        trainable.freeze_base(self._model)
        trained_weights.move_to_copies(self._model, self._layers, self._name)
        self.weights.write_in_place(is_new=self._is_new)
        for addition in filter(_get_existing, self._additions):
            layer, adapter = addition.layer, addition.adapter
            adapter_state.ensure_adapter_state(layer).additions[adapter.kind] = adapter
            for name, value in zip(adapter.names, addition.values, strict=True):
                ref = ParamRef(name, layer, name)
                full_tensor.write_local_shard(ref, ref.piece(), value)
        trainable.attach_adapters(self._new)
        trainable.activate(self._model, active)
        if self._is_new:
            trainable.after_params_change(self._model)


def _is_lookup(adapter: Adapter) -> bool:
    return isinstance(adapter, Lora) and adapter.is_lookup


def _get_existing(addition: Addition) -> Adapter | None:
    adapters = get_adapters(addition.layer)
    return next((each for each in adapters if each.kind == addition.adapter.kind), None)


def _form(adapter: Adapter) -> tuple[object, ...]:
    """Return what two adapters must have in common for one to take the other's values."""
    return adapter.names, *(getattr(adapter, own, None) for own in ("rank", "is_tied", "indices"))


def _factors_fit(ref: ParamRef, pair: Factors) -> bool:
    """Whether two matrices of PEFT's are factors for the parameter, of any rank."""
    shape, a, b = ref.piece().shape, pair["lora_A"], pair["lora_B"]
    if len(shape) not in (2, 3) or not all(shape) or a.dim() != 2 or b.dim() != 2:
        return False
    features = shape[-2:][:: -1 if is_stored_transposed(ref.layer, shape) else 1]
    is_whole = len(a) == b.shape[1] > 0 and len(a) % math.prod(shape[:-2]) == 0
    return is_whole and (len(b), a.shape[1]) == features
