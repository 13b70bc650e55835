"""Calling a kernel that is written for whole tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.utils._pytree import tree_leaves

from backendmap.distributed import meshes
from backendmap.layout.dtensor import DTensor
from backendmap.layout.errors import LayoutError, located
from backendmap.layout.matching import replicated
from backendmap.layout.scope import as_mesh
from backendmap.spmd import comparison, kernels, promotion, signatures, sums, values
from backendmap.spmd.aliases import memory_of
from backendmap.spmd.leaving import leaving
from backendmap.spmd.moving import move_from_layout
from backendmap.spmd.operations import redistribute


def call_global_view(
    kernel: Callable[..., Any],
    /,
    *args: Any,
    in_types: Any = None,
    out_type: Any = None,
    **kwargs: Any,
) -> Any:
    """Collective: run a kernel for whole tensors on their shards. Differentiable.

    torch's DTensor propagates the placements from the arguments and from ``annotate_sharding``.
    An argument with a layout must match its annotation. An ordinary tensor is the whole one: the
    ranks compare their copies, and keep the part that its annotation gives them.

    Args:
        in_types: a DTensor type, or None, for each positional argument, in place of annotations.
        out_type: a DTensor type, or a tuple or dict of them, to redistribute the result to.
            A result whose placement is declared nowhere is never left as a pending sum.

    Returns:
        torch's DTensors; or local tensors with layouts, if the arguments have only such layouts.
    """
    call = kernels.Call(kernel, args, kwargs, sys._getframe(1), in_types)
    wanted = kernels.declared_pattern(out_type, "out_type")
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    known = [tensor.device_mesh for tensor in given if values.is_global(tensor)]
    as_local = not known and not promotion.in_global_view() and any(map(values.mesh_of, given))
    for mesh in known:
        meshes.check_ascending(as_mesh(mesh))

    entries: list[tuple[str, torch.Tensor, torch.Tensor]] = []

    def enter(where: str, expected: DTensor | None, value: Any) -> torch.Tensor:
        tensor = values.check_tensor(value, where)
        if values.is_global(tensor):
            # Through a move, so that its gradient comes back in its own placement.
            entered = move_from_layout(values.in_our_terms(tensor), tensor.device_mesh)
            view.wrapped[id(tensor)] = tensor
        elif values.mesh_of(tensor) is not None:
            entered = _placed(where, None, tensor)
        else:
            view.uncompared.append((where, tensor))
            entered = _placed(where, expected, tensor)
        if entered is not tensor:
            entries.append((where, tensor, entered))
        return entered

    def leave(_where: str, _expected: DTensor | None, tensor: torch.Tensor) -> torch.Tensor:
        sharding = values.sharding_of(tensor)
        if sharding is None:
            return tensor
        view.aliases.check_current([tensor])
        if not as_local:
            return leaving(tensor, view.wrapped.values())
        return comparison.released(
            leaving(move_from_layout(tensor), view.wrapped.values()), sharding
        )

    with promotion.global_view(known) as view:
        arguments = [(*subject[:2], signatures.walk(*subject, enter)) for subject in call.arguments]
        call.checker.check(arguments)
        result = call.run([value for _, _, value in arguments])
        where = f"{call.name}: result"
        result = signatures.walk(
            where, call.annotated if wanted is None else wanted, result, _summed
        )
        call.checker.check([(where, call.annotated, result)])
        result = signatures.walk(where, wanted, result, _placed)
        call.checker.check([(where, wanted, result)], untyped=True)
    with promotion.local_view():
        for at, tensor, entered in entries:
            if memory_of(entered) in view.written:
                _write_back(at, tensor, entered)
        return signatures.walk(where, None, result, leave)


def _placed(where: str, expected: DTensor | None, value: Any) -> torch.Tensor:
    """Return a tensor in the placement of the type, or else in its own."""
    tensor = values.check_tensor(value, where)
    mesh = (expected and expected.device_mesh) or values.mesh_of(tensor)
    if mesh is None:
        return tensor
    whole = promotion.promoted(tensor, as_mesh(mesh))
    if expected is None or not expected.placement:
        return whole
    with located(where):
        return redistribute(whole, mesh, expected.placement)


def _summed(_where: str, expected: DTensor | None, value: Any) -> Any:
    """Finish a sum that nobody asked for: read as a number, a term would pass for the total."""
    if expected is None or not expected.placement:
        return sums.summed(value)
    return values.in_our_terms(value) if values.is_global(value) else value


def _write_back(where: str, given: torch.Tensor, entered: torch.Tensor) -> None:
    """Pass on to an argument what the kernel wrote into the DTensor that stood for it."""
    if entered.requires_grad:
        raise LayoutError(
            f"{where}: the kernel changed it in place, which autograd cannot follow out of the "
            "global view. Return a new tensor instead."
        )
    sharding = values.sharding_of(entered)
    assert sharding is not None
    whole = replicated(sharding.shape, sharding.mesh).placement
    with torch.no_grad():
        written = move_from_layout(entered, None, None if values.mesh_of(given) else whole)
        values.local_of(given).copy_(written)
    increment_version(given)
