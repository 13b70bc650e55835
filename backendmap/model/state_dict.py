"""Reading and writing logical weights: one at a time, or as a full state dict."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from backendmap.core.messages import format_names
from backendmap.distributed.consensus import collective_check, tensor_checksum
from backendmap.distributed.process_group import Group
from backendmap.distributed.state import world_size
from backendmap.layout import Layout, ShardMetadata
from backendmap.model import full_tensor, module_state, pp_shards, traversal
from backendmap.model.description import is_transposed, logical_shape
from backendmap.model.piece import Piece
from backendmap.model.storage import ParamRef, is_logical

EXTRA_STATE = "_extra_state"


def read(layer: nn.Module, name: str = "weight") -> torch.Tensor:
    """Collective if the tensor is sharded: return a full copy of a parameter or buffer.

    Args:
        layer: a layer or a model, on any backend.
        name: the tensor's name. It may be dotted, to reach into a model.

    Returns:
        The full tensor, detached and dequantised. A linear's weight is (out, in).

    Raises:
        KeyError: there is no such parameter or buffer.
        ValueError: the tensor is lazy or on the meta device, or the ranks read different ones.

    Examples:
        ```python
        import torch
        import backendmap as bm

        model = torch.nn.Sequential(torch.nn.Linear(2, 3))
        assert torch.equal(bm.read(model, "0.weight"), model[0].weight)
        ```
    """
    ref = traversal.get_ref(layer, name)
    pp_shards.check_between_steps(ref, "read()")
    piece = ref.piece()
    with collective_check(piece.axes, f"read({name!r})", "Read the same layer on each.") as check:
        ref.check_not_meta(piece)
        check.must_match = piece.shape, piece.dtype
    full = full_tensor.gather_full_tensor(piece)
    return full.T.contiguous() if is_transposed(ref) else full


def write(layer: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Collective if the tensor is sharded: set a parameter or buffer from a full tensor.

    A quantised weight is quantised again, with a `LossyWriteWarning`.

    Args:
        layer: a layer or a model, on any backend.
        name: the tensor's name. It may be dotted, to reach into a model.
        tensor: the full tensor, shaped as `read` gives it, and the same on every rank. It is
            cast to the layer's dtype and device.

    Raises:
        KeyError: there is no such parameter or buffer.
        TypeError: ``tensor`` is not a tensor, or cannot be cast to the layer's dtype.
        ValueError: ``tensor`` has the wrong shape, is not a dense full tensor, differs between
            ranks, or is not finite for a quantised weight; or the target is meta or expanded.
        NotImplementedError: the target is sparse.
        RuntimeError: the backend would lose a write at the moment.

    Examples:
        ```python
        import torch
        import backendmap as bm

        layer = torch.nn.Linear(2, 3)
        bm.write(layer, "weight", torch.ones(3, 2))
        assert layer.weight.sum() == 6
        ```
    """
    ref = traversal.get_ref(layer, name)
    pp_shards.check_between_steps(ref, "write()")
    piece = ref.piece()
    hint = "Pass the same values on every rank; seed whatever makes them."
    with collective_check(piece.axes, f"write({name!r})", hint) as check:
        full_tensor.check_assignable(ref, piece, tensor, logical_shape(ref, piece))
        full_tensor.warn_if_lossy([(ref, piece)])
        check.must_match = tensor_checksum(tensor) if piece.axes else None
    full = full_tensor.clone_if_aliased(tensor, full_tensor.storage_addresses([piece]))
    full_tensor.write_local_shard(ref, piece, full.T if is_transposed(ref) else full)


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Collective if the model is sharded: return the ``state_dict()`` of the logical model.

    Args:
        model: a model on any backend.

    Returns:
        Full copies on the CPU of every rank, by logical name. Tied names share one tensor.

    Raises:
        ValueError: a tensor is lazy or on the meta device, or the ranks passed different models.

    Examples:
        ```python
        import torch
        import backendmap as bm

        model = torch.nn.DataParallel(torch.nn.Linear(2, 3))
        assert list(bm.full_state_dict(model)) == ["weight", "bias"]  # no "module." prefix
        ```
    """
    refs = persistent_refs(model)
    pieces = [ref.piece() for ref in refs]
    with collective_check(
        _sharding_groups(pieces), "full_state_dict()", "Pass the same model on each."
    ) as check:
        for ref, piece in zip(refs, pieces, strict=True):
            ref.check_not_meta(piece)
        check.must_match = [(r.path, p.shape) for r, p in zip(refs, pieces, strict=True) if p.axes]
    share_extra_state(model)
    gathers = {id(piece.tensor): full_tensor.Gather(piece, piece.dtype) for piece in pieces}
    buckets = full_tensor.iter_buckets(gathers.values(), attrgetter("nbytes"))
    fulls = (full.cpu() for bucket in buckets for full in full_tensor.gather_full_tensors(bucket))
    by_id = dict(zip(gathers, fulls, strict=True))
    state = {ref.path: by_id[id(piece.tensor)] for ref, piece in zip(refs, pieces, strict=True)}
    return state | {
        key: layer.get_extra_state() for key, layer in modules_with_extra_state(model).items()
    }


def load_full_state_dict(
    model: nn.Module, state: Mapping[str, Any], *, strict: bool = True
) -> None:
    """Collective if the model is sharded: load a ``state_dict()`` of the logical model.

    If any check fails, nothing is changed.

    Args:
        model: a model on any backend.
        state: full tensors by logical name, the same on every rank. One name of a tied weight
            is enough.
        strict: whether missing and unknown names are errors. If not, they are skipped.

    Raises:
        KeyError: with ``strict``, a name is missing or unknown.
        TypeError: ``state`` is not a mapping, or `write` would refuse a value's type or dtype.
        ValueError: `write` would refuse a value, or the state differs between tied names or
            between ranks.
        NotImplementedError: a target is sparse.
        RuntimeError: the backend would lose a write at the moment.
    """
    refs = persistent_refs(model)
    pieces = [ref.piece() for ref in refs]
    extras = modules_with_extra_state(model)
    axes = _sharding_groups(pieces)
    hint = "Pass the same full state dict on every rank."
    with collective_check(axes, "load_full_state_dict()", hint) as check:
        writes = _plan_writes(refs, pieces, state)
        if strict:
            missing = [
                r.path for r, p in zip(refs, pieces, strict=True) if id(p.tensor) not in writes
            ]
            missing += [key for key in extras if key not in state]
            _check_names(missing, state, {*(ref.path for ref in refs), *extras})
        full_tensor.warn_if_lossy([(ref, piece) for ref, piece, _ in writes.values()])
        check.must_match = [(r.path, tensor_checksum(v)) for r, p, v in writes.values() if p.axes]
    targets = full_tensor.storage_addresses(pieces)
    unaliased = [
        (r, p, full_tensor.clone_if_aliased(value, targets)) for r, p, value in writes.values()
    ]
    for ref, piece, value in unaliased:
        full_tensor.write_local_shard(ref, piece, value)
    for key, layer in extras.items():
        if key in state:
            layer.set_extra_state(state[key])


def persistent_refs(model: nn.Module) -> list[ParamRef]:
    return [ref for ref in traversal.tensor_refs(model, aliases=True) if ref.is_persistent]


def modules_with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that have ``get_extra_state``, by their key in the state dict."""
    return {
        traversal.join_name(prefix, EXTRA_STATE): layer
        for prefix, layer in traversal.named_modules(model, aliases=True)
        if type(layer).get_extra_state is not nn.Module.get_extra_state
        and is_logical(layer, EXTRA_STATE)
    }


