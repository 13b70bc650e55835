"""Checking that shards tile a tensor, in time linear in their number, however they are arranged.

Give each coordinate of each dimension a 64-bit hash, and a box the product, over the dimensions,
of the hash at its end less that at its start. Splitting a box in two keeps the sum of such
weights, so the shards of a tiling weigh exactly as much as the full tensor. For any other shards,
the difference is a nonzero polynomial of degree ndim in the hashes, which for random ones vanishes
with a probability below ndim / 2**64.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate, starmap
from math import prod
from operator import add, gt, le, lt, mul, sub

from backendmap.layout.boxes import ShardMetadata, as_shards, as_sizes, ends
from backendmap.layout.errors import LayoutError

# Shards are weighed this many at a time, so that each is read from memory once.
_BATCH = 512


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
    shape, shards = as_sizes(shape, "the shape"), as_shards(shards)
    if _is_tiling(shards, shape, replicas):
        return
    nonempty = nonempty_shards(shards, shape)
    if replicas:
        nonempty = {indices[0]: nonempty[indices[0]] for indices in group_replicas(nonempty)}
    element = _find_bad_element(list(nonempty.values()), shape)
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


def _is_tiling(shards: list[ShardMetadata], shape: tuple[int, ...], replicas: bool) -> bool:
    """Whether the shards weigh as much as the tensor, as they do not if one is out of bounds."""
    if replicas:
        shards = list({(s.shard_offsets, s.shard_sizes): s for s in shards}.values())
    total = 0
    for start in range(0, len(shards), _BATCH):
        batch = shards[start : start + _BATCH]
        offsets, sizes = [s.shard_offsets for s in batch], [s.shard_sizes for s in batch]
        if set(map(len, sizes)) != {len(shape)}:
            return False
        total += _weigh_boxes(offsets, sizes)
    return total == _weigh_boxes([(0,) * len(shape)], [shape])


def _weigh_boxes(offsets: list[tuple[int, ...]], sizes: list[tuple[int, ...]]) -> int:
    shared, sharded = 1, []
    by_dim = zip(zip(*offsets, strict=True), zip(*sizes, strict=True), strict=True)
    for dim, (lows, lengths) in enumerate(by_dim):
        if lows.count(lows[0]) == len(lows) == lengths.count(lengths[0]):
            shared *= next(_weigh_ranges(dim, lows[:1], lengths[:1]))
        else:
            sharded.append((dim, lows, lengths))
    if len(sharded) == 1:
        dim, lows, lengths = sharded[0]
        if tuple(accumulate(lengths[:-1], initial=lows[0])) == lows:  # They form one box.
            return shared * next(_weigh_ranges(dim, lows[:1], [sum(lengths)]))
    factors = list(starmap(_weigh_ranges, sharded))
    return shared * (sum(reduce(partial(map, mul), factors)) if factors else len(sizes))


def _weigh_ranges(dim: int, lows: Sequence[int], lengths: Sequence[int]) -> Iterator[int]:
    # Text is hashed by SipHash. A table of random numbers would outgrow the processor's cache.
    text = (b"%d:%%x" % dim).__mod__
    highs = map(add, lows, lengths)
    return map(sub, map(hash, map(text, highs)), map(hash, map(text, lows)))


def _find_bad_element(shards: list[ShardMetadata], shape: tuple[int, ...]) -> list[int]:
    """Return the first element, in row-major order, that is not held exactly once."""
    boxes = [*shards, ShardMetadata([0] * len(shape), shape)]
    bounds, factors = [], []
    for dim in range(len(shape)):
        lows = [box.shard_offsets[dim] for box in boxes]
        lengths = [box.shard_sizes[dim] for box in boxes]
        bounds.append((lows, list(map(add, lows, lengths))))
        factors.append(list(_weigh_ranges(dim, lows, lengths)))
    factors.append([*[1] * len(shards), -1])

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
