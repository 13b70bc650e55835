"""The edges between what all ranks compute alike and what each computes a part of.

Outside a block, every rank has the whole value and the whole gradient. Inside, a value that
several ranks hold has only a part of its gradient on each. Every edge is a linear map, whose
backward pass is another one. All are collective in one direction or the other.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from backendmap.layers.cuts import Cut
from backendmap.runtime import exchange
from backendmap.runtime.group import Group

Map = Callable[[torch.Tensor], torch.Tensor]


class _Edge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, there: Map, back: Map) -> torch.Tensor:
        ctx.maps = back, there
        return there(value)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return cross(gradient, *ctx.maps), None, None


def cross(value: torch.Tensor, there: Map, back: Map) -> torch.Tensor:
    """Apply ``there``, with ``back`` as its backward pass."""
    if type(value) is not torch.Tensor and has_torch_function_unary(value):
        # A part of a split sequence sees this as one step, not the bytes that are sent.
        return handle_torch_function(cross, (value,), value, there, back)
    if value.requires_grad and torch.is_grad_enabled():
        return _Edge.apply(value, there, back)
    return there(value)


def _same(value: torch.Tensor) -> torch.Tensor:
    return value


def enter(whole: torch.Tensor, group: Group) -> torch.Tensor:
    """Use a value on every rank; sum its gradient."""
    return cross(whole, _same, partial(exchange.summed, group=group))


def reduce(term: torch.Tensor, group: Group) -> torch.Tensor:
    """Sum the ranks' terms."""
    return cross(term, partial(exchange.summed, group=group), _same)


def gather(part: torch.Tensor, cut: Cut, group: Group) -> torch.Tensor:
    """Join the ranks' parts of the last dimension."""
    return cross(part, partial(_joined, cut, -1, group), partial(_answered_for, cut, group))


def take(whole: torch.Tensor, cut: Cut, dim: int, group: Group) -> torch.Tensor:
    """Keep this rank's part of one dimension."""
    keep = partial(cut.select, dim=dim, position=group.rank)
    return cross(whole, keep, partial(_collected, cut, dim, group))


def share_copies(part: torch.Tensor, cut: Cut, dim: int, group: Group) -> torch.Tensor:
    """Use a weight of which other ranks hold some ranges too; sum the gradient of those."""
    return cross(part, _same, partial(_copies_summed, cut, dim, group)) if cut.copied else part


def _joined(cut: Cut, dim: int, group: Group, part: torch.Tensor) -> torch.Tensor:
    shapes = [list(part.shape) for _ in cut.held]
    for position, shape in enumerate(shapes):
        shape[dim] = cut.length(position)
    flats = exchange.from_each(part, list(map(prod, shapes)), group)
    stretches = {
        stretch.start: flat.view(shape).narrow(dim, stretch.local, stretch.length)
        for flat, shape, own in zip(flats, shapes, cut.stretches, strict=True)
        for stretch in own
        if stretch.first
    }
    return torch.cat([stretches[start] for start in sorted(stretches)], dim)


def _answered_for(cut: Cut, group: Group, whole: torch.Tensor) -> torch.Tensor:
    part = cut.select(whole, -1, group.rank).clone(memory_format=torch.contiguous_format)
    for local, _, length, first in cut.stretches[group.rank]:
        if not first:
            part.narrow(-1, local, length).zero_()
    return part


def _collected(cut: Cut, dim: int, group: Group, part: torch.Tensor) -> torch.Tensor:
    return _joined(cut, dim, group, _copies_summed(cut, dim, group, part) if cut.copied else part)


def _copies_summed(cut: Cut, dim: int, group: Group, part: torch.Tensor) -> torch.Tensor:
    result = part.clone(memory_format=torch.contiguous_format)
    shape = list(part.shape)
    lengths = [length for _, length in cut.copied]
    shape[dim] = sum(lengths)
    terms = part.new_zeros(shape)
    mine = {s.start: result.narrow(dim, s.local, s.length) for s in cut.stretches[group.rank]}
    for (start, _), term in zip(cut.copied, terms.split(lengths, dim), strict=True):
        if start in mine:
            term.copy_(mine[start])
    totals = exchange.summed(terms, group).split(lengths, dim)
    for (start, _), total in zip(cut.copied, totals, strict=True):
        if start in mine:
            mine[start].copy_(total)
    return result
