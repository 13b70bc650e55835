"""Differentiable collectives. Each is a linear map whose backward pass is another one.

The ``*_tp_region`` functions are Megatron's mappings (f and g), at the entry and exit of a
tensor-parallel block. Outside a block every rank has the full value and the full gradient; inside,
a replicated value has a partial gradient. ``all_reduce`` and ``all_to_all`` have their true
adjoints as backward passes, which context parallelism uses.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function_unary

from backendmap._compat.autograd import saved_tensors_hooks
from backendmap.distributed import collectives, custom_ops
from backendmap.distributed.partition import MAPS, DimPartition
from backendmap.distributed.process_group import Group, TorchGroup

LinearMap = Callable[[torch.Tensor], torch.Tensor]


class LazyTensor(torch.Tensor):
    """A replicated tensor of which each rank may store only a part, as in sequence parallelism."""

    def _gather(self) -> torch.Tensor:
        """Collective: return all values, outside autograd."""
        raise NotImplementedError

    def _entry_maps(self) -> tuple[LinearMap, LinearMap] | None:
        """Return the maps by which a part enters a tensor-parallel region; None if it is whole."""
        raise NotImplementedError


class LazyMap(partial[torch.Tensor]):
    """A linear map that takes a `LazyTensor` as it is. Any other map gets all of its values."""


def _gathered(value: torch.Tensor) -> torch.Tensor:
    return value._gather() if isinstance(value, LazyTensor) else value


def _call_map(fwd: LinearMap, value: torch.Tensor) -> torch.Tensor:
    needs_all = isinstance(value, LazyTensor) and not isinstance(fwd, LazyMap)
    return fwd(_gathered(value) if needs_all else value)


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, fwd: LinearMap, bwd: LinearMap) -> torch.Tensor:
        ctx.maps = bwd, fwd
        return _call_map(fwd, value)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return linear_map(gradient, *ctx.maps), None, None


def linear_map(value: torch.Tensor, fwd: LinearMap, bwd: LinearMap) -> torch.Tensor:
    """Return ``fwd(value)``, with ``bwd`` as its backward pass."""
    if type(value) is not torch.Tensor and has_torch_function_unary(value):
        # A sequence-sharded tensor sees this as one operation, not as the bytes that are sent.
        return handle_torch_function(linear_map, (value,), value, fwd, bwd)
    if value.requires_grad and torch.is_grad_enabled():
        return _LinearMap.apply(value, fwd, bwd)
    return _call_map(fwd, value)


def identity(value: torch.Tensor) -> torch.Tensor:
    return value


def _is_traced(group: Group) -> bool:
    return is_dynamo_compiling() and custom_ops.is_registered(group) and custom_ops.can_trace(group)


def copy_to_tp_region(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Collective in backward: return ``x``, and all-reduce its gradient.

    A shard of sequence parallelism is all-gathered instead, and its gradient reduce-scattered.
    """
    if isinstance(x, LazyTensor) and (maps := x._entry_maps()):
        return linear_map(x, *maps)
    if _is_traced(group):
        return custom_ops.traced_linear_map(x, "identity", "all_reduce", group)
    return linear_map(x, identity, partial(collectives.all_reduce, group=group))


def reduce_from_tp_region(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Collective: all-reduce the ranks' partial sums. The gradient passes unchanged."""
    if _is_traced(group):
        return custom_ops.traced_linear_map(x, "all_reduce", "identity", group)
    return linear_map(x, partial(collectives.all_reduce, group=group), identity)


def gather_from_tp_region(x: torch.Tensor, partition: DimPartition, group: Group) -> torch.Tensor:
    """Collective: all-gather the last dimension. The backward pass shards the gradient."""
    return _map_partition(x, "all_gather", "split_owned", group, partition, -1)


def scatter_to_tp_region(
    x: torch.Tensor, partition: DimPartition, dim: int, group: Group
) -> torch.Tensor:
    """Collective in backward: return this rank's shard of ``dim``, and all-gather its gradient."""
    return _map_partition(x, "split", "reduce_gather", group, partition, dim)


def sync_replica_grads(
    weight: torch.Tensor, partition: DimPartition, dim: int, group: Group
) -> torch.Tensor:
    """Collective in backward: all-reduce the gradient of the replicated ranges of ``weight``."""
    if not partition.replicated:
        return weight
    return _map_partition(weight, "identity", "all_reduce_replicas", group, partition, dim)


def _map_partition(
    x: torch.Tensor, fwd: str, bwd: str, group: Group, partition: DimPartition, dim: int
) -> torch.Tensor:
    if _is_traced(group):
        return custom_ops.traced_linear_map(x, fwd, bwd, group, partition, dim)
    return linear_map(x, *(partial(MAPS[name], partition, dim, group) for name in (fwd, bwd)))


def all_reduce(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Collective: return the sum over the ranks. The gradient is all-reduced too."""
    reduce = partial(collectives.all_reduce, group=group)
    return linear_map(x, reduce, reduce)


def all_reduce_(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Collective: return the sum over the ranks, without a gradient. It may overwrite ``x``."""
    is_gloo = type(group) is TorchGroup and not collectives.is_accelerator_group(group)
    # A selective activation checkpoint may have kept ``x`` for its second run.
    if is_gloo or saved_tensors_hooks() or not (x.is_contiguous() and x.numel()):
        return collectives.all_reduce(x, group)
    group.all_reduce(x)
    return x


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, group: Group, shapes: Mapping[int, Sequence[int]], *chunks: torch.Tensor
    ) -> Any:
        sent = dict(zip(shapes, map(_gathered, chunks), strict=True))
        ctx.backward_args = group, {rank: chunk.shape for rank, chunk in sent.items()}
        return tuple(collectives.AsyncAllToAll(sent, shapes, group).wait().values())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, None, *_AllToAll.apply(*ctx.backward_args, *gradients)


def all_to_all(
    chunks: Sequence[torch.Tensor], shapes: Mapping[int, Sequence[int]], group: Group
) -> Sequence[torch.Tensor]:
    """Collective: send each rank in ``shapes`` one chunk, and return the chunks received.

    ``shapes`` maps a group rank to the shape that it sends here. ``chunks`` is in the same order.
    """
    return _AllToAll.apply(group, shapes, *chunks)
