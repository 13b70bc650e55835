"""Giving a tensor a layout, and redistributing it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from backendmap._compat.dtensor import is_dtensor
from backendmap.distributed import state
from backendmap.distributed.device_mesh import check_ranks_exist
from backendmap.layout.boxes import as_sizes
from backendmap.layout.chunking import get_dim_map, normalize_placement
from backendmap.layout.dtensor import DTensorType
from backendmap.layout.errors import LayoutError, short_repr
from backendmap.layout.mesh import Mesh
from backendmap.layout.placement import REPLICATED, Placement, as_placement, placement_of_grad
from backendmap.layout.scope import as_mesh
from backendmap.layout.shape_check import TypedValue, check_types, infer_spec
from backendmap.layout.sharding_spec import ShardingSpec, check_layout, replicated_spec
from backendmap.layout.symbolic import ShapeEnv
from backendmap.spmd import checks, config, consistency, global_mode, spec
from backendmap.spmd.autograd import TargetSpec, redistribute_to


def redistribute(
    tensor: torch.Tensor,
    device_mesh: Any = None,
    placement: Any = None,
    *,
    grad_placement: Any = None,
) -> torch.Tensor:
    """Collective where needed. Return the same tensor in another placement. Differentiable.

    Args:
        tensor: torch's DTensor, or a local tensor with a layout.
        device_mesh: the tensor's mesh, or a reference to it. It may be left out: ``(x, "R")``.
        placement: the placement to go to.
        grad_placement: for a local result, that of the gradient which will come back. Where the
            result is R and each rank does different work with it, this must say P.

    Returns:
        A tensor of the input's kind; the input itself if nothing changes.

    Raises:
        LayoutError: the tensor has no layout, is on another mesh, or cannot have the placement.

    Examples:
        ```python
        import torch
        import backendmap as bm


        def gather():
            full = torch.arange(10.0).view(5, 2)
            shard = bm.redistribute_replica_to_shard(full, bm.world_size(), dim=0)
            assert len(shard) == (3, 2)[bm.rank()]
            assert torch.equal(bm.redistribute(shard, "R"), full)


        if __name__ == "__main__":
            bm.launch(gather, 2, device="cpu")
        ```
    """
    if placement is None and isinstance(device_mesh, str | Placement | list | tuple):
        device_mesh, placement = None, device_mesh
    if config.check_level() == config.COLLECTIVE:
        return _redistribute_checked(tensor, device_mesh, placement, grad_placement)
    return _run_redistribute(*_parse_arguments(tensor, device_mesh, placement, grad_placement))


def _parse_arguments(
    tensor: torch.Tensor, device_mesh: Any, placement: Any, grad_placement: Any
) -> tuple[torch.Tensor, ShardingSpec, TargetSpec]:
    if placement is None:
        raise TypeError('Expected a placement, as in redistribute(x, "S[0], R").')
    mesh = None if device_mesh is None else as_mesh(device_mesh)
    wanted = as_placement(placement)
    tensor, source = _get_source(spec.check_tensor(tensor, "redistribute"), mesh)
    if source is None:
        raise LayoutError(
            "This tensor has no layout to redistribute from; the result of an ordinary operation "
            "has none. State it with annotate_sharding(). For a full tensor, use "
            "redistribute_replica_to_shard() or const()."
        )
    wanted = normalize_placement(wanted, source.mesh, len(source.shape))
    torch_mesh = tensor.device_mesh if is_dtensor(tensor) else None
    if grad_placement is None:
        return tensor, source, TargetSpec(wanted, torch_mesh)
    gradient = normalize_placement(as_placement(grad_placement), source.mesh, len(source.shape))
    if torch_mesh is not None or placement_of_grad(gradient) != placement_of_grad(wanted):
        raise LayoutError(
            f'Expected a grad_placement only for a local tensor, and sharded as "{wanted}" is, '
            f'found "{gradient}". Change only R to P in it, or leave it out.'
        )
    return tensor, source, TargetSpec(wanted, None, gradient)


def _get_source(
    tensor: torch.Tensor, mesh: Mesh | None
) -> tuple[torch.Tensor, ShardingSpec | None]:
    """Return the tensor to work on and its layout, which must be on ``mesh`` if that is given."""
    if global_mode.in_global_view() and not is_dtensor(tensor):
        target_mesh = spec.get_mesh(tensor) or mesh
        if target_mesh is not None:
            tensor = global_mode.to_dtensor(tensor, target_mesh)
    if is_dtensor(tensor):
        tensor = spec.normalize_placements(tensor)
    source = spec.get_spec(tensor)
    if source is not None and mesh is not None:
        check_layout(source, mesh)
    return tensor, source


def _run_redistribute(
    tensor: torch.Tensor, source: ShardingSpec, target: TargetSpec
) -> torch.Tensor:
    if target.placement == source.placement and target.gradient is None and spec.get_mesh(tensor):
        return tensor
    if target.mesh is not None:
        return redistribute_to(
            tensor, source, TargetSpec(target.placement, target.mesh, may_alias=False)
        )
    result = redistribute_to(tensor, source, target)
    return consistency.mark_local(result, source.to(target.placement), target.gradient)


def _redistribute_checked(tensor: Any, device_mesh: Any, *placements: Any) -> torch.Tensor:
    own = spec.get_mesh(tensor) if isinstance(tensor, torch.Tensor) else None
    mesh = own or as_mesh(device_mesh or Mesh([state.world_size()]))
    with checks.raise_on_all_ranks([mesh], "redistribute()") as check:
        tensor, source, target = _parse_arguments(tensor, device_mesh, *placements)
        check.must_match = target.placement, target.gradient
    consistency.check_shards("The input of redistribute", tensor, source)
    return _run_redistribute(tensor, source, target)


def annotate_sharding(
    tensor: torch.Tensor, device_mesh: Any, placement: Any, *, shape: Sequence[int] | None = None
) -> torch.Tensor:
    """State the layout of a tensor. Differentiable.

    A local tensor is taken as this rank's shard, and the result is a view of it; nothing is sent.
    In the global view, and for torch's DTensor, the tensor is the full one: it is redistributed,
    which is collective where needed.

    Args:
        tensor: the tensor to annotate.
        device_mesh: a mesh, or a reference to one.
        placement: an entry for each axis of the mesh, as in ``"S[0], R"``.
        shape: the global shape. A sharded local tensor needs it.

    Returns:
        The same value, with this layout.

    Raises:
        LayoutError: the layout does not give this rank a shard of the tensor's shape.
    """
    spec.check_tensor(tensor, "annotate_sharding")
    sizes = None if shape is None else as_sizes(shape, "the global shape")
    expected = DTensorType(sizes, None, as_mesh(device_mesh), as_placement(placement))
    if global_mode.in_global_view() or is_dtensor(tensor):
        if sizes not in (None, tuple(tensor.shape)):
            raise LayoutError(
                f"annotate_sharding: expected the global shape {sizes}, found "
                f"{tuple(tensor.shape)}. Leave out shape: this tensor is the full one."
            )
        return redistribute(tensor, expected.device_mesh, expected.placement)
    typed = checks.typed_value("annotate_sharding", expected, tensor)
    sharding = _infer_annotated_spec(typed).to(expected.placement)
    return consistency.mark_local(tensor.view_as(tensor), sharding)


def _infer_annotated_spec(typed: TypedValue) -> ShardingSpec:
    symbols = ShapeEnv()
    assert typed.mesh is not None
    check_ranks_exist(typed.mesh)
    check_types([typed], symbols, state.rank())
    return infer_spec(typed, symbols)


def redistribute_replica_to_shard(
    tensor: torch.Tensor, device_mesh: Any, dim: int, *, mesh_axis: int | str | None = None
) -> torch.Tensor:
    """Keep this rank's shard of a replica, without communication. Its backward pass gathers.

    Args:
        tensor: one that is R along the axis. An ordinary tensor is taken as the full one.
        device_mesh: a mesh, a reference to one, or a number of ranks.
        dim: the dimension to shard. It need not divide evenly.
        mesh_axis: the axis to shard over, by name or number, if the mesh has several.

    Returns:
        The shard with its layout; torch's DTensor for a DTensor, and in the global view.

    Raises:
        LayoutError: the change would need communication. Use ``redistribute``.
    """
    mesh = Mesh([device_mesh]) if type(device_mesh) is int else as_mesh(device_mesh)
    check_ranks_exist(mesh)
    if type(dim) is not int:
        raise LayoutError(f"Expected dim as the number of a dimension, found {short_repr(dim)}.")
    if mesh_axis is None and mesh.ndim != 1:
        raise LayoutError(f"{mesh} has {mesh.ndim} axes. Choose one with mesh_axis.")
    axis = mesh._axis_index(0 if mesh_axis is None else mesh_axis)
    tensor, source = _get_source(spec.check_tensor(tensor, "redistribute_replica_to_shard"), mesh)
    source = source or replicated_spec(tuple(tensor.shape), mesh)
    entries, ndim = list(source.placement), len(source.shape)
    was, entries[axis] = entries[axis], dim
    wanted = normalize_placement(Placement(entries), mesh, ndim)
    inner = get_dim_map(wanted, mesh, ndim).axes[dim]
    if mesh.shape[axis] > 1 and (was != REPLICATED or inner[-1] != axis):
        raise LayoutError(
            f'Going from {source} to "{wanted}" needs communication: axis {axis} must be R, and '
            f"no later axis may shard dimension {dim}. Use redistribute()."
        )
    torch_mesh = tensor.device_mesh if is_dtensor(tensor) else None
    return _run_redistribute(tensor, source, TargetSpec(wanted, torch_mesh))


def const(value: Any, type: DTensorType, *, local: bool | None = None) -> torch.Tensor:
    """Return this rank's shard of a constant, as a new tensor with a layout. Nothing is sent.

    Args:
        value: the full value, the same on every rank; or one number to fill the type's shape.
        type: its mesh and placement, and its shape and dtype if they are not the value's.
        local: whether to give a local tensor, or torch's DTensor. By default, the latter only in
            the global view.

    Returns:
        The shard, on this rank's device. It has no gradient.

    Raises:
        LayoutError: the type has no mesh, or the value has a layout or another shape.
    """
    if not isinstance(type, DTensorType) or type.device_mesh is None:
        raise LayoutError(f"Expected a DTensor type with a device_mesh, found {short_repr(type)}.")
    mesh = as_mesh(type.device_mesh)
    check_ranks_exist(mesh)
    if isinstance(value, torch.Tensor) and spec.get_mesh(value) is not None:
        raise LayoutError("const needs the full value, but this one has a layout. Redistribute it.")
    full = torch.as_tensor(value, dtype=getattr(torch, type.dtype) if type.dtype else None).detach()
    if not full.ndim and type.shape and not type.get_symbolic_vars():
        full = full.to(state.device()).expand(as_sizes(type.shape, "the shape"))
    source = replicated_spec(tuple(full.shape), mesh)
    typed = checks.typed_value("const", DTensorType(type.shape, ndim=type.ndim), full)
    check_types([typed], ShapeEnv(), state.rank())
    wanted = source.to(type.placement)
    shard = redistribute_to(full, source, TargetSpec(wanted.placement))
    shard = shard.to(state.device(), memory_format=torch.contiguous_format, copy=True)
    if global_mode.in_global_view() if local is None else not local:
        return redistribute_to(
            shard, wanted, TargetSpec(wanted.placement, global_mode.torch_mesh_for(mesh))
        )
    return spec.set_spec(shard, wanted)
