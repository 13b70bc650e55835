"""Resharding: the box-to-box copies that turn one sharding of a tensor into another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle
from operator import attrgetter, sub
from typing import NamedTuple

from backendmap.layout.boxes import (
    ShardMetadata,
    as_shards,
    as_sizes,
    ends,
    get_remote_device,
    slices,
)
from backendmap.layout.errors import LayoutError, error_context
from backendmap.layout.validation import group_replicas, nonempty_shards, validate_shards


@dataclass(frozen=True, slots=True)
class Copy:
    """The copy of one box from a source shard to a target shard.

    Attributes:
        source: the index of the source shard in its list.
        target: the index of the target shard in its list.
        source_offsets: the box's start within the source shard.
        target_offsets: the box's start within the target shard.
        sizes: the box's size in each dimension; never 0.
    """

    source: int
    target: int
    source_offsets: tuple[int, ...]
    target_offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def source_index(self) -> tuple[slice, ...]:
        """The slices that select the box from the source shard's tensor."""
        return slices(self.source_offsets, self.sizes)

    @property
    def target_index(self) -> tuple[slice, ...]:
        """The slices that select the box from the target shard's tensor."""
        return slices(self.target_offsets, self.sizes)


def plan_copies(
    source: Iterable[ShardMetadata], target: Iterable[ShardMetadata], shape: Sequence[int]
) -> list[Copy]:
    """Return the copies that fill each element of each target shard exactly once.

    Of several replicas in the source, the one with the target's own placement or rank is used;
    otherwise the replicas take turns.

    Args:
        source: shards that tile the tensor, with or without replicas.
        target: any shards of the tensor, so a rank can plan for its own alone.
        shape: the global shape.

    Returns:
        The copies, ordered by target.

    Raises:
        LayoutError: the source has a gap or an overlap, a shard does not fit the shape, or either
            side is a ``Layout`` of partial sums.

    Examples:
        ```python
        from backendmap.layout import device_mesh, plan_copies, shards_of

        source = shards_of([6], device_mesh([2]), "S[0]")
        target = shards_of([6], device_mesh([3]), "S[0]")
        old, new = [[0, 1, 2], [3, 4, 5]], [[None] * 2 for _ in target]
        for copy in plan_copies(source, target, [6]):
            new[copy.target][copy.target_index[0]] = old[copy.source][copy.source_index[0]]
        assert new == [[0, 1], [2, 3], [4, 5]]
        ```
    """
    if any(getattr(side, "pending_sum", False) for side in (source, target)):
        raise LayoutError(
            "Copies cannot create or reduce a partial sum. Redistribute it to R or S."
        )
    shape, source = as_sizes(shape, "the shape"), as_shards(source)
    if not _is_grid(source, shape):
        with error_context("The source"):
            validate_shards(source, shape, replicas=True)
    target_shards = nonempty_shards(target, shape, "Target shard")
    targets = [_Bounds(box.shard_offsets, ends(box), index) for index, box in target_shards.items()]
    replicas = {indices[0]: indices for indices in group_replicas(_select_near(source, targets))}
    sources = [_Bounds(source[at].shard_offsets, ends(source[at]), at) for at in replicas]
    copies = []
    for src, overlapping in _find_intersections(sources, targets):
        picked = _pick_sources(
            replicas[src.position],
            source,
            [target_shards[dst.position] for dst in overlapping],
        )
        for replica, dst in zip(picked, overlapping, strict=True):
            start = tuple(map(max, src.lows, dst.lows))
            offsets = tuple(map(sub, start, src.lows)), tuple(map(sub, start, dst.lows))
            sizes = tuple(map(sub, map(min, src.highs, dst.highs), start))
            copies.append(Copy(replica, dst.position, *offsets, sizes))
    return sorted(copies, key=attrgetter("target"))


def _is_grid(shards: list[ShardMetadata], shape: tuple[int, ...]) -> bool:
    """Whether the shards are all cells of a grid, as on a mesh, which is quicker to check."""
    offsets, sizes = [s.shard_offsets for s in shards], [s.shard_sizes for s in shards]
    if set(map(len, sizes)) != {len(shape)}:
        return False
    cells = 1
    for dim, size in enumerate(shape):
        lows, lengths = [each[dim] for each in offsets], [each[dim] for each in sizes]
        length_at = dict(zip(lows, lengths, strict=True))
        starts = sorted(length_at)
        if len(starts) < len(lows) and list(map(length_at.get, lows)) != lengths:
            return False
        if list(accumulate(map(length_at.__getitem__, starts), initial=0)) != [*starts, size]:
            return False
        cells *= len(starts)
    return len(set(offsets)) == cells


def _pick_sources(
    replicas: list[int], sources: list[ShardMetadata], targets: list[ShardMetadata]
) -> list[int]:
    """Pick one of ``replicas``, which index ``sources``, for each target; a local one if any."""
    if len(replicas) == 1:
        return replicas * len(targets)
    by_locality = {key: index for index in replicas for key in _locality_keys(sources[index])}
    turns = cycle(replicas)
    local = (
        [by_locality[key] for key in _locality_keys(target) if key in by_locality]
        for target in targets
    )
    return [matches[0] if matches else next(turns) for matches in local]


def _locality_keys(shard: ShardMetadata) -> list[object]:
    """Return a shard's device and its host, the more specific first, as far as they are known."""
    remote = get_remote_device(shard)
    return [] if remote is None else [remote] if remote.host is None else [remote, remote.host]


class _Bounds(NamedTuple):
    lows: tuple[int, ...]
    highs: tuple[int, ...]
    position: int


def _select_near(shards: list[ShardMetadata], targets: list[_Bounds]) -> dict[int, ShardMetadata]:
    """Return the non-empty shards that reach the targets' bounding box, by index."""
    near: Iterable[tuple[int, ShardMetadata]] = enumerate(shards) if targets else ()
    lows = map(min, zip(*(box.lows for box in targets), strict=True))
    highs = map(max, zip(*(box.highs for box in targets), strict=True))
    for dim, (low, high) in enumerate(zip(lows, highs, strict=True)):
        near = [
            (index, shard)
            for index, shard in near
            if low - shard.shard_sizes[dim] < shard.shard_offsets[dim] < high
        ]
    return {index: shard for index, shard in near if all(shard.shard_sizes)}


def _find_intersections(
    sources: list[_Bounds], targets: list[_Bounds]
) -> Iterator[tuple[_Bounds, list[_Bounds]]]:
    """Yield each source, which must not overlap another, with the targets that it intersects.

    The sources are partitioned recursively: those before a plane, those after it and those across
    it. A target follows only the groups whose bounding box it reaches.
    """
    stack = [(sources, targets)] if sources else []
    while stack:
        sources, targets = stack.pop()
        starts = list(map(set, zip(*(box.lows for box in sources), strict=True)))
        stops = map(max, zip(*(box.highs for box in sources), strict=True))
        for dim, (low, high) in enumerate(zip(map(min, starts), stops, strict=True)):
            targets = [box for box in targets if box.lows[dim] < high and low < box.highs[dim]]
        if targets and len(sources) == 1:
            yield sources[0], targets
        elif targets:
            dim = starts.index(max(starts, key=len))
            plane = sorted(starts[dim])[len(starts[dim]) // 2]
            groups: tuple[list[_Bounds], ...] = [], [], []
            for box in sources:
                groups[(box.lows[dim] < plane) + (box.highs[dim] <= plane)].append(box)
            stack += [(group, targets) for group in groups if group]
