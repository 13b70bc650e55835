"""Assigning a block's heads to ranks. Any unit counts as a head, such as an MLP's feature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from backendmap.distributed.partition import DimPartition
from backendmap.parallel.balanced_split import balanced_split

Segments = tuple[tuple[int, str], ...]


def get_segments(shard_by: str | Sequence[tuple[int, str]], size: int) -> Segments:
    """Return a dimension's (length, shard by) segments. A single word means one segment."""
    return ((size, shard_by),) if isinstance(shard_by, str) else tuple(shard_by)


def match_segments(lengths: object, segments: Segments) -> list[str] | None:
    """Return what each of these lengths is sharded by; None unless they are the segments.

    A replicated ("shared") segment may be made up of several lengths.
    """
    if not isinstance(lengths, list | tuple) or any(type(n) is not int for n in lengths):
        return None
    shard_by, rest = [], list(lengths)
    for size, by in segments:
        while rest and size and (rest[0] == size or (by == "shared" and 0 < rest[0] < size)):
            size -= rest.pop(0)
            shard_by.append(by)
        if size:
            return None
    return None if rest else shard_by


@dataclass(frozen=True)
class HeadPartition:
    """``heads``, in ``kv_heads`` equal groups, on no more ``ranks`` than there are heads.

    A rank gets complete groups, or some heads of one group. So it has the same number of heads for
    each of its KV heads, which attention code assumes.
    """

    heads: int
    kv_heads: int
    ranks: int

    @cached_property
    def local_heads(self) -> list[dict[str, range]]:
        """For each rank, its range of "heads", of "kv_heads", and of the one "shared" unit."""
        group_size = self.heads // self.kv_heads
        if self.ranks <= self.kv_heads:
            groups = balanced_split(range(self.kv_heads), self.ranks)
            assigned = [(range(kv.start * group_size, kv.stop * group_size), kv) for kv in groups]
        else:
            assigned = [
                (
                    range(kv * group_size + indices.start, kv * group_size + indices.stop),
                    range(kv, kv + 1),
                )
                for kv, kv_ranks in enumerate(balanced_split(range(self.ranks), self.kv_heads))
                for indices in balanced_split(range(group_size), len(kv_ranks))
            ]
        return [{"heads": heads, "kv_heads": kv, "shared": range(1)} for heads, kv in assigned]

    def count(self, by: str) -> int:
        """Return the global number of "heads", "kv_heads" or "shared" units."""
        return {"heads": self.heads, "kv_heads": self.kv_heads, "shared": 1}[by]

    def partition_dim(self, segments: Segments) -> DimPartition:
        """Return the partition of a dimension that is made of these segments."""
        return _partition_dim(self, segments)

    def partition_by(self, shard_by: str | Sequence[tuple[int, str]], size: int) -> DimPartition:
        """Return the partition of a dimension of this size, as a plan describes it."""
        return _partition_dim(self, get_segments(shard_by, size))

    def scale_size(self, value: int, by: str, group_rank: int) -> int:
        """Return one rank's local value of a size that is proportional to ``by``."""
        local = self.local_heads[group_rank]
        if by == "heads_per_kv_head":
            return len(local["heads"]) // len(local["kv_heads"])
        return value // self.count(by) * len(local[by])

    def representative_ranks(self) -> list[int]:
        """Return the first and last rank, and a rank for each other number of local heads."""
        sizes = [tuple(map(len, local.values())) for local in self.local_heads]
        return sorted({self.ranks - 1, *map(sizes.index, set(sizes))})


@lru_cache(maxsize=256)
def _partition_dim(head_partition: HeadPartition, segments: Segments) -> DimPartition:
    ranges: list[list[range]] = [[] for _ in head_partition.local_heads]
    start = 0
    for size, by in segments:
        width = size // head_partition.count(by)
        for rank_ranges, local in zip(ranges, head_partition.local_heads, strict=True):
            rank_ranges.append(
                range(start + local[by].start * width, start + local[by].stop * width)
            )
        start += size
    return DimPartition(start, tuple(map(tuple, ranges)))


@lru_cache(maxsize=256)
def even_partition(size: int, ranks: int) -> DimPartition:
    """Return a partition into contiguous ranges whose lengths differ by at most one."""
    return DimPartition(size, tuple((each,) for each in balanced_split(range(size), ranks)))
