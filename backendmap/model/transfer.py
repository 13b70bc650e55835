"""Copying logical tensors from one rank's shards to another's, whatever their backends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch

from backendmap.distributed.process_group import Group
from backendmap.distributed.resharding import BUCKET_BYTES, Resharding, Transform, reshard
from backendmap.layout.boxes import Box
from backendmap.model import full_tensor
from backendmap.model.full_tensor import Gather
from backendmap.model.piece import Piece
from backendmap.model.storage import ParamRef, Storage


@dataclass(frozen=True)
class Source:
    """A logical tensor to read, which may have adapters to be merged into it.

    Attributes:
        ref: the stored tensor.
        piece: its local shard.
        prepare_merge: collective: returns the function that merges the adapters into any box.
        compute_merged: collective: returns the full merged tensor, where there is no such function.
        merge_key: is equal for two names of a tied weight if their merged values are.
    """

    ref: ParamRef
    piece: Piece
    prepare_merge: Callable[[], Transform] | None = None
    compute_merged: Callable[[], torch.Tensor] | None = None
    merge_key: object = None

    @property
    def is_merged(self) -> bool:
        return bool(self.prepare_merge or self.compute_merged)

    @property
    def identity(self) -> tuple[object, object]:
        """A value that is equal for two sources with the same values, such as tied weights."""
        return full_tensor.tie_key(self.piece), self.merge_key

    def to_gather(self, dtype: torch.dtype) -> Gather:
        """Collective if it is merged: return what gives the values."""
        if self.compute_merged:
            return Gather(Piece.whole(self.compute_merged()), dtype)
        return Gather(self.piece, dtype, self.prepare_merge() if self.prepare_merge else None)


@dataclass(frozen=True)
class Pair:
    """A source, and the tensor of the same global shape that gets its values."""

    source: Source
    ref: ParamRef
    piece: Piece

    @cached_property
    def needs_full(self) -> bool:
        """Whether the target takes a full tensor: to quantise it, or for ``Storage.written``."""
        return self.piece._codec is not None or any(
            storage._reads_whole and type(storage).written is not Storage.written
            for storage in self.ref._storages()
        )

    @cached_property
    def extra_bytes(self) -> int:
        """The size of the full tensors that are made on each rank."""
        is_computed = bool(self.source.compute_merged or self.source.piece._codec)
        sizes = is_computed * self.source.piece.dtype.itemsize, self.piece.dtype.itemsize
        return prod(self.piece.shape) * (sizes[0] + self.needs_full * sizes[1])


def copy_weights(pairs: Sequence[Pair], group: Group, bucket_bytes: int = BUCKET_BYTES) -> None:
    """Collective: fill each target from its source. The caller has checked that they fit."""
    for bucket in full_tensor.iter_buckets(pairs, lambda pair: pair.extra_bytes, bucket_bytes):
        _copy_bucket(bucket, group, bucket_bytes)
    # Until its region ends, autocast would compute with its casts of the old weights.
    torch.clear_autocast_cache()


def _copy_bucket(pairs: list[Pair], group: Group, bucket_bytes: int) -> None:
    fulls = [
        torch.empty(
            pair.piece.shape,
            dtype=pair.piece.dtype,
            device=pair.piece.tensor.device if pair.needs_full else "meta",
        )
        for pair in pairs
    ]
    tensors = list(map(_describe, pairs, fulls))
    # Only in that mode can a model be written that was built in it.
    is_inference = any(view.is_inference() for each in tensors for _, view in each.targets)
    with torch.inference_mode(is_inference), torch.no_grad():
        reshard(tensors, group, bucket_bytes)
    for pair, full in zip(pairs, fulls, strict=True):
        ref = pair.ref
        if not full.is_meta:
            full_tensor.write_if_changed(ref, pair.piece, full)
            continue
        for storage in ref._storages():
            storage.written(ref.layer, ref.name, full)


def _describe(pair: Pair, full: torch.Tensor) -> Resharding:
    """Collective if the source is merged."""
    source, target = pair.source, pair.piece
    stored = source.piece.dtype
    is_narrower = stored.itemsize < target.dtype.itemsize and not source.is_merged
    piece, dtype, transform = source.to_gather(stored if is_narrower else target.dtype)
    targets = full_tensor.as_parts((*target.parts, *target._copies))
    return Resharding(
        target.shape,
        dtype,
        full_tensor.read_parts(piece),
        targets if full.is_meta else [(Box.full(target.shape), full)],
        transform,
        # As under DDP. Running statistics differ between replicas.
        from_first=not source.ref.is_parameter,
    )
