"""Matching a stored adapter to a model."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import nn

from backendmap.adapters import inject, peft_format, trainable
from backendmap.adapters.layers import LORA, Bias, Lora, get_lora
from backendmap.adapters.targets import ModuleIndex
from backendmap.core import dispatch
from backendmap.core.messages import suggest
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.storage import ParamRef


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
    ) -> None:
        self._trained = trained
        self._model, self._config, self._layers = model, config, ModuleIndex(model)
        self._where = config.path.with_name(peft_format.WEIGHTS)
        self._loras: dict[nn.Module, tuple[Lora, list[torch.Tensor]]] = {}
        self._new_biases: list[nn.Module] = []
        self._writes: list[tuple[ParamRef, torch.Tensor]] = []
        if not tensors:
            raise ValueError(f"{self._where} holds no tensor. Save the adapter again.")
        factors: dict[tuple[str, bool], dict[str, torch.Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            path, name, is_embedding = peft_format.parse_key(key)
            if path not in self._layers.named:
                raise KeyError(
                    f"{self._where} has {key!r:.200}, and the model has no such layer."
                    f"{suggest(path, list(self._layers.named))} Use the model that it was made for."
                )
            if is_embedding is None:
                self._plan_tensor(
                    ParamRef(traversal.join_name(path, name), self._layers.named[path], name), value
                )
            else:
                factors[path, is_embedding][name] = value
        for (path, is_embedding), pair in factors.items():
            self._plan_lora(path, is_embedding, pair)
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

    def _plan_lora(self, path: str, is_embedding: bool, pair: dict[str, torch.Tensor]) -> None:
        layer = self._layers.named[path]
        reason = self._layers.unsupported_reason(layer)
        if not reason and is_embedding != (dispatch.kind_of(layer) == "embedding"):
            reason = "it is of another kind"
        if not reason and self._config.excludes(path):
            reason = "its config does not have that among the target_modules"
        if reason or len(pair) < 2:
            cause = reason or "one of its two factors is missing"
            hint = "Use the model that it was made for" if reason else "Save the adapter again"
            raise ValueError(f"{self._where} has a LoRA for {path}, but {cause}. {hint}.")
        lora, values = (
            self._config.lora_for(path, is_embedding),
            [pair[name] for name in Lora.names],
        )
        for name, value, shape in zip(
            Lora.names, values, inject.lora_shapes(layer, lora), strict=True
        ):
            self._check_shape(traversal.join_name(path, name), value, shape)
            if (existing := get_lora(layer)) and existing.rank == lora.rank:
                ref = ParamRef(traversal.join_name(path, name), layer, name)
                ref.check_not_meta()
                full_tensor.check_writable(ref, ref.piece())
        self._loras[layer] = lora, values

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
            old_lora, new_lora = get_lora(layer), self._loras.get(layer, (None,))[0]
            owned = [*state.originals, *["bias"] * (Bias() in state.additions.values())]
            unreplaced = [
                own
                for own in owned
                if (layer, own) not in written
                and id(ParamRef(own, layer, own).raw) not in written_tensors
            ]
            if unreplaced or (old_lora and old_lora.rank) != (new_lora and new_lora.rank):
                raise ValueError(
                    f"The model has an adapter that differs from that in {self._where.parent} at "
                    f"{name or 'its root'}. Call remove() or merge() first."
                )

    def apply(self) -> None:
        """Collective if the model is sharded: attach the adapter, and write its tensors."""
        trainable.freeze_base(self._model)
        for layer, (lora, values) in self._loras.items():
            if get_lora(layer) is None:
                inject.attach_lora(layer, lora, values)
                continue
            adapter_state.ensure_adapter_state(layer).additions[LORA] = lora
            for name, value in zip(Lora.names, values, strict=True):
                ref = ParamRef(name, layer, name)
                full_tensor.write_local_shard(ref, ref.piece(), value)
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
        is_trained_bias = self._config.trains_biases and inject.is_bias(ref.name)
        is_named = ref.path in self._trained or self._config.in_modules_to_save(ref.path)
        return ref.is_parameter and (is_trained_bias or is_named)
