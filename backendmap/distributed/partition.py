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
    """Indices that a rank keeps from ``local`` on. Of several that do, one is ``first``."""

    local: int
    start: int
    length: int
    is_owner: bool


@dataclass(frozen=True)
class DimPartition:
    """The ranges of one dimension at each position in a group. Two are the same or disjoint."""

    size: int
    ranges: tuple[tuple[range, ...], ...]

    @cached_property
    def local_ranges(self) -> list[list[LocalRange]]:
        keepers: dict[range, int] = {}
        return [
            [
                LocalRange(local, span.start, len(span), keepers.setdefault(span, at) == at)
                for local, span in zip(accumulate(map(len, spans), initial=0), spans, strict=False)
            ]
            for at, spans in enumerate(self.ranges)
        ]

    @cached_property
    def replicated(self) -> list[tuple[int, int]]:
        """The start and length of each range that several ranks keep."""
        return sorted(
            {(s.start, s.length) for own in self.local_ranges for s in own if not s.is_owner}
        )

    def length(self, position: int) -> int:
        return sum(map(len, self.ranges[position]))

    def select(self, whole: torch.Tensor, dim: int, position: int) -> torch.Tensor:
        """Return what one position keeps: a view, if that is one range."""
        parts = [whole.narrow(dim, span.start, len(span)) for span in self.ranges[position]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def identity(cut: DimPartition, dim: int, group: Group, value: torch.Tensor) -> torch.Tensor:
    return value


def split(cut: DimPartition, dim: int, group: Group, whole: torch.Tensor) -> torch.Tensor:
    return cut.select(whole, dim, group.rank)


def all_gather(cut: DimPartition, dim: int, group: Group, part: torch.Tensor) -> torch.Tensor:
    """Collective: return the whole, with each copied range from the rank that answers for it."""
    shapes = [list(part.shape) for _ in cut.ranges]
    for position, shape in enumerate(shapes):
        shape[dim] = cut.length(position)
    flats = collectives.all_gather_uneven(part, list(map(prod, shapes)), group)
    stretches = {
        stretch.start: flat.view(shape).narrow(dim, stretch.local, stretch.length)
        for flat, shape, own in zip(flats, shapes, cut.local_ranges, strict=True)
        for stretch in own
        if stretch.is_owner
    }
    return torch.cat([stretches[start] for start in sorted(stretches)], dim)


def split_owned(cut: DimPartition, dim: int, group: Group, whole: torch.Tensor) -> torch.Tensor:
    part = cut.select(whole, dim, group.rank).clone(memory_format=torch.contiguous_format)
    for local, _, length, first in cut.local_ranges[group.rank]:
        if not first:
            part.narrow(dim, local, length).zero_()
    return part


def reduce_gather(cut: DimPartition, dim: int, group: Group, part: torch.Tensor) -> torch.Tensor:
    """Collective: return the whole, with each copied range summed over its holders."""
    return all_gather(
        cut, dim, group, all_reduce_replicas(cut, dim, group, part) if cut.replicated else part
    )


def all_reduce_replicas(
    cut: DimPartition, dim: int, group: Group, part: torch.Tensor
) -> torch.Tensor:
    """Collective: return the part, with each copied range summed over its holders."""
    result = part.clone(memory_format=torch.contiguous_format)
    shape = list(part.shape)
    lengths = [length for _, length in cut.replicated]
    shape[dim] = sum(lengths)
    terms = part.new_zeros(shape)
    mine = {s.start: result.narrow(dim, s.local, s.length) for s in cut.local_ranges[group.rank]}
    for (start, _), term in zip(cut.replicated, terms.split(lengths, dim), strict=True):
        if start in mine:
            term.copy_(mine[start])
    totals = collectives.all_reduce(terms, group).split(lengths, dim)
    for (start, _), total in zip(cut.replicated, totals, strict=True):
        if start in mine:
            mine[start].copy_(total)
    return result


# By name, because a custom operator can take no function as an argument.
MAPS: dict[str, Callable[[DimPartition, int, Group, torch.Tensor], torch.Tensor]] = {
    function.__name__: function
    for function in (identity, split, split_owned, all_gather, reduce_gather, all_reduce_replicas)
}
