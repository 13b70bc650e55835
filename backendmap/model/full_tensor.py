"""Gathering a full tensor from local shards, and writing one to them, on any backend."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple, TypeVar

import torch

from backendmap.core.errors import LossyWriteWarning
from backendmap.distributed.process_group import Group
from backendmap.distributed.resharding import (
    BUCKET_BYTES,
    Parts,
    Transform,
    all_gather_boxes,
    copy_transformed,
)
from backendmap.layout.boxes import Box, ShardMetadata
from backendmap.model.piece import Piece, same_views
from backendmap.model.storage import ParamRef, to_local

ItemT = TypeVar("ItemT")


def gather_full_tensor(piece: Piece) -> torch.Tensor:
    """Collective over the piece's axes: return the full tensor as a new one, bit for bit."""
    return gather_full_tensors([Gather(piece, piece.dtype)])[0]


class Gather(NamedTuple):
    """A tensor to gather in a dtype. Each rank passes its own boxes through ``transform``."""

    piece: Piece
    dtype: torch.dtype
    transform: Transform | None = None

    @property
    def nbytes(self) -> int:
        return prod(self.piece.shape) * self.dtype.itemsize


def gather_full_tensors(
    gathers: Sequence[Gather],
    bucket_bytes: int = BUCKET_BYTES,
    plans: dict[object, Any] | None = None,
) -> list[torch.Tensor]:
    """Collective over the pieces' axes: return the full tensors as new ones.

    ``plans`` is as for `all_gather_boxes`.
    """
    fulls: list[torch.Tensor] = []
    batches: dict[tuple[torch.dtype, tuple[Group, ...]], list[tuple[torch.Tensor, list[Box]]]] = {}
    for piece, dtype, transform in gathers:
        axes = tuple(group for group in piece.axes if group.size > 1)
        device = axes[0].device if axes else piece.tensor.device
        fulls.append(full := torch.empty(piece.shape, dtype=dtype, device=device))
        parts = read_parts(piece)
        for box, view in parts:
            copy_transformed(box.select(full), view, box, transform, bucket_bytes)
        batches.setdefault((dtype, axes), []).append((full, [box for box, _ in parts]))
    for (_, axes), batch in batches.items():
        held: Sequence[Sequence[Box]] = [boxes for _, boxes in batch]
        for group in axes:
            held = all_gather_boxes([full for full, _ in batch], held, group, bucket_bytes, plans)
    return fulls


def iter_buckets(
    items: Iterable[ItemT], size: Callable[[ItemT], int], bucket_bytes: int = BUCKET_BYTES
) -> Iterator[list[ItemT]]:
    """Yield consecutive items that fit a bucket together; a larger one alone."""
    bucket: list[ItemT] = []
    total = 0
    for item in items:
        if bucket and total + size(item) > bucket_bytes:
            yield bucket
            bucket, total = [], 0
        bucket.append(item)
        total += size(item)
    if bucket:
        yield bucket


def as_parts(parts: Iterable[tuple[ShardMetadata, torch.Tensor]]) -> Parts:
    """Return a piece's parts that are not empty, with plain boxes."""
    return [(Box(b.shard_offsets, b.shard_sizes), view) for b, view in parts if view.numel()]


def read_parts(piece: Piece) -> Parts:
    """Return the boxes that this rank owns with their values, dequantised if need be."""
    if piece._codec is None:
        return as_parts((box, view.to_dense()) for box, view in piece.parts)
    decoded = piece._codec.decode().detach().to(piece.dtype).reshape(piece.shape)
    return [(Box.full(piece.shape), decoded)]


def piece_like(piece: Piece, values: torch.Tensor) -> Piece:
    """Return the piece of a tensor that is stored as a weight is, such as its gradient."""
    weight, local = (to_local(piece.tensor, tensor) for tensor in (piece.tensor, values))
    pairs, owned = (*piece.parts, *piece._copies), len(piece.parts)
    views = same_views((view for _, view in pairs), weight, local)
    parts = [(box, view) for (box, _), view in zip(pairs, views, strict=True)]
    return replace(piece, tensor=values, parts=parts[:owned], _copies=parts[owned:])


