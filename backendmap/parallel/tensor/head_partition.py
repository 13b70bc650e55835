"""Dealing a block's heads out to the ranks. Any unit counts as a head, such as an MLP's feature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from backendmap.distributed.partition import DimPartition
from backendmap.parallel.balanced_split import balanced_split

Segments = tuple[tuple[int, str], ...]


def get_segments(shares: str | Sequence[tuple[int, str]], size: int) -> Segments:
    return ((size, shares),) if isinstance(shares, str) else tuple(shares)


def match_segments(lengths: object, segments: Segments) -> list[str] | None:
    """Return how each of these lengths is dealt out, if they are the segments.

    What all ranks share is one segment, however many lengths make it up.
    """
    if not isinstance(lengths, list | tuple) or any(type(n) is not int for n in lengths):
        return None
    ways, rest = [], list(lengths)
    for size, by in segments:
        while rest and size and (rest[0] == size or (by == "shared" and 0 < rest[0] < size)):
            size -= rest.pop(0)
            ways.append(by)
        if size:
            return None
    return None if rest else ways


@dataclass(frozen=True)
class HeadPartition:
    """``heads``, in ``kv_heads`` equal groups, on no more ``ranks`` than there are heads.

    A rank gets whole groups, or a part of one. So it has as many heads for each of its KV heads,
    which attention code takes for granted.
    """

    heads: int
    kv_heads: int
    ranks: int

    @cached_property
    def hands(self) -> list[dict[str, range]]:
        each = self.heads // self.kv_heads
        if self.ranks <= self.kv_heads:
            groups = balanced_split(range(self.kv_heads), self.ranks)
            dealt = [(range(kv.start * each, kv.stop * each), kv) for kv in groups]
        else:
            dealt = [
                (range(kv * each + own.start, kv * each + own.stop), range(kv, kv + 1))
                for kv, sharing in enumerate(balanced_split(range(self.ranks), self.kv_heads))
                for own in balanced_split(range(each), len(sharing))
            ]
        return [{"heads": heads, "kv_heads": kv, "shared": range(1)} for heads, kv in dealt]

    def count(self, by: str) -> int:
        return {"heads": self.heads, "kv_heads": self.kv_heads, "shared": 1}[by]

    def cut(self, segments: Segments) -> DimPartition:
        return _cut(self, segments)

    def scaled(self, value: int, by: str, position: int) -> int:
        """Return what a size that is proportional to ``by`` comes to at one position."""
        hand = self.hands[position]
        if by == "heads_per_kv_head":
            return len(hand["heads"]) // len(hand["kv_heads"])
        return value // self.count(by) * len(hand[by])

    def samples(self) -> list[int]:
        """Return the two ends, and a position for each other size of hand."""
        sizes = [tuple(map(len, hand.values())) for hand in self.hands]
        return sorted({self.ranks - 1, *map(sizes.index, set(sizes))})


@lru_cache(maxsize=256)
def _cut(deal: HeadPartition, segments: Segments) -> DimPartition:
    held: list[list[range]] = [[] for _ in deal.hands]
    start = 0
    for size, by in segments:
        width = size // deal.count(by)
        for own, hand in zip(held, deal.hands, strict=True):
            own.append(range(start + hand[by].start * width, start + hand[by].stop * width))
        start += size
    return DimPartition(start, tuple(map(tuple, held)))


def even_partition(size: int, ranks: int) -> DimPartition:
    return HeadPartition(size, size, ranks).cut(((size, "heads"),))
