"""Whether shards tile a tensor, in time linear in their number, however they are arranged.

Give each coordinate of each dimension a random number, and a box the product, over the dimensions,
of the number at its end less that at its start. Cutting a box in two keeps the sum of such weights,
so the shards of a tiling weigh exactly as much as the whole. For any other shards, the difference
is a polynomial of degree ndim that is not zero, and vanishes with a chance below ndim / 2**64.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from math import prod
from operator import add, gt, le, lt, sub
from random import Random

from backendmap.layout.boxes import ShardMetadata, as_shards, as_sizes, ends
from backendmap.layout.errors import LayoutError


def validate_shards(
    shards: Iterable[ShardMetadata], shape: Sequence[int], *, replicas: bool = False
) -> None:
    """Raise a LayoutError unless the shards hold each element of the tensor exactly once.

    The error names the overlapping pair, the shard out of bounds, or a region that nothing covers.
    Empty shards are legal anywhere. With ``replicas``, several shards may be the very same box.
    """
    shape = as_sizes(shape, "the shape")
    solid = nonempty_shards(shards, shape)
    if replicas:
        solid = {places[0]: solid[places[0]] for places in group_replicas(solid)}
    cell = _first_fault(list(solid.values()), shape)
    if cell is None:
        return
    holders = [
        (place, shard)
        for place, shard in solid.items()
        if all(map(le, shard.shard_offsets, cell)) and all(map(lt, cell, ends(shard)))
    ]
    if not holders:
        gap = _gap_from(cell, list(solid.values()), shape)
        raise LayoutError(
            f"No shard covers {gap} of the shape {shape}. Add a shard for it, or extend one."
        )
    (one, first), (other, second) = holders[:2]
    same = first.index == second.index
    raise LayoutError(
        f"Shards {one} and {other} overlap: {first} and {second}. "
        + ("If they are copies, pass replicas=True." if same else "Shorten or move one of them.")
    )


def nonempty_shards(
    shards: Iterable[ShardMetadata], shape: tuple[int, ...], noun: str = "Shard"
) -> dict[int, ShardMetadata]:
    """Return the shards that hold anything, by position. Raise if one does not fit the shape."""
    solid = {}
    for place, shard in enumerate(as_shards(shards)):
        sizes = shard.shard_sizes
        if len(sizes) != len(shape):
            raise LayoutError(
                f"{noun} {place}, {shard}, has {len(sizes)} dimensions, but the shape {shape} has "
                f"{len(shape)}. Give every shard an offset and a size for each."
            )
        if all(sizes):
            if any(map(gt, map(add, shard.shard_offsets, sizes), shape)):
                raise LayoutError(
                    f"{noun} {place}, {shard}, is out of bounds for the shape {shape}. "
                    "Shorten it, or pass the whole tensor's shape."
                )
            solid[place] = shard
    return solid


def group_replicas(shards: dict[int, ShardMetadata]) -> list[list[int]]:
    """Group the positions of shards that are the same box."""
    groups = defaultdict(list)
    for place, shard in shards.items():
        groups[shard.shard_offsets, shard.shard_sizes].append(place)
    return list(groups.values())


def _first_fault(shards: list[ShardMetadata], shape: tuple[int, ...]) -> list[int] | None:
    """Return the first element, in row-major order, that is not held exactly once."""
    boxes = [*shards, ShardMetadata([0] * len(shape), shape)]
    number = partial(Random().getrandbits, 64)
    spans, factors = [], []
    for dim in range(len(shape)):
        lows = [box.shard_offsets[dim] for box in boxes]
        highs = [box.shard_offsets[dim] + box.shard_sizes[dim] for box in boxes]
        at = defaultdict[int, int](number).__getitem__
        spans.append((lows, highs))
        factors.append(list(map(sub, map(at, highs), map(at, lows))))
    factors.append([*[1] * len(shards), -1])
    if sum(map(prod, zip(*factors, strict=True))) == 0:
        return None

    # Along each dimension in turn, find the first cross-section whose weights do not cancel.
    cell = []
    crossed: Sequence[int] = range(len(boxes))
    for dim, (lows, highs) in enumerate(spans):
        changes: dict[int, int] = defaultdict(int)
        for box in crossed:
            weight = prod(column[box] for column in factors[dim + 1 :])
            changes[lows[box]] += weight
            changes[highs[box]] -= weight
        cell.append(min(place for place, change in changes.items() if change))
        crossed = [box for box in crossed if lows[box] <= cell[-1] < highs[box]]
    return cell


def _gap_from(
    cell: list[int], shards: list[ShardMetadata], shape: tuple[int, ...]
) -> ShardMetadata:
    """Grow an uncovered element into a box, one dimension at a time, until it meets a shard."""
    ahead = [shard.shard_offsets for shard in shards if all(map(lt, cell, ends(shard)))]
    stops = [start + 1 for start in cell]
    for dim in reversed(range(len(shape))):
        stops[dim] = shape[dim]
        blocking = (offsets[dim] for offsets in ahead if all(map(lt, offsets, stops)))
        stops[dim] = min(blocking, default=shape[dim])
    return ShardMetadata(cell, map(sub, stops, cell))