def shard_like(piece: Piece, full: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a full tensor, in the form of the piece's own tensor."""
    shard = torch.zeros_like(piece.tensor, dtype=full.dtype)
    target = piece_like(piece, shard)
    for box, view in (*target.parts, *target._copies):
        view.copy_(full[box.index])
    return shard


def check_writable(ref: ParamRef, piece: Piece) -> None:
    """Raise if a write to the piece would be lost, or would fail."""
    if piece.locked:
        raise RuntimeError(f"{ref.path}: {piece.locked}")
    if piece.tensor.layout != torch.strided:
        raise NotImplementedError(
            f"{ref.path} is {piece.tensor.layout}, and only a dense tensor can be written in "
            "place. Make it with .to_dense(), or assign the attribute."
        )
    view_dims = (
        zip(view.shape, view.stride(), strict=True) for _, view in piece.parts if view.numel()
    )
    if any(size > 1 and not stride for dims in view_dims for size, stride in dims):
        raise ValueError(
            f"{ref.path} is an expanded tensor, whose elements share their memory. "
            "Make it with .clone()."
        )


def check_assignable(ref: ParamRef, piece: Piece, value: object, shape: tuple[int, ...]) -> None:
    """Raise unless ``value``, which should have ``shape``, can be written to the piece."""
    ref.check_not_meta(piece)
    check_writable(ref, piece)
    if not isinstance(value, torch.Tensor):
        raise TypeError(
            f"{ref.path}: expected a tensor, found {type(value).__name__}. "
            "Wrap it in torch.as_tensor()."
        )
    if value.is_meta or value.layout != torch.strided or value.is_quantized or _is_wrapper(value):
        raise ValueError(
            f"{ref.path}: expected an ordinary tensor with all its values, found a "
            f"{type(value).__name__} with layout {value.layout} on {value.device}. "
            "Pass what read() or full_state_dict() returns."
        )
    if tuple(value.shape) != shape:
        is_transposed = len(shape) == 2 and tuple(value.shape) == shape[::-1]
        hint = "Transpose it." if is_transposed else "Pass the full tensor, not one rank's shard."
        raise ValueError(f"{ref.path}: expected shape {shape}, found {tuple(value.shape)}. {hint}")
    if not torch.can_cast(value.dtype, piece.dtype):
        raise TypeError(
            f"{ref.path} is {piece.dtype}, which cannot hold {value.dtype}. Cast it first."
        )
    if piece._codec is not None and not value.to(piece.dtype).isfinite().all():
        raise ValueError(
            f"{ref.path} is quantised, and a value that is not finite in {piece.dtype} would "
            "corrupt its neighbours. Replace it."
        )


def warn_if_lossy(targets: list[tuple[ParamRef, Piece]]) -> None:
    """Give one ``LossyWriteWarning`` if any of the tensors to be written is quantised."""
    lossy = [(ref.path, piece._codec.name) for ref, piece in targets if piece._codec]
    if lossy:
        others = f", like {len(lossy) - 1} more weights" if len(lossy) > 1 else ""
        warnings.warn(
            f"{lossy[0][0]} is quantised to {lossy[0][1]}{others}, so this write is lossy. "
            'To keep the exact values, convert(model, to="hf") first.',
            LossyWriteWarning,
            stacklevel=3,
        )


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def write_local_shard(ref: ParamRef, piece: Piece, full: torch.Tensor) -> None:
    """Copy this rank's boxes of ``full`` into the piece, and notify the backend's storage."""
    if piece._codec is not None:
        piece._codec.encode(full.to(piece.tensor.device, piece.dtype).contiguous())
    for box, view in (*piece.parts, *piece._copies):
        view.copy_(full[box.index])
    for storage in ref._storages():
        storage.written(ref.layer, ref.name, full)


def write_if_changed(ref: ParamRef, piece: Piece, full: torch.Tensor) -> None:
    """As `write_local_shard`, but leave a quantised weight that has these values already."""
    # Quantising its own values again may change them, and a resumed run would drift.
    held = gather_full_tensor(piece) if piece._codec is not None else None
    if held is None or not torch.equal(full.to(held), held):
        write_local_shard(ref, piece, full)


def clone_if_aliased(value: torch.Tensor, targets: set[int]) -> torch.Tensor:
    """Return ``value`` detached, and cloned if its storage's address is among ``targets``."""
    shared = value.untyped_storage().data_ptr() in targets
    return value.detach().clone() if shared else value.detach()


def storage_addresses(pieces: list[Piece]) -> set[int]:
    """Return the addresses of the storages that a write to the pieces would change."""
    views = (view for piece in pieces for _, view in (*piece.parts, *piece._copies))
    return {view.untyped_storage().data_ptr() for view in views if _has_storage(view)}


def _has_storage(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not _is_wrapper(tensor)


def get_address(piece: Piece) -> int:
    """Return where the elements of an unsharded tensor start; 0 for any other, or if empty."""
    views = [] if piece.axes else [view for _, view in piece.parts]
    return views[0].data_ptr() if len(views) == 1 and _has_storage(views[0]) else 0


def tie_key(piece: Piece) -> object:
    """Return a value that is equal for the names of a tied weight.

    ``load_state_dict(assign=True)`` leaves them as separate parameters in the same memory.
    """
    if not (address := get_address(piece)):
        return id(piece.tensor)
    view = piece.parts[0][1]
    return address, view.device, view.dtype, view.shape, view.stride()
