"""Calling a kernel that is written for full tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import increment_version

from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.pytree import tree_leaves
from backendmap.distributed import device_mesh
from backendmap.layout.dtensor import DTensorType
from backendmap.layout.errors import LayoutError, error_context
from backendmap.layout.scope import as_mesh
from backendmap.layout.sharding_spec import replicated_spec
from backendmap.spmd import bound_call, consistency, global_mode, signatures, spec
from backendmap.spmd.autograd import redistribute_from_spec
from backendmap.spmd.dtensor_fixes import partial
from backendmap.spmd.dtensor_fixes.strategy_order import patch_in_backward, patch_until_backward
from backendmap.spmd.dtensor_fixes.views import storage_key
from backendmap.spmd.operations import redistribute
from backendmap.spmd.output import finalize_output


def call_global_view(
    kernel: Callable[..., Any],
    /,
    *args: Any,
    in_types: Any = None,
    out_type: Any = None,
    **kwargs: Any,
) -> Any:
    """Collective. Run a kernel for full tensors on their shards. Differentiable.

    torch's DTensor propagates the placements from the arguments and from ``annotate_sharding``.
    An argument with a layout must match its annotation. An ordinary tensor is the full one: the
    ranks compare their copies, and keep the shard that its annotation gives them.

    Args:
        kernel: a function of full tensors, as it would be written for one process.
        *args: its positional arguments.
        in_types: a DTensor type, or None, for each positional argument, in place of annotations.
        out_type: a DTensor type, or a tuple or dict of them, to redistribute the result to.
            A result whose placement is declared nowhere is never left partial.
        **kwargs: the kernel's keyword arguments.

    Returns:
        torch's DTensors; or local tensors with layouts, if the arguments have only such layouts.

    Raises:
        LayoutError: a tensor does not have its type, or the kernel changes one in place in a way
            that shards cannot follow.
    """
    call = bound_call.BoundCall(kernel, args, kwargs, sys._getframe(1), in_types)
    wanted = bound_call.declared_pattern(out_type, "out_type")
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    known = [tensor.device_mesh for tensor in given if is_dtensor(tensor)]
    as_local = not known and not global_mode.in_global_view() and any(map(spec.get_mesh, given))
    for mesh in known:
        device_mesh.check_ascending(as_mesh(mesh))

    entries: list[tuple[str, torch.Tensor, torch.Tensor]] = []

    def enter(where: str, expected: DTensorType | None, value: Any) -> torch.Tensor:
        tensor = spec.check_tensor(value, where)
        if is_dtensor(tensor):
            # Redistributed, so that its gradient comes back in its own placement.
            entered = redistribute_from_spec(spec.normalize_placements(tensor), tensor.device_mesh)
            view.wrapped[id(tensor)] = tensor
        elif spec.get_mesh(tensor) is not None:
            entered = _to_expected_placement(where, None, tensor)
        else:
            view.uncompared.append((where, tensor))
            entered = _to_expected_placement(where, expected, tensor)
        if entered is not tensor:
            entries.append((where, tensor, entered))
        return entered

    def leave(_where: str, _expected: DTensorType | None, tensor: torch.Tensor) -> torch.Tensor:
        sharding = spec.get_spec(tensor)
        if sharding is None:
            return tensor
        view.aliases.check_current([tensor])
        patch_in_backward(tensor)
        if not as_local:
            return patch_until_backward(finalize_output(tensor, view.wrapped.values()))
        return consistency.mark_local(
            finalize_output(redistribute_from_spec(tensor), view.wrapped.values()), sharding
        )

    with global_mode.global_view(known) as view:
        arguments = [(*subject[:2], signatures.walk(*subject, enter)) for subject in call.arguments]
        call.checker.check(arguments)
        result = call.run([value for _, _, value in arguments])
        where = f"{call.name}: result"
        result = signatures.walk(
            where, call.annotated if wanted is None else wanted, result, _reduce_undeclared_partial
        )
        call.checker.check([(where, call.annotated, result)])
        result = signatures.walk(where, wanted, result, _to_expected_placement)
        call.checker.check([(where, wanted, result)], untyped=True)
    with global_mode.local_view():
        for at, tensor, entered in entries:
            if storage_key(entered) in view.written:
                _write_back(at, tensor, entered)
        return signatures.walk(where, None, result, leave)


def _to_expected_placement(where: str, expected: DTensorType | None, value: Any) -> torch.Tensor:
    """Return a tensor in the placement of the type, or else in its own."""
    tensor = spec.check_tensor(value, where)
    mesh = (expected and expected.device_mesh) or spec.get_mesh(tensor)
    if mesh is None:
        return tensor
    dtensor = global_mode.to_dtensor(tensor, as_mesh(mesh))
    if expected is None or not expected.placement:
        return dtensor
    with error_context(where):
        return redistribute(dtensor, mesh, expected.placement)


def _reduce_undeclared_partial(_where: str, expected: DTensorType | None, value: Any) -> Any:
    """Reduce a partial result that no type declares, which could be mistaken for the sum."""
    if expected is None or not expected.placement:
        return partial.reduce_partial(value)
    return spec.normalize_placements(value) if is_dtensor(value) else value


def _write_back(where: str, given: torch.Tensor, entered: torch.Tensor) -> None:
    """Pass on to an argument what the kernel wrote into the DTensor that stood for it."""
    if entered.requires_grad:
        raise LayoutError(
            f"{where}: the kernel changed it in place, which autograd cannot follow out of the "
            "global view. Return a new tensor instead."
        )
    sharding = spec.get_spec(entered)
    assert sharding is not None
    full = replicated_spec(sharding.shape, sharding.mesh).placement
    with torch.no_grad():
        written = redistribute_from_spec(entered, None, None if spec.get_mesh(given) else full)
        spec.to_local(given).copy_(written)
    increment_version(given)
