"""How one dimension is sharded over a group, and the collectives that follow such a partition."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import NamedTuple

import torch

from backendmap.distributed import collectives
from backendmap.distributed.process_group import Group


class LocalRange(NamedTuple):
    """The range ``[start, start + length)`` of a global dimension, stored at offset ``local``.

    If the range is replicated, ``is_owner`` is true on exactly one of its ranks.
    """

    local: int
    start: int
    length: int
    is_owner: bool


@dataclass(frozen=True)
class DimPartition:
    """The ranges of one dimension that each group rank holds. Any two are equal or disjoint.

    The group is along ``axis``: "tp", or "ep" for experts, where a rank may hold no range.
    """

    size: int
    ranges: tuple[tuple[range, ...], ...]
    axis: str = "tp"

    @cached_property
    def local_ranges(self) -> list[list[LocalRange]]:
        """The ``LocalRange`` entries of each group rank. The lowest rank owns a replicated one."""
        owners: dict[range, int] = {}
        return [
            [
                LocalRange(
                    local,
                    indices.start,
                    len(indices),
                    owners.setdefault(indices, group_rank) == group_rank,
                )
                for local, indices in zip(
                    accumulate(map(len, ranges), initial=0), ranges, strict=False
                )
            ]
            for group_rank, ranges in enumerate(self.ranges)
        ]

    @cached_property
    def replicated(self) -> list[tuple[int, int]]:
        """The start and length of each range that several ranks hold."""
        return sorted(
            {
                (r.start, r.length)
                for entries in self.local_ranges
                for r in entries
                if not r.is_owner
            }
        )

    def length(self, group_rank: int) -> int:
        """Return the local size of the dimension on a group rank."""
        # torch 2.11 cannot compile len() of a range whose bounds have become dynamic.
        return sum(indices.stop - indices.start for indices in self.ranges[group_rank])

    def select(self, full: torch.Tensor, dim: int, position: int) -> torch.Tensor:
        """Return the shard of the group rank ``position``: a view, if that is one range."""
        slices = [
            full.narrow(dim, each.start, each.stop - each.start) for each in self.ranges[position]
        ]
        if not slices:
            return full.narrow(dim, 0, 0)
        return slices[0] if len(slices) == 1 else torch.cat(slices, dim)


def identity(partition: DimPartition, dim: int, group: Group, value: torch.Tensor) -> torch.Tensor:
    return value


def split(partition: DimPartition, dim: int, group: Group, full: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a full tensor."""
    return partition.select(full, dim, group.rank)


def all_gather(
    partition: DimPartition, dim: int, group: Group, shard: torch.Tensor
) -> torch.Tensor:
    """Collective: return the full tensor, with each replicated range taken from its owner."""
    shapes = [list(shard.shape) for _ in partition.ranges]
    for group_rank, shape in enumerate(shapes):
        shape[dim] = partition.length(group_rank)
    flats = collectives.all_gather_uneven(shard, list(map(prod, shapes)), group)
    owned = {
        entry.start: flat.view(shape).narrow(dim, entry.local, entry.length)
        for flat, shape, entries in zip(flats, shapes, partition.local_ranges, strict=True)
        for entry in entries
        if entry.is_owner
    }
    return torch.cat([owned[start] for start in sorted(owned)], dim)


def split_owned(
    partition: DimPartition, dim: int, group: Group, full: torch.Tensor
) -> torch.Tensor:
    """Return a copy of this rank's shard, with zeros in the ranges that another rank owns."""
    shard = partition.select(full, dim, group.rank).clone(memory_format=torch.contiguous_format)
    for local, _, length, is_owner in partition.local_ranges[group.rank]:
        if not is_owner:
            shard.narrow(dim, local, length).zero_()
    return shard


def reduce_gather(
    partition: DimPartition, dim: int, group: Group, shard: torch.Tensor
) -> torch.Tensor:
    """Collective: return the full tensor, with each replicated range summed over its replicas."""
    return all_gather(
        partition,
        dim,
        group,
        all_reduce_replicas(partition, dim, group, shard) if partition.replicated else shard,
    )


def all_reduce_replicas(
    partition: DimPartition, dim: int, group: Group, shard: torch.Tensor
) -> torch.Tensor:
    """Collective: return the local shard, with each replicated range summed over its replicas."""
    result = shard.clone(memory_format=torch.contiguous_format)
    shape = list(shard.shape)
    lengths = [length for _, length in partition.replicated]
    shape[dim] = sum(lengths)
    partials = shard.new_zeros(shape)
    local_views = {
        r.start: result.narrow(dim, r.local, r.length) for r in partition.local_ranges[group.rank]
    }
    for (start, _), partial_sum in zip(
        partition.replicated, partials.split(lengths, dim), strict=True
    ):
        if start in local_views:
            partial_sum.copy_(local_views[start])
    totals = collectives.all_reduce(partials, group).split(lengths, dim)
    for (start, _), total in zip(partition.replicated, totals, strict=True):
        if start in local_views:
            local_views[start].copy_(total)
    return result


# By name, because a custom operator can take no function as an argument.
MAPS: dict[str, Callable[[DimPartition, int, Group, torch.Tensor], torch.Tensor]] = {
    function.__name__: function
    for function in (identity, split, split_owned, all_gather, reduce_gather, all_reduce_replicas)
}
