"""Differentiable redistribution between any placements, of local tensors and of DTensors.

The ranks compute one loss between them. So the gradient of a shard is a shard, and a replica or a
partial tensor gets the full gradient, as with torch's ``from_local`` and ``to_local``.
"""

from __future__ import annotations

import atexit
from copy import copy
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from backendmap._compat.dtensor import is_dtensor, make_dtensor_spec
from backendmap.distributed import state
from backendmap.distributed.collectives import run_redistribute_plan
from backendmap.layout.errors import LayoutError
from backendmap.layout.placement import PARTIAL, Placement, placement_of_grad
from backendmap.layout.redistribute_plan import plan_redistribute
from backendmap.layout.sharding_spec import ShardingSpec, replicated_spec
from backendmap.spmd.spec import get_spec, normalize_placements, to_local

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class TargetSpec(NamedTuple):
    """The result that a redistribution should give.

    Attributes:
        placement: normalized for the tensor.
        mesh: torch's mesh, for torch's DTensor; None for a local tensor.
        gradient: the placement of the gradient that a local tensor will get, if not the usual.
        may_alias: whether it may share the input's memory. Between two kinds of tensor, or two
            DTensors, autograd does not see a change in place through one to the other.
    """

    placement: Placement
    mesh: DeviceMesh | None = None
    gradient: Placement | None = None
    may_alias: bool = True


def redistribute_to(tensor: torch.Tensor, source: ShardingSpec, target: TargetSpec) -> torch.Tensor:
    """Collective where needed. Redistribute into a new tensor object, unmarked if it is local."""
    if tensor.dtype == torch.bool and PARTIAL in (*source.placement, *target.placement):
        raise LayoutError("A bool tensor cannot be partial. Cast it to an integer dtype.")
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Redistribute.apply(tensor, source, target)
    return _redistribute(tensor, source, target)


def redistribute_from_spec(
    tensor: torch.Tensor,
    mesh: DeviceMesh | None = None,
    placement: Placement | None = None,
    may_alias: bool = True,
) -> torch.Tensor:
    """Redistribute a tensor that carries its layout; by default, to the placement it has."""
    source = get_spec(tensor)
    assert source is not None
    return redistribute_to(
        tensor, source, TargetSpec(placement or source.placement, mesh, may_alias=may_alias)
    )


def _redistribute(tensor: torch.Tensor, source: ShardingSpec, target: TargetSpec) -> torch.Tensor:
    rank, local = state.rank(), to_local(tensor)
    expected = source.local_shape(rank)
    if local.shape != expected:
        if local.numel() or all(expected):
            raise LayoutError(
                f"{source} gives rank {rank} the shape {expected} of {source.shape}, but it holds "
                f"{tuple(local.shape)}. Split the tensor as torch.chunk does."
            )
        # FSDP2 and others keep an empty shard without its shape.
        local = local.new_empty(expected)
    steps = plan_redistribute(source.shape, source.mesh, source.placement, target.placement, rank)
    if not steps:
        local = local.view_as(local) if target.may_alias else local.clone()
    else:
        mesh = tensor.device_mesh if is_dtensor(tensor) else target.mesh
        local = run_redistribute_plan(steps, local.detach(), mesh)
    return local if target.mesh is None else _wrap_as_dtensor(local, source.shape, target)


def _wrap_as_dtensor(
    local: torch.Tensor, shape: tuple[int, ...], target: TargetSpec
) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    assert target.mesh is not None
    if local.device.type != target.mesh.device_type:
        raise LayoutError(
            f"Expected a tensor on {target.mesh.device_type}, as the mesh is, found one on "
            f"{local.device}. Move it with .to(backendmap.device())."
        )
    # Not from_local, which is slower than a small collective. A copy, as torch may edit a spec.
    spec = copy(_get_torch_spec(target.mesh, id(target.mesh), shape, local.dtype, target.placement))
    return DTensor(local.detach().contiguous(), spec, requires_grad=False)


@lru_cache(maxsize=1024)
def _get_torch_spec(
    mesh: DeviceMesh,
    _identity: int,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    placement: Placement,
) -> Any:
    """Equal meshes may have different groups, so the cache tells them apart by identity."""
    strides = tuple(prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape)))
    return make_dtensor_spec(mesh, placement.to_torch(), shape, strides, dtype)


# The meshes hold groups, which must end before the interpreter does.
atexit.register(_get_torch_spec.cache_clear)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, source: ShardingSpec, target: TargetSpec
    ) -> torch.Tensor:
        result = _redistribute(tensor, source, target)
        ctx.set_materialize_grads(False)
        ctx.source, ctx.target, ctx.like = source, target, (result.dtype, result.device)
        ctx.mesh = tensor.device_mesh if is_dtensor(tensor) else None
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None]:
        source, target = ctx.source, ctx.target
        if is_dtensor(gradient):
            gradient = normalize_placements(gradient)
            arrived = get_spec(gradient)
        elif target.mesh is None:
            arrived = source.to(target.gradient or placement_of_grad(target.placement))
            if gradient is None:
                # The other ranks may have a gradient, and wait for this one.
                dtype, device = ctx.like
                shape = arrived.local_shape(state.rank())
                gradient = torch.zeros(shape, dtype=dtype, device=device)
        elif gradient is None:
            return None, None, None
        else:
            # An ordinary tensor was given to backward() for torch's DTensor: the full gradient.
            arrived = replicated_spec(source.shape, source.mesh)
        assert arrived is not None
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        wanted = TargetSpec(placement_of_grad(source.placement), ctx.mesh)
        return redistribute_to(gradient, arrived, wanted), None, None
