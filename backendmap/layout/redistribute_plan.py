"""The collectives that take one rank from one placement to another. Nothing here communicates.

A route is at most three steps, in the order that keeps a reduction smallest: an exchange that
also sums what ends up sharded, an all-reduce of what ends up replicated, and an all-gather.
Within an exchange each element goes straight to the ranks that lack it, without padding.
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
    """Boxes of a local tensor, as a flat buffer holds them: one after the other.

    Attributes:
        in_order: whether that buffer is just the tensor's own elements, in row-major order.
    """

    indices: list[tuple[slice, ...]]
    shapes: list[tuple[int, ...]]
    counts: list[int]
    in_order: bool

    @classmethod
    def of(cls, boxes: Sequence[ShardMetadata], shape: tuple[int, ...]) -> BufferLayout:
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
    """Ranks that trade boxes.

    Attributes:
        axes: the mesh axes along which they lie.
        ranks: in ascending order, which is also that of the regions.
        sent: boxes of the old local tensor; only one, if every rank gets the same.
        received: boxes of the new one; only one, if it is the sum of what every rank sends.
        shape: that of the new local tensor.
        sums: whether the boxes received overlap, and are to be added.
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
    axes: tuple[int, ...]
    ranks: tuple[int, ...]


@lru_cache(maxsize=4096)
def plan_redistribute(
    shape: tuple[int, ...], mesh: Mesh, source: Placement, target: Placement, rank: int
) -> tuple[CollectiveStep | AllReduceStep, ...]:
    """Return what ``rank`` does, in order. The ranks of each step all have that step."""
    mesh.coordinate(rank)
    start, end = get_dim_map(source, mesh, len(shape)), get_dim_map(target, mesh, len(shape))
    scattered = start.pending & end.sharded
    reduced = start.pending - end.pending - scattered
    freed = start.sharded - end.sharded

    def exchange(before: DimMap, after: DimMap) -> list[CollectiveStep]:
        return [] if before == after else [_exchange(shape, mesh, before, after, rank)]

    if not reduced and not (scattered and freed - end.pending):
        return (*exchange(start, end),)
    # Until the sums are done, the axes that will stop sharding go on sharding.
    axes = tuple(
        (*new, *(axis for axis in old if axis in freed))
        for old, new in zip(start.axes, end.axes, strict=True)
    )
    return (
        *exchange(start, DimMap(axes, start.pending - scattered)),
        *([AllReduceStep(*_line(mesh, reduced, rank))] if reduced else []),
        *exchange(DimMap(axes, start.pending & end.pending), end),
    )


def _exchange(
    shape: tuple[int, ...], mesh: Mesh, before: DimMap, after: DimMap, rank: int
) -> CollectiveStep:
    summed, opened = before.pending - after.pending, after.pending - before.pending
    # An axis leaves its elements where they are if it and those outside it cut as they did.
    moved = {
        axis
        for old, new in zip(before.axes, after.axes, strict=True)
        for depth, axis in enumerate(old, 1)
        if old[:depth] != new[:depth] and axis not in opened
    }
    had, has = before.box(shape, mesh, rank), after.box(shape, mesh, rank)
    # Of replicas that become the terms of a sum, the first keeps its values and the rest get zeros.
    silent = any(mesh.coordinate(rank)[axis] for axis in opened - before.sharded)
    axes, ranks = _line(mesh, () if silent else summed | moved, rank)
    kind: Kind = "all_to_all"
    if not axes:
        kind = "local"
    elif not moved:
        kind = "reduce_scatter"
    elif not summed and not moved & after.sharded:
        kind = "all_gather"
    peers = () if silent else ranks
    takers = [rank] if kind == "all_gather" else peers
    givers = [rank] if kind == "reduce_scatter" else peers
    sent = [relative_intersection(had, after.box(shape, mesh, peer)) for peer in takers]
    received = [relative_intersection(has, before.box(shape, mesh, peer)) for peer in givers]
    return CollectiveStep(
        kind,
        axes,
        ranks,
        BufferLayout.of(sent, had.shard_sizes),
        BufferLayout.of(received, has.shard_sizes),
        has.shard_sizes,
        sums=bool(summed and moved),
        zeroed=silent or bool(opened & before.sharded or (summed and moved)),
    )


def _line(mesh: Mesh, axes: Collection[int], rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the axes in order, and the ranks that differ from ``rank`` only along them."""
    ordered = tuple(sorted(axes))
    return ordered, tuple(sorted(mesh.submesh(ordered, rank).device_ids))
