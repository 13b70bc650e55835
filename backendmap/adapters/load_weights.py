"""Loading the base model's tensors that an adapter's file holds: in place, or as its copies."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from backendmap.adapters import trainable, trained_weights
from backendmap.adapters.peft_config import PeftConfig
from backendmap.adapters.targets import ModuleIndex, is_bias
from backendmap.core import fqn
from backendmap.model import adapter_state, full_tensor
from backendmap.model.storage import ParamRef

Stored = list[tuple[ParamRef, torch.Tensor]]


@dataclass
class _Write:
    """New values for a tensor, under those of its names that are to have them.

    Attributes:
        is_apart: whether PEFT has copied these layers, and so untied them from others.
    """

    refs: list[ParamRef]
    value: torch.Tensor
    is_trained: bool
    is_apart: bool
    is_copy: bool = False
    is_changed: bool = True


class WeightLoadPlan:
    """Where the stored tensors go. The constructor changes nothing, and never communicates.

    Args:
        with_tokens: the layers that get trainable tokens.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: ModuleIndex,
        config: PeftConfig,
        stored: Stored,
        trained: set[str],
        with_tokens: set[nn.Module],
        adapter_name: str,
    ) -> None:
        self._layers, self._config = layers, config
        self._trained, self._with_tokens, self._name = trained, with_tokens, adapter_name
        self._given = {(ref.layer, ref.name) for ref, _ in stored}
        self._is_in_place = trained_weights.is_in_place(model, adapter_name)
        by_tensor: dict[int, Stored] = {}
        for ref, value in stored:
            full_tensor.check_assignable(ref, ref.piece(), value, ref.piece().shape)
            by_tensor.setdefault(id(ref.raw), []).append((ref, value))
        self._writes = [write for given in by_tensor.values() for write in self._split(given)]
        for write in self._writes:
            write.is_copy = write.is_apart or not self._is_in_place or self._has_copy(write)
        in_place = [write.refs[0] for write in self._writes if not write.is_copy]
        full_tensor.warn_if_lossy([(ref, ref.piece()) for ref in in_place])

    def _has_copy(self, write: _Write) -> bool:
        return trained_weights.get_copy(write.refs[0], self._name) is not None

    def _split(self, given: Stored) -> list[_Write]:
        """Return a write for each group of a tensor's names that PEFT leaves tied."""
        tied = self._layers.ties(given[0][0])
        modules = {(r.layer, r.name): self._config.copied_module(r.path) for r in tied}
        modules |= {(r.layer, r.name): self._config.copied_module(r.path) for r, _ in given}
        # PEFT trains tokens on a frozen weight, and never on the copy of a layer tied to it.
        has_tokens = any(ref.layer in self._with_tokens for ref in tied)
        if not has_tokens and self._stays_tied(tied, given):
            modules = dict.fromkeys(modules)
        groups: dict[str | None, Stored] = {}
        for ref, value in given:
            groups.setdefault(modules[ref.layer, ref.name], []).append((ref, value))
        writes = []
        for module, ((first, value), *others) in groups.items():
            for other in (ref for ref, own in others if not own.equal(value)):
                raise NotImplementedError(
                    f"The adapter in {self._config.path.parent} has different values for "
                    f"{first.path} and {other.path}, but the model ties them, and modules_to_save "
                    "does not set them apart. Untie them first."
                )
            refs = [ref for ref in tied if modules[ref.layer, ref.name] == module]
            is_trained = any(self._is_trained(ref) for ref, _ in groups[module])
            is_apart = module is not None and len(refs) < len(tied)
            writes.append(_Write(refs, value, is_trained, is_apart))
        return writes

    def _stays_tied(self, tied: list[ParamRef], given: Stored) -> bool:
        """Whether all of the layers have the same values, and are to train them together."""
        if not 1 < len(tied) <= len(given) or not all(v.equal(given[0][1]) for _, v in given):
            return False
        if not self._config.has("ensure_weight_tying"):
            # Released checkpoints of a model with such a file have the tied weight, and no copies.
            has_copy = any(trained_weights.get_copy(ref, self._name) for ref in tied)
            return self._is_in_place and not has_copy
        is_copied = any(self._config.in_modules_to_save(ref.path) for ref in tied)
        for ref in tied if is_copied and tied[0].name == "weight" else ():
            has_bias = ref.layer._parameters.get("bias") is not None
            is_own = has_bias and "bias" not in adapter_state.adapter_parameter_names(ref.layer)
            if is_own and (ref.layer, "bias") not in self._given:
                raise NotImplementedError(
                    f"With ensure_weight_tying, PEFT has dropped the bias of "
                    f"{fqn.parent_name(ref.path)}. Load the adapter with PEFT."
                )
        return True

    def _is_trained(self, ref: ParamRef) -> bool:
        is_trained_bias = self._config.trains_biases and is_bias(ref.name)
        is_named = ref.path in self._trained or self._config.in_modules_to_save(ref.path)
        return ref.is_parameter and (is_trained_bias or is_named)

    def compare(self) -> None:
        """Collective if they are sharded: find the tensors that are stored, but have not changed.

        PEFT stores an adapted embedding in any case.
        """
        for write in self._writes:
            if not (write.is_trained or self._has_copy(write)):
                piece = write.refs[0].piece()
                now = full_tensor.gather_full_tensor(piece).cpu()
                write.is_changed = not now.equal(write.value.to(piece.dtype))

    def plan_copies(self) -> list[trainable.Addition]:
        """Return the copies that the adapter needs, or raise. Call it after `compare`."""
        additions = []
        for write in (each for each in self._writes if each.is_copy and each.is_changed):
            if write.is_apart:
                cause = "To untie it as PEFT does, modules_to_save needs a copy of"
                trained_weights.check_copy(self._layers, write.refs, cause, "Untie it first.")
            else:
                trained_weights.check_copy(self._layers, write.refs)
            additions += trained_weights.make_copy(
                write.refs, self._name, write.value, is_trainable=write.is_trained
            )
        return additions

    def written_in_place(self) -> set[int]:
        """Return the ids of the base model's tensors that get the stored values."""
        return {id(write.refs[0].raw) for write in self._writes if not write.is_copy}

    def write_in_place(self, *, is_new: bool) -> None:
        """Collective if they are sharded: back up the base model's tensors, and write them."""
        for write in (each for each in self._writes if each.is_changed and not each.is_copy):
            ref, tied = write.refs[0], self._layers.ties(write.refs[0])
            states = ((each.name, adapter_state.get_adapter_state(each.layer)) for each in tied)
            if not any(state and name in state.originals for name, state in states):
                trainable.backup_original(ref)
            full_tensor.write_local_shard(ref, ref.piece(), write.value)
            if is_new and write.is_trained:
                trainable.set_requires_grad([ref], True)
