"""Composing a partition over "tp" or "ep" with a backend's own sharding of the local tensor.

The backend sees only this rank's tensor-parallel shard, or its experts, and may shard that further.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.partition import DimPartition, LocalRange
from backendmap.layout.boxes import ShardMetadata
from backendmap.model import module_state
from backendmap.model.piece import AxisBoxes, Boxes, Piece


def _get_sharding(layer: nn.Module, name: str) -> tuple[int, DimPartition, ParallelDims]:
    state = module_state.ensure_state(layer)
    assert state.dims is not None
    return *state.partitions[name], state.dims


def shape_on_rank(layer: nn.Module, name: str, shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """Return the shape of a tensor's tensor-parallel shard on a global rank, given this rank's."""
    if not module_state.is_tp_sharded(layer, name):
        return tuple(shape)
    dim, partition, dims = _get_sharding(layer, name)
    return _replace_at(shape, dim, partition.length(dims.rank(partition.axis, of=rank)))


def compose_shards(layer: nn.Module, name: str, stored: Piece) -> Piece:
    """Return the logical tensor's piece, given the backend's piece of the tensor-parallel shard."""
    dim, partition, dims = _get_sharding(layer, name)
    group = dims.group(partition.axis)
    length = partition.length(group.rank)
    if len(stored.shape) <= dim or stored.shape[dim] != length:
        raise ValueError(
            f"{type(layer).__name__}.{name} has the shape {stored.shape}, but parallelize() left "
            f"this rank {length} along dimension {dim}. Replace or resize weights "
            "before parallelize(), and set values with write()."
        )
    parts: dict[bool, list[tuple[ShardMetadata, torch.Tensor]]] = {True: [], False: []}
    for box, view in stored.parts:
        for global_box, offset, is_owner in _to_global(
            box, dim, partition.local_ranges[group.rank]
        ):
            parts[is_owner].append(
                (global_box, view.narrow(dim, offset, global_box.shard_sizes[dim]))
            )
    return replace(
        stored,
        shape=_replace_at(stored.shape, dim, partition.size),
        parts=parts[True],
        axes=(*stored.axes, group),
        boxes=partial(_boxes_by_rank, stored, dim, partition, dims),
        _copies=parts[False],
    )


def _replace_at(values: Sequence[int], dim: int, value: int) -> tuple[int, ...]:
    return (*values[:dim], value, *values[dim + 1 :])


def _to_global(
    box: ShardMetadata, dim: int, ranges: list[LocalRange]
) -> Iterator[tuple[ShardMetadata, int, bool]]:
    """Map a local box to global boxes. Yield each with its local offset and ``is_owner``."""
    offsets, sizes = box.shard_offsets, box.shard_sizes
    for local, start, length, is_owner in ranges:
        low, high = max(offsets[dim], local), min(offsets[dim] + sizes[dim], local + length)
        if low < high:
            global_offsets = _replace_at(offsets, dim, start + low - local)
            global_box = ShardMetadata(global_offsets, _replace_at(sizes, dim, high - low))
            yield global_box, low - offsets[dim], is_owner


def _boxes_by_rank(
    stored: Piece, dim: int, partition: DimPartition, dims: ParallelDims
) -> dict[int, Boxes]:
    tp_ranks = [dims.rank(partition.axis, of=rank) for rank in range(dims.size())]
    lengths = map(partition.length, range(len(partition.ranges)))
    shapes = [_replace_at(stored.shape, dim, length) for length in lengths]
    if stored.boxes is None:
        full = [[ShardMetadata([0] * len(shape), shape)] for shape in shapes]
        local: dict[int, Boxes] = {rank: full[index] for rank, index in enumerate(tp_ranks)}
    elif isinstance(stored.boxes, AxisBoxes):
        by_shape = {shape: stored.boxes(shape) for shape in set(shapes)}
        local = {rank: by_shape[shapes[index]][rank] for rank, index in enumerate(tp_ranks)}
    else:
        local = dict(stored.boxes())
    return {
        rank: [
            global_box
            for box in boxes
            for global_box, _, _ in _to_global(box, dim, partition.local_ranges[tp_ranks[rank]])
        ]
        for rank, boxes in local.items()
    }
