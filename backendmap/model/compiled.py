"""An edge as ``torch.compile`` sees it: one opaque operator, which runs the usual exchange."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import torch
from torch._library.effects import EffectType

from backendmap.distributed import collectives
from backendmap.distributed.process_group import Group
from backendmap.model import crossings
from backendmap.model.cuts import DimPartition

_groups: dict[str, Group] = {}


def announce(group: Group, cut: DimPartition) -> None:
    """Work out now what the compiler must later find as constants: an operator takes no objects."""
    key = next((key for key, known in _groups.items() if known == group), str(len(_groups)))
    _groups[key] = group
    is_even = len({tuple(map(len, own)) for own in cut.held}) == 1
    is_even = is_even and vars(group).get("_is_even", True)
    vars(group).update(_key=key, _position=group.rank, _is_even=is_even)
    spans = [[(span.start, span.stop) for span in own] for own in cut.held]
    vars(cut).update(_text=json.dumps([cut.size, spans]), copied=cut.copied)


def is_announced(group: Group) -> bool:
    return hasattr(group, "_key")


@lru_cache(maxsize=1024)
def _cut_of(text: str) -> DimPartition:
    size, spans = json.loads(text)
    return DimPartition(size, tuple(tuple(range(*span) for span in own) for own in spans))


def _run(x: torch.Tensor, name: str, group: str, cut: str, dim: int, length: int) -> torch.Tensor:
    if name == "summed":
        return collectives.all_reduce(x, _groups[group])
    result: torch.Tensor = getattr(crossings, name)(_cut_of(cut), dim, _groups[group], x)
    # An operator must not return a view of its input.
    is_view = result._is_view() or not result.is_contiguous()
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


_in_any_order, _in_order = _operator("cross"), _operator("cross_in_order")
# Where the ranks' shapes differ, the compiler might order their exchanges differently.
_in_order.register_effect(EffectType.ORDERED)


def is_in_subgraph() -> bool:
    """Whether the compiler is inside a checkpoint, where it fails on an operator with an order."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().output.is_root_tracer()


# As torch.compiler.assume_constant_result does, which would import the compiler at once.
is_in_subgraph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def can_cross(group: Any) -> bool:
    """Call it only while compiling."""
    return group._is_even or not is_in_subgraph()


def _mapped(x: torch.Tensor, name: str, is_ordered: bool, *facts: Any) -> torch.Tensor:
    if name == "same":
        return x.view_as(x)
    return (_in_order if is_ordered else _in_any_order)(x, name, *facts)


class _Edge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, there: str, back: str, *facts: Any) -> torch.Tensor:
        is_ordered, group, cut, dim, _ = facts
        ctx.back = back, is_ordered, group, cut, dim, x.shape[dim] if cut else 0
        return _mapped(x, there, *facts)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _mapped(gradient, *ctx.back), *[None] * 7


def cross(x: torch.Tensor, there: str, back: str, group: Any, cut: Any = None, dim: int = 0) -> Any:
    """``there`` and ``back`` are "summed", or the names of maps in ``crossings``."""
    # Compiled code is cached by its arguments, and the ranks share that cache.
    length = 0 if cut is None else cut.size if there == "joined" else cut.length(group._position)
    facts = not is_in_subgraph(), group._key, "" if cut is None else cut._text, dim, length
    return _Edge.apply(x, there, back, *facts)
