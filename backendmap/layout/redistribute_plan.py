"""The collectives that take one rank from one placement to another. Nothing here communicates.

A plan has at most three steps, in the order that keeps a reduction smallest: a collective that
also reduces what ends up sharded, an all-reduce of what ends up replicated, and an all-gather.
Within a collective each element goes straight to the ranks that lack it, without padding.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Literal

from backendmap.layout.boxes import ShardMetadata, relative_intersection
from backendmap.layout.chunking import DimMap, get_dim_map
from backendmap.layout.mesh import Mesh
from backendmap.layout.placement import Placement

Kind = Literal["local", "all_gather", "reduce_scatter", "all_to_all"]


@dataclass(frozen=True)
class BufferLayout:
    """Boxes of a local tensor, packed one after the other into a flat buffer.

    Attributes:
        indices: the slices that select each box from the local tensor.
        shapes: each box's shape.
        counts: each box's number of elements.
        in_order: whether the buffer is just the tensor's own elements, in row-major order.
    """

    indices: list[tuple[slice, ...]]
    shapes: list[tuple[int, ...]]
    counts: list[int]
    in_order: bool

    @classmethod
    def from_boxes(cls, boxes: Sequence[ShardMetadata], shape: tuple[int, ...]) -> BufferLayout:
        shapes = [box.shard_sizes for box in boxes]
        counts = list(map(prod, shapes))
        in_order, rows = bool(shape) and sum(counts) == prod(shape), 0
        for box in boxes:
            if in_order and all(box.shard_sizes):
                in_order = box.shard_offsets[0] == rows and box.shard_sizes[1:] == shape[1:]
                rows += box.shard_sizes[0]
        return cls([box.index for box in boxes], shapes, counts, in_order)


@dataclass(frozen=True)
class CollectiveStep:
    """An all-gather, reduce-scatter, all-to-all or local copy of boxes, as one rank runs it.

    Attributes:
        axes: the mesh axes along which the ranks of the group lie.
        ranks: the group's ranks in ascending order, which is also the order of the boxes.
        sent: boxes of the old local tensor; only one, if every rank gets the same.
        received: boxes of the new local tensor; only one, if it is the sum of what all ranks send.
        shape: the shape of the new local tensor.
        sums: whether the received boxes overlap, and are to be added.
        zeroed: whether the new tensor starts as zeros, to add to or to fill only in part.
    """

    kind: Kind
    axes: tuple[int, ...]
    ranks: tuple[int, ...]
    sent: BufferLayout
    received: BufferLayout
    shape: tuple[int, ...]
    sums: bool
    zeroed: bool


@dataclass(frozen=True)
class AllReduceStep:
    """An all-reduce among the ranks along some mesh axes."""

    axes: tuple[int, ...]
    ranks: tuple[int, ...]


@lru_cache(maxsize=4096)
def plan_redistribute(
    shape: tuple[int, ...], mesh: Mesh, source: Placement, target: Placement, rank: int
) -> tuple[CollectiveStep | AllReduceStep, ...]:
    """Return the steps of ``rank``, in order. Every rank in a step's group has that step."""
    mesh.coordinate(rank)
    start, end = get_dim_map(source, mesh, len(shape)), get_dim_map(target, mesh, len(shape))
    scattered = start.partial & end.sharded
    reduced = start.partial - end.partial - scattered
    unsharded = start.sharded - end.sharded

    def plan_step(before: DimMap, after: DimMap) -> list[CollectiveStep]:
        return [] if before == after else [_plan_collective(shape, mesh, before, after, rank)]

    if not reduced and not (scattered and unsharded - end.partial):
        return (*plan_step(start, end),)
    # Until the reductions are done, the axes that will stop sharding go on sharding.
    axes = tuple(
        (*new, *(axis for axis in old if axis in unsharded))
        for old, new in zip(start.axes, end.axes, strict=True)
    )
    return (
        *plan_step(start, DimMap(axes, start.partial - scattered)),
        *([AllReduceStep(*_group_along(mesh, reduced, rank))] if reduced else []),
        *plan_step(DimMap(axes, start.partial & end.partial), end),
    )


def _plan_collective(
    shape: tuple[int, ...], mesh: Mesh, before: DimMap, after: DimMap, rank: int
) -> CollectiveStep:
    summed, new_partial = before.partial - after.partial, after.partial - before.partial
    # An axis moves no elements if it and the axes outside it shard the dimension as before.
    moved = {
        axis
        for old, new in zip(before.axes, after.axes, strict=True)
        for depth, axis in enumerate(old, 1)
        if old[:depth] != new[:depth] and axis not in new_partial
    }
    old_shard, new_shard = before.box(shape, mesh, rank), after.box(shape, mesh, rank)
    # Of replicas that become partial sums, the first keeps its values and the rest get zeros.
    gets_zeros = any(mesh.coordinate(rank)[axis] for axis in new_partial - before.sharded)
    axes, ranks = _group_along(mesh, () if gets_zeros else summed | moved, rank)
    kind: Kind = "all_to_all"
    if not axes:
        kind = "local"
    elif not moved:
        kind = "reduce_scatter"
    elif not summed and not moved & after.sharded:
        kind = "all_gather"
    peers = () if gets_zeros else ranks
    receivers = [rank] if kind == "all_gather" else peers
    senders = [rank] if kind == "reduce_scatter" else peers
    sent = [relative_intersection(old_shard, after.box(shape, mesh, peer)) for peer in receivers]
    received = [relative_intersection(new_shard, before.box(shape, mesh, peer)) for peer in senders]
    return CollectiveStep(
        kind,
        axes,
        ranks,
        BufferLayout.from_boxes(sent, old_shard.shard_sizes),
        BufferLayout.from_boxes(received, new_shard.shard_sizes),
        new_shard.shard_sizes,
        sums=bool(summed and moved),
        zeroed=gets_zeros or bool(new_partial & before.sharded or (summed and moved)),
    )


def _group_along(
    mesh: Mesh, axes: Collection[int], rank: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the axes in order, and the ranks that differ from ``rank`` only along them."""
    ordered = tuple(sorted(axes))
    return ordered, tuple(sorted(mesh.submesh(ordered, rank).device_ids))
