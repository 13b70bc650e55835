"""An edge as ``torch.compile`` sees it: one opaque operator, which runs the usual exchange."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import torch

from backendmap._compat import compile as compat
from backendmap.distributed import collectives
from backendmap.distributed.partition import MAPS, DimPartition
from backendmap.distributed.process_group import Group

_groups: dict[str, Group] = {}
# By whether the compiler must keep the operator's calls in order.
_operators: dict[bool, Any] = {}


def register_group(group: Group, cut: DimPartition) -> None:
    """Work out now what the compiler must later find as constants: an operator takes no objects."""
    _define_operators()
    key = next((key for key, known in _groups.items() if known == group), str(len(_groups)))
    _groups[key] = group
    is_even = len({tuple(map(len, own)) for own in cut.ranges}) == 1
    is_even = is_even and vars(group).get("_is_even", True)
    vars(group).update(_key=key, _position=group.rank, _is_even=is_even)
    spans = [[(span.start, span.stop) for span in own] for own in cut.ranges]
    vars(cut).update(_text=json.dumps([cut.size, spans]), replicated=cut.replicated)


def is_registered(group: Group) -> bool:
    return hasattr(group, "_key")


@lru_cache(maxsize=1024)
def _cut_of(text: str) -> DimPartition:
    size, spans = json.loads(text)
    return DimPartition(size, tuple(tuple(range(*span) for span in own) for own in spans))


def _run(x: torch.Tensor, name: str, group: str, cut: str, dim: int, length: int) -> torch.Tensor:
    if name == "all_reduce":
        return collectives.all_reduce(x, _groups[group])
    result: torch.Tensor = MAPS[name](_cut_of(cut), dim, _groups[group], x)
    # An operator must not return a view of its input.
    is_view = compat.is_view(result) or not result.is_contiguous()
    return result.clone(memory_format=torch.contiguous_format) if is_view else result


def _fake(x: torch.Tensor, name: str, group: str, cut: str, dim: int, length: int) -> torch.Tensor:
    shape = list(x.shape)
    if cut:
        shape[dim] = length
    return x.new_empty(shape)


def _operator(name: str) -> Any:
    # A CUDA graph would replay the kernels without the checks and waits around them.
    tags = (torch.Tag.cudagraph_unsafe,)
    made = torch.library.custom_op(f"backendmap::{name}", _run, mutates_args=(), tags=tags)
    made.register_fake(_fake)
    return made


def _define_operators() -> None:
    """Define the two operators on first use, so that an import adds nothing to torch."""
    if not _operators:
        _operators.update({False: _operator("linear_map"), True: _operator("ordered_linear_map")})
        # Where the ranks' shapes differ, the compiler might order their collectives differently.
        compat.mark_ordered(_operators[True])


def can_trace(group: Any) -> bool:
    """Call it only while compiling."""
    return group._is_even or not compat.is_in_subgraph()


def _mapped(x: torch.Tensor, name: str, is_ordered: bool, *facts: Any) -> torch.Tensor:
    if name == "identity":
        return x.view_as(x)
    return _operators[is_ordered](x, name, *facts)


class _TracedLinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, fwd: str, bwd: str, *facts: Any) -> torch.Tensor:
        is_ordered, group, cut, dim, _ = facts
        ctx.bwd = bwd, is_ordered, group, cut, dim, x.shape[dim] if cut else 0
        return _mapped(x, fwd, *facts)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _mapped(gradient, *ctx.bwd), *[None] * 7


def traced_linear_map(
    x: torch.Tensor, fwd: str, bwd: str, group: Any, cut: Any = None, dim: int = 0
) -> Any:
    """``fwd`` and ``bwd`` are "all_reduce", or the names of maps in ``MAPS``."""
    # Compiled code is cached by its arguments, and the ranks share that cache.
    length = 0 if cut is None else cut.size if fwd == "all_gather" else cut.length(group._position)
    facts = not compat.is_in_subgraph(), group._key, "" if cut is None else cut._text, dim, length
    return _TracedLinearMap.apply(x, fwd, bwd, *facts)
