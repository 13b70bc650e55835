"""The global view: code for full tensors, run on torch's DTensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from backendmap._compat.dispatch import no_torch_function
from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.pytree import tree_leaves, tree_map_only
from backendmap.distributed import device_mesh
from backendmap.layout.errors import LayoutError
from backendmap.layout.mesh import Mesh
from backendmap.layout.scope import as_mesh
from backendmap.layout.sharding_spec import replicated_spec
from backendmap.spmd import config, consistency, normalize_args, spec
from backendmap.spmd.autograd import TargetSpec, redistribute_to
from backendmap.spmd.dtensor_fixes import fallback, inplace
from backendmap.spmd.dtensor_fixes.inference_mode import decompose_as_in_training
from backendmap.spmd.dtensor_fixes.strategy_order import StrategyPatch, patch_in_backward
from backendmap.spmd.dtensor_fixes.views import AliasGuard, storage_key

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor as TorchDTensor

_CAPTURED = (
    "A plain parameter is a replica in the global view; for a sharded one, use "
    "nn.Parameter(const(..., local=False)). One that the kernel uses"
)


@dataclass
class GlobalViewState:
    """One call in the global view.

    Attributes:
        known: torch's meshes that came with the arguments.
        uncompared: full arguments, which the ranks compare as soon as a mesh says who they are.
        wrapped: the tensors whose memory a DTensor shares.
        written: the memory of the DTensors that were changed in place.
        aliases: the views that had to be copies.
    """

    known: list[DeviceMesh]
    uncompared: list[tuple[str, torch.Tensor]] = field(default_factory=list)
    wrapped: dict[int, torch.Tensor] = field(default_factory=dict)
    written: set[torch.UntypedStorage] = field(default_factory=set)
    aliases: AliasGuard = field(default_factory=AliasGuard)


_view: ContextVar[GlobalViewState | None] = ContextVar("global view", default=None)
# Parameters that were found equal on all ranks. Equal gradients keep them so.
_compared: Any = WeakIdKeyDictionary()


def in_global_view() -> bool:
    return _view.get() is not None


@contextmanager
def global_view(known: list[DeviceMesh]) -> Iterator[GlobalViewState]:
    patch = StrategyPatch.acquire()
    view = GlobalViewState(known)
    if outer := _view.get():
        view = replace(outer, known=[*known, *outer.known])
    token = _view.set(view)
    try:
        with _ImplicitReplication():
            yield view
    finally:
        _view.reset(token)
        # A traceback would keep this frame, and with it the patch.
        del patch


@contextmanager
def local_view() -> Iterator[None]:
    token = _view.set(None)
    try:
        yield
    finally:
        _view.reset(token)


def torch_mesh_for(mesh: Mesh, known: Iterable[DeviceMesh] = ()) -> DeviceMesh:
    """Return torch's mesh; the user's own if there is one, since torch does not mix two."""
    device_mesh.check_ascending(mesh)
    view = _view.get()
    for candidate in (*known, *(view.known if view else ())):
        if as_mesh(candidate)._same_ranks(mesh):
            return candidate
    return device_mesh.torch_mesh_among_members(mesh)


def to_dtensor(tensor: torch.Tensor, mesh: Mesh, known: Iterable[DeviceMesh] = ()) -> TorchDTensor:
    """Return torch's DTensor: of a local tensor's own layout, or else a replica on ``mesh``."""
    if is_dtensor(tensor):
        return tensor
    with no_torch_function():
        sharding = spec.get_spec(tensor)
        torch_mesh = torch_mesh_for(mesh if sharding is None else sharding.mesh, known)
        if sharding is None:
            sharding = replicated_spec(tuple(tensor.shape), mesh)
            _compare_replicas(tensor, mesh)
            if not tensor.ndim:
                # torch lets a scalar on the CPU meet a tensor on any device.
                tensor = tensor.to(torch_mesh.device_type)
        if view := _view.get():
            view.wrapped[id(tensor)] = tensor
        return cast(
            "TorchDTensor",
            redistribute_to(tensor, sharding, TargetSpec(sharding.placement, torch_mesh)),
        )


def _compare_replicas(tensor: torch.Tensor, mesh: Mesh) -> None:
    view = _view.get()
    full_tensors = view.uncompared if view else []
    if config.check_level() == config.COLLECTIVE:
        full_tensors.append(("A tensor without a layout, in the global view", tensor))
    while full_tensors:
        where, full = full_tensors.pop(0)
        consistency.check_shards(where, full, replicated_spec(tuple(full.shape), mesh))
        if isinstance(full, torch.nn.Parameter):
            _compared[full] = True


def _note_parameters(view: GlobalViewState, tensors: list[torch.Tensor]) -> None:
    """Have the ranks compare the parameters that a kernel captures: they might be shards."""
    for tensor in tensors:
        new = type(tensor) is torch.nn.Parameter and tensor not in _compared
        if new and all(tensor is not other for _, other in view.uncompared):
            view.uncompared.append((_CAPTURED, tensor))


class _ImplicitReplication(TorchFunctionMode):
    """Treats each ordinary tensor as replicated, in an operation that also has a DTensor.

    torch's ``implicit_replication`` would not reach the backward pass.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        view = _view.get()
        if view is None or func is torch.autograd.grad:
            return func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        _note_parameters(view, tensors)
        mesh = next(filter(None, map(spec.get_mesh, tensors)), None)
        if mesh is None:
            return func(*args, **kwargs)
        known = [tensor.device_mesh for tensor in tensors if is_dtensor(tensor)]
        name = getattr(func, "__name__", "")
        if name not in ("__get__", "dim", "size"):
            view.aliases.check_current(tensors)
        args, kwargs = normalize_args.make_self_positional(args, kwargs)
        target = inplace.inplace_target(func, args, kwargs)
        for written in tree_leaves(target):
            if isinstance(written, torch.Tensor) and not is_dtensor(written):
                raise LayoutError(
                    f"In the global view, {name} would write distributed values into a "
                    "tensor that is not distributed. Compute a new tensor, as in a = a + b."
                )
        if len(known) < len(tensors):
            promote = partial(to_dtensor, mesh=mesh, known=known)
            args, kwargs = tree_map_only(torch.Tensor, promote, (args, kwargs))
        args = normalize_args.normalize_index(name, args)
        updated = inplace.updated_operands(func, args, kwargs)
        for written in filter(is_dtensor, tree_leaves((target, updated))):
            view.aliases.note_write(name, written)
            view.written.add(storage_key(written))
        with decompose_as_in_training(tensors):
            if updated:
                result = inplace.run_updating_op(func, args, kwargs, updated)
            elif target is not None:
                result = inplace.run_inplace_op(func, args, kwargs)
            else:
                result = fallback.call_op(func, args, kwargs)
        if not updated and target is None:
            view.aliases.note_result(name, args, result)
        patch_in_backward((result, target))
        return result
