"""Which positions of a sequence each rank holds, with zigzag load balancing. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from backendmap.parallel.balanced_split import balanced_split

if TYPE_CHECKING:
    from backendmap.parallel.context.state import CPState

# Ascending positions in the full sequence.
Ranges = tuple[range, ...]

# With one token, a rank's tensors would not show which dimension is the sequence.
FEWEST_PER_RANK = 2


def merge_ranges(ranges: Iterable[range]) -> Ranges:
    """Return the same positions in the same order, with adjacent ranges merged."""
    merged: list[range] = []
    for chunk in filter(None, ranges):
        touches = bool(merged) and merged[-1].stop == chunk.start
        merged.append(range(merged.pop().start, chunk.stop) if touches else chunk)
    return tuple(merged)


def num_tokens(ranges: Iterable[range]) -> int:
    return sum(map(len, ranges))


def with_local_offsets(ranges: Iterable[range]) -> Iterator[tuple[int, range]]:
    """Yield each range with its offset in a tensor that holds just these ranges."""
    offset = 0
    for chunk in ranges:
        yield offset, chunk
        offset += len(chunk)


@lru_cache(maxsize=256)
def _zigzag_chunks(start: int, length: int, ranks: int) -> list[Ranges]:
    # One chunk from the front and one from the back, so that causal attention costs each the same.
    halves = balanced_split(range(start, start + length), 2 * ranks)
    return [(halves[rank], halves[-1 - rank]) for rank in range(ranks)]


class Segment(NamedTuple):
    """A contiguous range of the sequence, either sharded over the ranks or replicated."""

    length: int
    is_sharded: bool


@dataclass(frozen=True)
class SeqLayout:
    """How a sequence of segments, such as text and then image, is sharded over the ranks."""

    segments: tuple[Segment, ...]
    cp_state: CPState

    @cached_property
    def global_length(self) -> int:
        return sum(segment.length for segment in self.segments)

    @cached_property
    def local_lengths(self) -> list[int]:
        """The length of each segment on this rank."""
        group = self.cp_state.group
        return [
            num_tokens(_zigzag_chunks(0, length, group.size)[group.rank]) if is_sharded else length
            for length, is_sharded in self.segments
        ]

    @cached_property
    def local_length(self) -> int:
        return sum(self.local_lengths)

    @cached_property
    def is_sharded(self) -> bool:
        return any(segment.is_sharded for segment in self.segments)

    @cached_property
    def held(self) -> list[Ranges]:
        """The positions that each rank holds."""
        return self._ranges_by_rank(replicas=self.cp_state.group.size)

    @cached_property
    def owned(self) -> list[Ranges]:
        """The positions that each rank owns: as ``held``, but replicated ones are the first's."""
        return self._ranges_by_rank(replicas=1)

    def _ranges_by_rank(self, *, replicas: int) -> list[Ranges]:
        ranks = self.cp_state.group.size
        found: list[list[range]] = [[] for _ in range(ranks)]
        start = 0
        for length, is_sharded in self.segments:
            whole: list[Ranges] = [(range(start, start + length),)] * replicas
            by_rank = _zigzag_chunks(start, length, ranks) if is_sharded else whole
            for ranges, own in zip(found, by_rank, strict=False):
                ranges += own
            start += length
        return list(map(merge_ranges, found))

    def with_segments(self, segments: Iterable[Segment]) -> SeqLayout:
        """Return the layout of another sequence on the same ranks."""
        found: list[Segment] = []
        for length, is_sharded in segments:
            if found and not (is_sharded or found[-1].is_sharded):
                length += found.pop().length
            if length:
                found.append(Segment(length, is_sharded))
        return replace(self, segments=tuple(found))

    def local_offset(self, position: int) -> int | None:
        """Return how many tokens this rank holds before a position; None inside a sharded part."""
        offset = 0
        for segment, length in zip(self.segments, self.local_lengths, strict=True):
            if position < segment.length:
                return None if position and segment.is_sharded else offset + position
            position, offset = position - segment.length, offset + length
        return offset

    def slice_local(self, start: int, stop: int) -> SeqLayout | None:
        """Return the layout of a local slice; None if it takes a sharded segment in part."""
        found, offset = [], 0
        for segment, length in zip(self.segments, self.local_lengths, strict=True):
            overlap = max(min(stop, offset + length) - max(start, offset), 0)
            if segment.is_sharded and 0 < overlap < length:
                return None
            if overlap:
                found.append(segment if segment.is_sharded else Segment(overlap, False))
            offset += length
        return self.with_segments(found) if stop <= offset else None


def intersect(first: Ranges, second: Ranges) -> Ranges:
    """Return the positions that are in both."""
    return merge_ranges(
        range(max(a.start, b.start), min(a.stop, b.stop)) for a in first for b in second
    )


def local_ranges(inner: Ranges, outer: Ranges) -> Ranges:
    """Return where the positions ``inner`` lie in a tensor that holds ``outer``."""
    return merge_ranges(
        range(offset + max(a.start, b.start) - b.start, offset + min(a.stop, b.stop) - b.start)
        for a in inner
        for offset, b in with_local_offsets(outer)
    )
