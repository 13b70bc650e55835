"""Checking that shards tile a tensor, in time linear in their number, however they are arranged.

Give each coordinate of each dimension a random number, and a box the product, over the dimensions,
of the number at its end less that at its start. Splitting a box in two keeps the sum of such
weights, so the shards of a tiling weigh exactly as much as the full tensor. For any other shards,
the difference is a nonzero polynomial of degree ndim, which vanishes with a probability below
ndim / 2**64.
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

    Args:
        shards: our ``ShardMetadata`` or torch's. Empty shards are legal anywhere.
        shape: the global shape.
        replicas: whether several shards may be the very same box.

    Raises:
        LayoutError: two shards overlap, one is out of bounds or has the wrong number of
            dimensions, or no shard covers some region. The message names the shards or the region.
    """
    shape = as_sizes(shape, "the shape")
    nonempty = nonempty_shards(shards, shape)
    if replicas:
        nonempty = {indices[0]: nonempty[indices[0]] for indices in group_replicas(nonempty)}
    element = _find_bad_element(list(nonempty.values()), shape)
    if element is None:
        return
    covering = [
        (index, shard)
        for index, shard in nonempty.items()
        if all(map(le, shard.shard_offsets, element)) and all(map(lt, element, ends(shard)))
    ]
    if not covering:
        gap = _grow_gap(element, list(nonempty.values()), shape)
        raise LayoutError(
            f"No shard covers {gap} of the shape {shape}. Add a shard for it, or extend one."
        )
    (one, first), (other, second) = covering[:2]
    same = first.index == second.index
    raise LayoutError(
        f"Shards {one} and {other} overlap: {first} and {second}. "
        + ("If they are replicas, pass replicas=True." if same else "Shorten or move one of them.")
    )


def nonempty_shards(
    shards: Iterable[ShardMetadata], shape: tuple[int, ...], noun: str = "Shard"
) -> dict[int, ShardMetadata]:
    """Return the non-empty shards, by index. Raise if a shard does not fit the shape."""
    nonempty = {}
    for index, shard in enumerate(as_shards(shards)):
        sizes = shard.shard_sizes
        if len(sizes) != len(shape):
            raise LayoutError(
                f"{noun} {index}, {shard}, has {len(sizes)} dimensions, but the shape {shape} has "
                f"{len(shape)}. Give every shard an offset and a size for each."
            )
        if all(sizes):
            if any(map(gt, map(add, shard.shard_offsets, sizes), shape)):
                raise LayoutError(
                    f"{noun} {index}, {shard}, is out of bounds for the shape {shape}. "
                    "Shorten it, or pass the global shape."
                )
            nonempty[index] = shard
    return nonempty


def group_replicas(shards: dict[int, ShardMetadata]) -> list[list[int]]:
    """Group the indices of shards that are the same box."""
    groups = defaultdict(list)
    for index, shard in shards.items():
        groups[shard.shard_offsets, shard.shard_sizes].append(index)
    return list(groups.values())


def _find_bad_element(shards: list[ShardMetadata], shape: tuple[int, ...]) -> list[int] | None:
    """Return the first element, in row-major order, that is not held exactly once."""
    boxes = [*shards, ShardMetadata([0] * len(shape), shape)]
    random_number = partial(Random().getrandbits, 64)
    bounds, factors = [], []
    for dim in range(len(shape)):
        lows = [box.shard_offsets[dim] for box in boxes]
        highs = [box.shard_offsets[dim] + box.shard_sizes[dim] for box in boxes]
        at = defaultdict[int, int](random_number).__getitem__
        bounds.append((lows, highs))
        factors.append(list(map(sub, map(at, highs), map(at, lows))))
    factors.append([*[1] * len(shards), -1])
    if sum(map(prod, zip(*factors, strict=True))) == 0:
        return None

    # Along each dimension in turn, find the first cross-section whose weights do not cancel.
    element = []
    crossed: Sequence[int] = range(len(boxes))
    for dim, (lows, highs) in enumerate(bounds):
        changes: dict[int, int] = defaultdict(int)
        for box in crossed:
            weight = prod(column[box] for column in factors[dim + 1 :])
            changes[lows[box]] += weight
            changes[highs[box]] -= weight
        element.append(min(offset for offset, change in changes.items() if change))
        crossed = [box for box in crossed if lows[box] <= element[-1] < highs[box]]
    return element


def _grow_gap(
    element: list[int], shards: list[ShardMetadata], shape: tuple[int, ...]
) -> ShardMetadata:
    """Grow an uncovered element into a box, one dimension at a time, until it meets a shard."""
    ahead = [shard.shard_offsets for shard in shards if all(map(lt, element, ends(shard)))]
    stops = [start + 1 for start in element]
    for dim in reversed(range(len(shape))):
        stops[dim] = shape[dim]
        blocking = (offsets[dim] for offsets in ahead if all(map(lt, offsets, stops)))
        stops[dim] = min(blocking, default=shape[dim])
    return ShardMetadata(element, map(sub, stops, element))
