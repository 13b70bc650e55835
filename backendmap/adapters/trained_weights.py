"""Weights of the base model that belong to an adapter, as with ``also_train`` and BitFit.

They train in place while the default adapter is the model's only one. Any other has copies.
"""

from __future__ import annotations

import torch
from torch import nn

from backendmap.adapters import trainable
from backendmap.adapters.layers import Bias, get_adapters
from backendmap.adapters.replacements import WeightCopy
from backendmap.adapters.targets import ModuleIndex
from backendmap.model import adapter_state, full_tensor, module_state, param_dtypes, traversal
from backendmap.model.adapter_state import DEFAULT
from backendmap.model.storage import ParamRef

_SEVERAL = "An adapter beside others, or with an adapter_name, needs its own copy of"
_SEVERAL_HINT = "Keep it out of also_train and modules_to_save, or use the default adapter alone."


def is_in_place(model: nn.Module, adapter_name: str) -> bool:
    """Whether this adapter may change the base model's own tensors."""
    return {adapter_name, *trainable.adapter_names(model)} == {DEFAULT}


def get_copy(ref: ParamRef, adapter_name: str) -> ParamRef | None:
    """Return an adapter's copy of a parameter, if it has one."""
    copy = WeightCopy(ref.name, adapter_name)
    if copy not in get_adapters(ref.layer):
        return None
    return ParamRef(ref.path.removesuffix(ref.name) + copy.names[0], ref.layer, copy.names[0])


def check_copy(
    layers: ModuleIndex, refs: list[ParamRef], cause: str = _SEVERAL, hint: str = _SEVERAL_HINT
) -> None:
    """Raise unless the layers that have a tensor can compute with one copy of it."""
    for ref in refs:
        ref.check_not_meta()
        reason = layers.copy_unsupported_reason(ref)
        if len(refs) > 1 and ref._is_ep_sharded:
            reason = "several experts share it"
        if reason:
            raise NotImplementedError(f"{cause} {ref.path}, but {reason}. {hint}")


def make_copy(
    refs: list[ParamRef], adapter_name: str, value: torch.Tensor, *, is_trainable: bool
) -> list[trainable.Addition]:
    """Return the additions that give layers one copy of the tensor that they have."""
    dtype, state = refs[0].piece().dtype, module_state.get_state(refs[0].layer)
    if state and state.precision and dtype in param_dtypes.HALF_DTYPES:
        dtype = torch.float32
    copies = [(ref.layer, WeightCopy(ref.name, adapter_name)) for ref in refs]
    return [
        trainable.Addition(layer, copy, [value], dtype, () if is_trainable else copy.names)
        for layer, copy in copies
    ]


def _without_copy(layers: ModuleIndex, ref: ParamRef, adapter_name: str) -> list[ParamRef]:
    return [each for each in layers.ties(ref) if not get_copy(each, adapter_name)]


def get_originals(model: nn.Module) -> list[tuple[ParamRef, torch.Tensor]]:
    """Return the tensors that belong to an adapter in place, and their earlier values."""
    return [
        (ParamRef(traversal.join_name(name, own), layer, own), value)
        for name, layer in trainable.adapted_layers(model).items()
        for own, value in adapter_state.ensure_adapter_state(layer).originals.items()
        if own != "bias" or Bias() not in get_adapters(layer)
    ]


def check_restorable(ref: ParamRef, value: torch.Tensor) -> None:
    """Raise unless a tensor can get its earlier values back."""
    piece = ref.piece()
    if value.shape != piece.shape:
        raise ValueError(
            f"{ref.path} was resized from {tuple(value.shape)} to {piece.shape} under the "
            "adapter, so its earlier values do not fit. Call merge(), or load the base "
            "model again."
        )
    full_tensor.check_assignable(ref, piece, value, piece.shape)


def check_beside_default(model: nn.Module, layers: ModuleIndex, adapter_name: str) -> None:
    """Raise unless `move_to_copies` can make room for an adapter of this name."""
    for ref, value in get_originals(model) if adapter_name != DEFAULT else ():
        check_copy(layers, _without_copy(layers, ref, DEFAULT))
        check_restorable(ref, value)


def move_to_copies(model: nn.Module, layers: ModuleIndex, adapter_name: str) -> None:
    """Collective: before another adapter is added, give the default one copies of its weights."""
    for ref, value in get_originals(model) if adapter_name != DEFAULT else ():
        if refs := _without_copy(layers, ref, DEFAULT):
            piece = ref.piece()
            trained, flag = full_tensor.gather_full_tensor(piece), piece.tensor.requires_grad
            trainable.attach_adapters(make_copy(refs, DEFAULT, trained, is_trainable=flag))
            full_tensor.write_local_shard(ref, piece, value)
        trainable.set_requires_grad([ref], False)
        del adapter_state.ensure_adapter_state(ref.layer).originals[ref.name]


def check_trainable(
    model: nn.Module, layers: ModuleIndex, refs: list[ParamRef], adapter_name: str
) -> None:
    """Raise unless `train` can make these parameters a part of an adapter."""
    check_beside_default(model, layers, adapter_name)
    for ref in () if is_in_place(model, adapter_name) else refs:
        if not ref.is_adapter:
            check_copy(layers, _without_copy(layers, ref, adapter_name))


def train(model: nn.Module, layers: ModuleIndex, refs: list[ParamRef], adapter_name: str) -> None:
    """Collective: make parameters a trainable part of an adapter. Tied ones stay tied."""
    in_place = is_in_place(model, adapter_name)
    move_to_copies(model, layers, adapter_name)
    for ref in refs:
        if copy := get_copy(ref, adapter_name):
            trainable.set_trainable(copy, True)
        elif ref.name == "bias" and Bias() in get_adapters(ref.layer):
            trainable.set_trainable(ref, True)
        elif in_place:
            trainable.backup_original(ref)
            trainable.set_requires_grad([ref], True)
        else:
            value = full_tensor.gather_full_tensor(ref.piece())
            tied = _without_copy(layers, ref, adapter_name)
            trainable.attach_adapters(make_copy(tied, adapter_name, value, is_trainable=True))
