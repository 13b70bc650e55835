"""Autograd collectives for ``torch.compile``: each is one opaque operator around the eager code."""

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
# Keyed by whether the compiler must keep the operator's calls in order.
_operators: dict[bool, Any] = {}


def register_group(group: Group, partition: DimPartition) -> None:
    """Precompute the constants that name a group and a partition: an operator takes no objects."""
    _define_operators()
    key = next((key for key, known in _groups.items() if known == group), str(len(_groups)))
    _groups[key] = group
    is_even = len({tuple(map(len, ranges)) for ranges in partition.ranges}) == 1
    is_even = is_even and vars(group).get("_is_even", True)
    vars(group).update(_key=key, _group_rank=group.rank, _is_even=is_even)
    bounds = [[(pair.start, pair.stop) for pair in ranges] for ranges in partition.ranges]
    vars(partition).update(
        _json=json.dumps([partition.size, bounds]), replicated=partition.replicated
    )


def is_registered(group: Group) -> bool:
    """Whether ``register_group`` has been called on the group."""
    return hasattr(group, "_key")


@lru_cache(maxsize=1024)
def _parse_partition(text: str) -> DimPartition:
    size, bounds = json.loads(text)
    return DimPartition(size, tuple(tuple(range(*pair) for pair in ranges) for ranges in bounds))


def _run(
    x: torch.Tensor, name: str, group: str, partition: str, dim: int, length: int
) -> torch.Tensor:
    if name == "all_reduce":
        return collectives.all_reduce(x, _groups[group])
    result: torch.Tensor = MAPS[name](_parse_partition(partition), dim, _groups[group], x)
    # An operator must not return a view of its input.
    is_view = compat.is_view(result) or not result.is_contiguous()
    return result.clone(memory_format=torch.contiguous_format) if is_view else result


def _fake(
    x: torch.Tensor, name: str, group: str, partition: str, dim: int, length: int
) -> torch.Tensor:
    shape = list(x.shape)
    if partition:
        shape[dim] = length
    return x.new_empty(shape)


def _define_operator(name: str) -> Any:
    # A CUDA graph would replay the kernels without the checks and waits around them.
    tags = (torch.Tag.cudagraph_unsafe,)
    operator = torch.library.custom_op(f"backendmap::{name}", _run, mutates_args=(), tags=tags)
    operator.register_fake(_fake)
    return operator


def _define_operators() -> None:
    """Define the two operators on first use, so that an import adds nothing to torch."""
    if not _operators:
        _operators.update(
            {False: _define_operator("linear_map"), True: _define_operator("ordered_linear_map")}
        )
        # Where the ranks' shapes differ, the compiler might order their collectives differently.
        compat.mark_ordered(_operators[True])


def can_trace(group: Any) -> bool:
    """Whether the group's collectives can be traced here. Call this only while compiling."""
    return group._is_even or not compat.is_in_subgraph()


def _apply_map(x: torch.Tensor, name: str, is_ordered: bool, *op_args: Any) -> torch.Tensor:
    if name == "identity":
        return x.view_as(x)
    return _operators[is_ordered](x, name, *op_args)


class _TracedLinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, fwd: str, bwd: str, *op_args: Any) -> torch.Tensor:
        is_ordered, group, partition, dim, _ = op_args
        ctx.bwd = bwd, is_ordered, group, partition, dim, x.shape[dim] if partition else 0
        return _apply_map(x, fwd, *op_args)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _apply_map(gradient, *ctx.bwd), *[None] * 7


def traced_linear_map(
    x: torch.Tensor, fwd: str, bwd: str, group: Any, partition: Any = None, dim: int = 0
) -> Any:
    """Collective: the traceable form of ``autograd.linear_map``.

    ``fwd`` and ``bwd`` are "all_reduce", or the names of maps in ``MAPS``.
    """
    # Compiled code is cached by its arguments, and the ranks share that cache.
    length = (
        0
        if partition is None
        else partition.size
        if fwd == "all_gather"
        else partition.length(group._group_rank)
    )
    op_args = (
        not compat.is_in_subgraph(),
        group._key,
        "" if partition is None else partition._json,
        dim,
        length,
    )
    return _TracedLinearMap.apply(x, fwd, bwd, *op_args)
