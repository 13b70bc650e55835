"""Which positions of a sequence each rank holds. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from backendmap.parallel.balanced_split import balanced_split

if TYPE_CHECKING:
    from backendmap.parallel.context.state import CPState

# Ascending positions in the whole sequence.
Spans = tuple[range, ...]

# With one token, a rank's tensors would not show which dimension is the sequence.
FEWEST_PER_RANK = 2


def merge_ranges(spans: Iterable[range]) -> Spans:
    """Return the same positions in the same order, in as few ranges as can be."""
    found: list[range] = []
    for span in filter(None, spans):
        touches = bool(found) and found[-1].stop == span.start
        found.append(range(found.pop().start, span.stop) if touches else span)
    return tuple(found)


def num_tokens(spans: Iterable[range]) -> int:
    return sum(map(len, spans))


def with_local_offsets(spans: Iterable[range]) -> Iterator[tuple[int, range]]:
    """Yield each span with where it starts in a tensor that holds just these."""
    at = 0
    for span in spans:
        yield at, span
        at += len(span)


@lru_cache(maxsize=256)
def _dealt(start: int, length: int, ranks: int) -> list[Spans]:
    # One chunk from the front and one from the back, so that causal attention costs each the same.
    halves = balanced_split(range(start, start + length), 2 * ranks)
    return [(halves[rank], halves[-1 - rank]) for rank in range(ranks)]


class Segment(NamedTuple):
    """A stretch of the sequence, which is dealt to the ranks or which each of them holds."""

    length: int
    split: bool


@dataclass(frozen=True)
class SeqLayout:
    """A sequence, such as text and then image, and the ranks that it is split over."""

    segments: tuple[Segment, ...]
    cp_state: CPState

    @cached_property
    def total(self) -> int:
        return sum(segment.length for segment in self.segments)

    @cached_property
    def lengths(self) -> list[int]:
        """How much of each segment this rank holds."""
        group = self.cp_state.group
        return [
            num_tokens(_dealt(0, length, group.size)[group.rank]) if split else length
            for length, split in self.segments
        ]

    @cached_property
    def local(self) -> int:
        return sum(self.lengths)

    @property
    def is_split(self) -> bool:
        return any(segment.split for segment in self.segments)

    @cached_property
    def held(self) -> list[Spans]:
        """What each rank holds."""
        return self._spans(deal_all=False)

    @cached_property
    def owned(self) -> list[Spans]:
        """What each rank answers for. Unlike in ``held``, each position comes once."""
        return self._spans(deal_all=True)

    def _spans(self, *, deal_all: bool) -> list[Spans]:
        ranks = self.cp_state.group.size
        found: list[list[range]] = [[] for _ in range(ranks)]
        start = 0
        for length, split in self.segments:
            whole = [(range(start, start + length),)] * ranks
            shares = _dealt(start, length, ranks) if split or deal_all else whole
            for spans, share in zip(found, shares, strict=True):
                spans += share
            start += length
        return list(map(merge_ranges, found))

    def of(self, segments: Iterable[Segment]) -> SeqLayout:
        """Return another sequence on the same ranks."""
        found: list[Segment] = []
        for length, split in segments:
            if found and not (split or found[-1].split):
                length += found.pop().length
            if length:
                found.append(Segment(length, split))
        return replace(self, segments=tuple(found))

    def sliced(self, start: int, stop: int) -> SeqLayout | None:
        """Return the local positions from start to stop; None if that cuts a split segment."""
        found, at = [], 0
        for segment, length in zip(self.segments, self.lengths, strict=True):
            kept = max(min(stop, at + length) - max(start, at), 0)
            if segment.split and 0 < kept < length:
                return None
            if kept:
                found.append(segment if segment.split else Segment(kept, False))
            at += length
        return self.of(found) if stop <= at else None


def local_ranges(inner: Spans, outer: Spans) -> Spans:
    """Return where the positions ``inner`` lie in a tensor that holds ``outer``."""
    return merge_ranges(
        range(at + max(a.start, b.start) - b.start, at + min(a.stop, b.stop) - b.start)
        for a in inner
        for at, b in with_local_offsets(outer)
    )
