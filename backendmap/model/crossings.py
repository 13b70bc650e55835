"""The linear maps of which edges are made. Each takes a cut of one dimension, and its group."""

from __future__ import annotations

from math import prod

import torch

from backendmap.distributed import collectives
from backendmap.distributed.process_group import Group
from backendmap.model.cuts import DimPartition


def same(cut: DimPartition, dim: int, group: Group, value: torch.Tensor) -> torch.Tensor:
    return value


def kept(cut: DimPartition, dim: int, group: Group, whole: torch.Tensor) -> torch.Tensor:
    return cut.select(whole, dim, group.rank)


def joined(cut: DimPartition, dim: int, group: Group, part: torch.Tensor) -> torch.Tensor:
    """Collective: return the whole, with each copied range from the rank that answers for it."""
    shapes = [list(part.shape) for _ in cut.held]
    for position, shape in enumerate(shapes):
        shape[dim] = cut.length(position)
    flats = collectives.all_gather_uneven(part, list(map(prod, shapes)), group)
    stretches = {
        stretch.start: flat.view(shape).narrow(dim, stretch.local, stretch.length)
        for flat, shape, own in zip(flats, shapes, cut.stretches, strict=True)
        for stretch in own
        if stretch.first
    }
    return torch.cat([stretches[start] for start in sorted(stretches)], dim)


def answered_for(cut: DimPartition, dim: int, group: Group, whole: torch.Tensor) -> torch.Tensor:
    part = cut.select(whole, dim, group.rank).clone(memory_format=torch.contiguous_format)
    for local, _, length, first in cut.stretches[group.rank]:
        if not first:
            part.narrow(dim, local, length).zero_()
    return part


def collected(cut: DimPartition, dim: int, group: Group, part: torch.Tensor) -> torch.Tensor:
    """Collective: return the whole, with each copied range summed over its holders."""
    return joined(cut, dim, group, copies_summed(cut, dim, group, part) if cut.copied else part)


def copies_summed(cut: DimPartition, dim: int, group: Group, part: torch.Tensor) -> torch.Tensor:
    """Collective: return the part, with each copied range summed over its holders."""
    result = part.clone(memory_format=torch.contiguous_format)
    shape = list(part.shape)
    lengths = [length for _, length in cut.copied]
    shape[dim] = sum(lengths)
    terms = part.new_zeros(shape)
    mine = {s.start: result.narrow(dim, s.local, s.length) for s in cut.stretches[group.rank]}
    for (start, _), term in zip(cut.copied, terms.split(lengths, dim), strict=True):
        if start in mine:
            term.copy_(mine[start])
    totals = collectives.all_reduce(terms, group).split(lengths, dim)
    for (start, _), total in zip(cut.copied, totals, strict=True):
        if start in mine:
            mine[start].copy_(total)
    return result
