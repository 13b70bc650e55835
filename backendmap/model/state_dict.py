"""Reading and writing logical weights: one at a time, or a model's whole state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from backendmap.core.messages import format_names
from backendmap.distributed.consensus import collective_check, tensor_checksum
from backendmap.distributed.process_group import Group
from backendmap.distributed.state import world_size
from backendmap.layout import Layout, ShardMetadata
from backendmap.model import full_tensor, traversal
from backendmap.model.description import is_transposed, logical_shape
from backendmap.model.piece import Piece
from backendmap.model.storage import ParamRef, is_logical

EXTRA_STATE = "_extra_state"


def read(layer: nn.Module, name: str = "weight") -> torch.Tensor:
    """Collective if the tensor is sharded: return a copy of a whole parameter or buffer.

    A linear's weight is (out, in). ``name`` may be dotted, to reach into a model.
    """
    ref = traversal.get_ref(layer, name)
    piece = ref.piece()
    with collective_check(piece.axes, f"read({name!r})", "Read the same layer on each.") as check:
        ref.check_not_meta(piece)
        check.must_match = piece.shape, piece.dtype
    whole = full_tensor.gather_full_tensor(piece)
    return whole.T.contiguous() if is_transposed(ref) else whole


def write(layer: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Collective if the tensor is sharded: set a whole parameter or buffer, as ``read`` gives it.

    Every rank passes the same values. They are cast to the layer's dtype and device. A quantised
    weight is quantised again, with a ``LossyWriteWarning``.
    """
    ref = traversal.get_ref(layer, name)
    piece = ref.piece()
    hint = "Pass the same values on every rank; seed whatever makes them."
    with collective_check(piece.axes, f"write({name!r})", hint) as check:
        full_tensor.check_assignable(ref, piece, tensor, logical_shape(ref, piece))
        full_tensor.warn_if_lossy([(ref, piece)])
        check.must_match = tensor_checksum(tensor) if piece.axes else None
    whole = full_tensor.clone_if_aliased(tensor, full_tensor.storage_addresses([piece]))
    full_tensor.write_local_shard(ref, piece, whole.T if is_transposed(ref) else whole)


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Collective if the model is sharded: return the ``state_dict()`` of the plain model.

    Every rank gets whole copies on the CPU. Tied names share one tensor.
    """
    refs = _state_slots(model)
    pieces = [ref.piece() for ref in refs]
    with collective_check(
        _axes(pieces), "full_state_dict()", "Pass the same model on each."
    ) as check:
        for ref, piece in zip(refs, pieces, strict=True):
            ref.check_not_meta(piece)
        check.must_match = [(s.path, p.shape) for s, p in zip(refs, pieces, strict=True) if p.axes]
    wholes: dict[int, torch.Tensor] = {}
    state: dict[str, Any] = {}
    for ref, piece in zip(refs, pieces, strict=True):
        if id(piece.tensor) not in wholes:
            wholes[id(piece.tensor)] = full_tensor.gather_full_tensor(piece).cpu()
        state[ref.path] = wholes[id(piece.tensor)]
    return state | {
        key: layer.get_extra_state() for key, layer in modules_with_extra_state(model).items()
    }


def load_full_state_dict(
    model: nn.Module, state: Mapping[str, Any], *, strict: bool = True
) -> None:
    """Collective if the model is sharded: load the ``state_dict()`` of the plain model.

    Every rank passes the same state. One name of a tied weight is enough. Without ``strict``,
    missing and unknown names are passed over. If anything is wrong, nothing is changed.
    """
    refs = _state_slots(model)
    pieces = [ref.piece() for ref in refs]
    extras = modules_with_extra_state(model)
    axes = _axes(pieces)
    hint = "Pass the same whole state on every rank."
    with collective_check(axes, "load_full_state_dict()", hint) as check:
        writes = _checked_writes(refs, pieces, state)
        if strict:
            missing = [
                s.path for s, p in zip(refs, pieces, strict=True) if id(p.tensor) not in writes
            ]
            missing += [key for key in extras if key not in state]
            _check_names(missing, state, {*(ref.path for ref in refs), *extras})
        full_tensor.warn_if_lossy([(ref, piece) for ref, piece, _ in writes.values()])
        check.must_match = [(s.path, tensor_checksum(v)) for s, p, v in writes.values() if p.axes]
    targets = full_tensor.storage_addresses(pieces)
    safe = [(s, p, full_tensor.clone_if_aliased(value, targets)) for s, p, value in writes.values()]
    for ref, piece, value in safe:
        full_tensor.write_local_shard(ref, piece, value)
    for key, layer in extras.items():
        if key in state:
            layer.set_extra_state(state[key])


def _state_slots(model: nn.Module) -> list[ParamRef]:
    return [ref for ref in traversal.tensor_refs(model, aliases=True) if ref.is_persistent]


def modules_with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    return {
        traversal.join_name(prefix, EXTRA_STATE): layer
        for prefix, layer in traversal.named_modules(model, aliases=True)
        if type(layer).get_extra_state is not nn.Module.get_extra_state
        and is_logical(layer, EXTRA_STATE)
    }


def _axes(pieces: Iterable[Piece]) -> list[Group]:
    return [group for piece in pieces for group in piece.axes]


def _checked_writes(
    refs: list[ParamRef], pieces: list[Piece], state: Mapping[str, Any]
) -> dict[int, tuple[ParamRef, Piece, torch.Tensor]]:
    """Return what to write, by the id of the tensor that it goes to."""
    if not isinstance(state, Mapping):
        raise TypeError(f"Expected a dict of names to tensors, found {type(state).__name__}.")
    writes: dict[int, tuple[ParamRef, Piece, torch.Tensor]] = {}
    for ref, piece in zip(refs, pieces, strict=True):
        if ref.path not in state:
            continue
        value = state[ref.path]
        full_tensor.check_assignable(ref, piece, value, piece.shape)
        first, _, earlier = writes.setdefault(id(piece.tensor), (ref, piece, value))
        if earlier is not value and tensor_checksum(earlier) != tensor_checksum(value):
            raise ValueError(
                f"{first.path} and {ref.path} are tied in the model, but differ in the state. "
                "Drop one of them, or untie the model."
            )
    return writes


def _check_names(missing: list[str], state: Mapping[str, Any], known: set[str]) -> None:
    unknown = [key for key in state if key not in known]
    lists = {"missing from the state": missing, "not in the model": unknown}
    faults = [f"{label}: {format_names(names)}" for label, names in lists.items() if names]
    if faults:
        raise KeyError(
            f"Names {'; '.join(faults)}. Use the plain model's names, or pass strict=False."
        )


def layout_of(layer: nn.Module, name: str = "weight") -> Layout:
    """Return every rank's boxes of a parameter or buffer, of the tensor that ``read`` gives.

    Never communicates, so one rank may call it alone. A rank that holds nothing has one empty box.
    """
    ref = traversal.get_ref(layer, name)
    piece = ref.piece()
    if piece.boxes is None:
        whole = ShardMetadata([0] * len(piece.shape), piece.shape)
        held = {rank: [whole] for rank in range(world_size())}
    else:
        held = {rank: list(boxes) for rank, boxes in sorted(piece.boxes().items())}
    # A scalar has no empty box.
    nothing = [ShardMetadata(piece.shape, [0] * len(piece.shape))] if piece.shape else []
    order = -1 if is_transposed(ref) else 1
    return Layout(
        logical_shape(ref, piece),
        (
            ShardMetadata(box.shard_offsets[::order], box.shard_sizes[::order], f"rank:{rank}")
            for rank, boxes in held.items()
            for box in boxes or nothing
        ),
    )
