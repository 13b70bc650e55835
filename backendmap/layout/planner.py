"""The box-to-box copies that turn one sharding of a tensor into another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from operator import attrgetter, sub
from typing import NamedTuple

from backendmap.layout.boxes import ShardMetadata, as_shards, as_sizes, ends, owner_of, slices
from backendmap.layout.errors import LayoutError, error_context
from backendmap.layout.validation import group_replicas, nonempty_shards, validate_shards


@dataclass(frozen=True, slots=True)
class Copy:
    """One box that goes from a source shard to a target shard.

    Attributes:
        source, target: the positions of the two shards in their lists.
        source_offsets, target_offsets: where the box starts within each shard.
        sizes: how far it reaches; never 0.
    """

    source: int
    target: int
    source_offsets: tuple[int, ...]
    target_offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def source_index(self) -> tuple[slice, ...]:
        """The slices that cut the box out of the source shard's tensor."""
        return slices(self.source_offsets, self.sizes)

    @property
    def target_index(self) -> tuple[slice, ...]:
        """The slices of the target shard's tensor that it fills."""
        return slices(self.target_offsets, self.sizes)


def plan_copies(
    source: Iterable[ShardMetadata], target: Iterable[ShardMetadata], shape: Sequence[int]
) -> list[Copy]:
    """Return the copies that fill each element of each target shard exactly once, by target.

    The source must tile the tensor, with replicas or without. Of several replicas, the one with
    the target's own placement or rank is taken; otherwise they take turns. The targets may be any
    boxes of the tensor, so a rank can plan for its own alone.
    """
    if any(getattr(side, "pending_sum", False) for side in (source, target)):
        raise LayoutError("Copies cannot make or finish a pending sum. Redistribute it to R or S.")
    shape, source = as_sizes(shape, "the shape"), as_shards(source)
    with error_context("The source"):
        validate_shards(source, shape, replicas=True)
    held, wanted = nonempty_shards(source, shape), nonempty_shards(target, shape, "Target shard")
    replicas = {places[0]: places for places in group_replicas(held)}
    sources = [_Bounds(held[place].shard_offsets, ends(held[place]), place) for place in replicas]
    targets = [_Bounds(box.shard_offsets, ends(box), place) for place, box in wanted.items()]
    copies = []
    for one, others in _meetings(sources, targets):
        givers = _givers(replicas[one.place], held, [wanted[other.place] for other in others])
        for giver, other in zip(givers, others, strict=True):
            start = tuple(map(max, one.lows, other.lows))
            offsets = tuple(map(sub, start, one.lows)), tuple(map(sub, start, other.lows))
            sizes = tuple(map(sub, map(min, one.highs, other.highs), start))
            copies.append(Copy(giver, other.place, *offsets, sizes))
    return sorted(copies, key=attrgetter("target"))


def _givers(
    places: list[int], held: dict[int, ShardMetadata], takers: list[ShardMetadata]
) -> list[int]:
    """Choose one of the replicas at ``places`` for each taker."""
    if len(places) == 1:
        return places * len(takers)
    near = {home: place for place in places for home in _homes(held[place])}
    turns = cycle(places)
    found = ([near[home] for home in _homes(taker) if home in near] for taker in takers)
    return [nearest[0] if nearest else next(turns) for nearest in found]


def _homes(shard: ShardMetadata) -> list[object]:
    owner = owner_of(shard)
    return [] if owner is None else [owner] if owner.host is None else [owner, owner.host]


class _Bounds(NamedTuple):
    lows: tuple[int, ...]
    highs: tuple[int, ...]
    place: int


def _meetings(
    sources: list[_Bounds], targets: list[_Bounds]
) -> Iterator[tuple[_Bounds, list[_Bounds]]]:
    """Yield each source, which must not overlap another, with the targets that it intersects.

    The sources are parted again and again: those before a plane, those after it and those across
    it. A target follows only the parts whose bounding box it reaches.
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
            parts: tuple[list[_Bounds], ...] = [], [], []
            for box in sources:
                parts[(box.lows[dim] < plane) + (box.highs[dim] <= plane)].append(box)
            stack += [(part, targets) for part in parts if part]
