"""Calling a kernel that is written for one shard."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from backendmap._compat.dtensor import is_dtensor
from backendmap.distributed import device_mesh, state
from backendmap.layout.chunking import check_placement
from backendmap.layout.dtensor import DTensorType
from backendmap.layout.errors import LayoutError, error_context
from backendmap.layout.mesh import Mesh
from backendmap.layout.placement import PARTIAL, REPLICATED, Placement, placement_of_grad
from backendmap.layout.scope import as_mesh
from backendmap.layout.shape_check import TypedValue, infer_spec
from backendmap.layout.sharding_spec import check_layout, replicated_spec
from backendmap.layout.symbolic import ShapeEnv
from backendmap.spmd import bound_call, consistency, global_mode, signatures
from backendmap.spmd.autograd import TargetSpec, redistribute_to
from backendmap.spmd.output import finalize_output


def call_local_view(
    kernel: Callable[..., Any],
    /,
    *args: Any,
    in_types: Any = None,
    out_type: Any = None,
    **kwargs: Any,
) -> Any:
    """Run a kernel on this rank's shards, and give its results their layouts. Differentiable.

    Nothing is sent, and the kernel must not communicate. The backward pass is collective: it sums
    the gradient of each replicated argument over the ranks that did different work with it. So
    every tensor that needs a gradient must be an argument.

    Args:
        kernel: a function of local shards.
        *args: its positional arguments.
        in_types: a DTensor type, or None, for each positional argument. By default the kernel's
            annotations. An argument must already have its type.
        out_type: a DTensor type, or a tuple of them. By default the kernel's return annotation.
        **kwargs: the kernel's keyword arguments.

    Returns:
        Local tensors with layouts; or torch's DTensors, if an argument is one.

    Raises:
        LayoutError: a tensor does not have its type, or a gradient would miss the other ranks'.
    """
    call = bound_call.BoundCall(kernel, args, kwargs, sys._getframe(1), in_types)
    wanted = (
        call.annotated if out_type is None else bound_call.declared_pattern(out_type, "out_type")
    )
    where = f"{call.name}: result"
    with error_context(where):
        mesh, varying = _mesh_and_varying_axes(list(signatures.types_in(wanted)))
    typed_values = call.checker.check(call.arguments, untyped=True)
    for typed in typed_values:
        with error_context(typed.where):
            _check_argument(typed, mesh, varying)

    dtensors: list[Any] = []
    entered: list[torch.Tensor] = []

    def enter(_where: str, _expected: DTensorType | None, tensor: torch.Tensor) -> torch.Tensor:
        if is_dtensor(tensor):
            dtensors.append(tensor)
        entered.append(
            _to_local_shard(typed_values[len(entered)], tensor, call.checker.symbols, varying)
        )
        return entered[-1]

    with global_mode.local_view():
        arguments = [signatures.walk(*subject, enter) for subject in call.arguments]
    known = [tensor.device_mesh for tensor in dtensors]
    torch_mesh = (
        global_mode.torch_mesh_for(mesh, known) if known or global_mode.in_global_view() else None
    )

    def leave(at: str, expected: DTensorType | None, tensor: torch.Tensor) -> torch.Tensor:
        if is_dtensor(tensor):
            raise LayoutError(f"{at}: expected a local tensor, found torch's DTensor.")
        if varying and tensor.requires_grad:
            with error_context(at):
                _check_gradients(expected, tensor, entered)
        if expected is None:
            return tensor
        sharding = infer_spec(next(results), call.checker.symbols)
        here = mesh.coordinate(state.rank())
        drop_grad = any(here[axis] for axis in varying if sharding.placement[axis] == REPLICATED)
        tensor = finalize_output(tensor, dtensors, entered, drop_grad=drop_grad)
        if torch_mesh is None:
            return consistency.mark_local(tensor, sharding)
        return redistribute_to(tensor, sharding, TargetSpec(sharding.placement, torch_mesh))

    with global_mode.local_view():
        result = call.run(arguments)
        results = iter(call.checker.check([(where, wanted, result)]))
        return signatures.walk(where, wanted, result, leave)


def _mesh_and_varying_axes(types: list[DTensorType]) -> tuple[Mesh, set[int]]:
    """Return the results' mesh, and its axes along which the ranks do different work."""
    if not types or any(t.device_mesh is None for t in types):
        raise LayoutError(
            "expected a DTensor type with a device_mesh and a placement. "
            "Pass it as out_type, or annotate the kernel's result."
        )
    mesh = as_mesh(types[0].device_mesh)
    device_mesh.check_ranks_exist(mesh)
    mesh.coordinate(state.rank())
    for declared in types:
        check_layout(replicated_spec((), as_mesh(declared.device_mesh)), mesh)
        check_placement(declared.placement, mesh, None)
    return mesh, {axis for declared in types for axis in _varying_axes(declared.placement, mesh)}


def _varying_axes(placement: Placement, mesh: Mesh) -> set[int]:
    return {a for a, entry in enumerate(placement) if entry != REPLICATED and mesh.shape[a] > 1}


def _placement(typed: TypedValue) -> Placement:
    return typed.expected.placement if typed.sharding is None else typed.sharding.placement


def _check_argument(typed: TypedValue, mesh: Mesh, varying: set[int]) -> None:
    if typed.mesh is not None:
        check_layout(typed.sharding or replicated_spec((), typed.mesh), mesh)
    if placement := _placement(typed):
        check_placement(placement, mesh, None)
    if lost := _varying_axes(placement, mesh) - varying:
        raise LayoutError(
            f'it is "{placement}", but every result is R along axis {min(lost)} of {mesh}, and '
            "ranks with different inputs do not reach the same values. Declare the result P or S "
            "there, and redistribute it afterwards."
        )


def _to_local_shard(
    typed: TypedValue, tensor: torch.Tensor, symbols: ShapeEnv, varying: set[int]
) -> torch.Tensor:
    """Return the local tensor, whose gradient is summed over its replicated axes."""
    if not _placement(typed):
        if varying and tensor.requires_grad and torch.is_grad_enabled():
            raise LayoutError(
                f"{typed.where}: it needs a gradient but has no layout, so how to combine the "
                "ranks' gradients is unknown. Give it a type, or use annotate_sharding()."
            )
        return tensor
    source = infer_spec(typed, symbols)
    summed = varying - _varying_axes(source.placement, source.mesh)
    usual = enumerate(placement_of_grad(source.placement))
    gradient = Placement(PARTIAL if axis in summed else entry for axis, entry in usual)
    return redistribute_to(tensor, source, TargetSpec(source.placement, None, gradient))


def _check_gradients(
    expected: DTensorType | None, result: torch.Tensor, arguments: list[torch.Tensor]
) -> None:
    """Raise unless all that the result's gradient reaches goes through the arguments."""
    if expected is None:
        raise LayoutError("it has a gradient but no type. Declare one, or detach it.")
    seen: set[Any] = {None, *(argument.grad_fn for argument in arguments)}
    waiting: list[Any] = [get_gradient_edge(result).node]
    while waiting:
        if (node := waiting.pop()) not in seen:
            if hasattr(node, "variable"):
                raise LayoutError(
                    "it depends on a tensor that needs a gradient but is not an argument, nor in "
                    "a tuple, list or dict that is. That would get only this rank's part. Pass it "
                    "as an argument; for a module's parameters, use torch.func.functional_call."
                )
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
