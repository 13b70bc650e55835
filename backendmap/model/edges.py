"""The edges between what all ranks compute alike and what each computes a part of.

Outside a block, every rank has the whole value and the whole gradient. Inside, a value that
several ranks hold has only a part of its gradient on each. Every edge is a linear map, whose
backward pass is another one. All are collective in one direction or the other.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function_unary

from backendmap.distributed import collectives
from backendmap.distributed.process_group import Group
from backendmap.model import compiled, crossings
from backendmap.model.cuts import DimPartition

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


def _is_traced(group: Group) -> bool:
    return is_dynamo_compiling() and compiled.is_announced(group) and compiled.can_cross(group)


def enter(whole: torch.Tensor, group: Group) -> torch.Tensor:
    """Collective in backward: use a value on every rank; sum its gradient."""
    if _is_traced(group):
        return compiled.cross(whole, "same", "summed", group)
    return cross(whole, _same, partial(collectives.all_reduce, group=group))


def reduce(term: torch.Tensor, group: Group) -> torch.Tensor:
    """Collective: sum the ranks' terms."""
    if _is_traced(group):
        return compiled.cross(term, "summed", "same", group)
    return cross(term, partial(collectives.all_reduce, group=group), _same)


def gather(part: torch.Tensor, cut: DimPartition, group: Group) -> torch.Tensor:
    """Collective: join the ranks' parts of the last dimension."""
    return _along(part, "joined", "answered_for", group, cut, -1)


def take(whole: torch.Tensor, cut: DimPartition, dim: int, group: Group) -> torch.Tensor:
    """Collective in backward: keep this rank's part of one dimension."""
    return _along(whole, "kept", "collected", group, cut, dim)


def share_copies(part: torch.Tensor, cut: DimPartition, dim: int, group: Group) -> torch.Tensor:
    """Collective in backward: sum the gradient of a weight's ranges that others hold too."""
    return _along(part, "same", "copies_summed", group, cut, dim) if cut.copied else part


def _along(
    x: torch.Tensor, there: str, back: str, group: Group, cut: DimPartition, dim: int
) -> torch.Tensor:
    if _is_traced(group):
        return compiled.cross(x, there, back, group, cut, dim)
    maps = (partial(getattr(crossings, name), cut, dim, group) for name in (there, back))
    return cross(x, *maps)