def share_extra_state(model: nn.Module) -> None:
    """Collective in a pipeline: give each layer the extra state of the stage that runs it."""
    for layer in dict.fromkeys(modules_with_extra_state(model).values()):
        state = module_state.get_state(layer)
        if state is None or state.dims is None or not state.stage_ranks:
            continue
        dims, source, sent = state.dims, state.stage_ranks[0], [layer.get_extra_state()]
        torch.distributed.broadcast_object_list(
            sent, group=dims.process_group("pp"), group_src=source, device=dims.device
        )
        if dims.rank("pp") != source:
            layer.set_extra_state(sent[0])


def _sharding_groups(pieces: Iterable[Piece]) -> list[Group]:
    return [group for piece in pieces for group in piece.axes]


def _plan_writes(
    refs: list[ParamRef], pieces: list[Piece], state: Mapping[str, Any]
) -> dict[int, tuple[ParamRef, Piece, torch.Tensor]]:
    """Check the state's tensors, and return what to write, keyed by the target tensor's id."""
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
    errors = [f"{label}: {format_names(names)}" for label, names in lists.items() if names]
    if errors:
        raise KeyError(
            f"Names {'; '.join(errors)}. Use the logical model's names, or pass strict=False."
        )


def layout_of(layer: nn.Module, name: str = "weight") -> Layout:
    """Return every rank's boxes of a parameter or buffer. Never communicates.

    Args:
        layer: a layer or a model, on any backend.
        name: the tensor's name. It may be dotted, to reach into a model.

    Returns:
        The `Layout` of the tensor that `read` gives. A rank that holds nothing has one empty box.

    Raises:
        KeyError: there is no such parameter or buffer.
        NotImplementedError: the other ranks' boxes cannot be worked out on this rank.
    """
    ref = traversal.get_ref(layer, name)
    piece = ref.piece()
    if piece.boxes is None:
        full = ShardMetadata([0] * len(piece.shape), piece.shape)
        by_rank = {rank: [full] for rank in range(world_size())}
    else:
        by_rank = {rank: list(boxes) for rank, boxes in sorted(piece.boxes().items())}
    # A scalar has no empty box.
    empty = [ShardMetadata(piece.shape, [0] * len(piece.shape))] if piece.shape else []
    order = -1 if is_transposed(ref) else 1
    return Layout(
        logical_shape(ref, piece),
        (
            ShardMetadata(box.shard_offsets[::order], box.shard_sizes[::order], f"rank:{rank}")
            for rank, boxes in by_rank.items()
            for box in boxes or empty
        ),
    )
