"""The global view: code for whole tensors, run on torch's DTensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from backendmap.distributed import meshes
from backendmap.layout.errors import LayoutError
from backendmap.layout.matching import replicated
from backendmap.layout.mesh import Mesh
from backendmap.layout.scope import as_mesh
from backendmap.spmd import comparison, repairs, spelling, switch, values, writes
from backendmap.spmd.aliases import Aliases, memory_of
from backendmap.spmd.inference import decomposing
from backendmap.spmd.moving import Target, move
from backendmap.spmd.ties import break_ties_alike

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor as TorchDTensor

_CAPTURED = (
    "A plain parameter is a replica in the global view; for a sharded one, use "
    "nn.Parameter(const(..., local=False)). One that the kernel uses"
)


@dataclass
class View:
    """One call in the global view.

    Attributes:
        known: torch's meshes that came with the arguments.
        uncompared: whole arguments, which the ranks compare as soon as a mesh says who they are.
        wrapped: the tensors whose memory a DTensor shares.
        written: the memory of the DTensors that were changed in place.
        aliases: the views that had to be copies.
    """

    known: list[DeviceMesh]
    uncompared: list[tuple[str, torch.Tensor]] = field(default_factory=list)
    wrapped: dict[int, torch.Tensor] = field(default_factory=dict)
    written: set[torch.UntypedStorage] = field(default_factory=set)
    aliases: Aliases = field(default_factory=Aliases)


_view: ContextVar[View | None] = ContextVar("global view", default=None)
# Parameters that were found equal on all ranks. Equal gradients keep them so.
_compared: Any = WeakIdKeyDictionary()


def in_global_view() -> bool:
    return _view.get() is not None


@contextmanager
def global_view(known: list[DeviceMesh]) -> Iterator[View]:
    break_ties_alike()
    view = View(known)
    if outer := _view.get():
        view = replace(outer, known=[*known, *outer.known])
    token = _view.set(view)
    try:
        with _Promotion():
            yield view
    finally:
        _view.reset(token)


@contextmanager
def local_view() -> Iterator[None]:
    token = _view.set(None)
    try:
        yield
    finally:
        _view.reset(token)


def torch_mesh_for(mesh: Mesh, known: Iterable[DeviceMesh] = ()) -> DeviceMesh:
    """Return torch's mesh; the user's own if there is one, since torch does not mix two."""
    meshes.check_ascending(mesh)
    view = _view.get()
    for candidate in (*known, *(view.known if view else ())):
        if as_mesh(candidate)._same_ranks(mesh):
            return candidate
    return meshes.torch_mesh_among_members(mesh)


def promoted(tensor: torch.Tensor, mesh: Mesh, known: Iterable[DeviceMesh] = ()) -> TorchDTensor:
    """Return torch's DTensor: of a local tensor's own layout, or else a replica on ``mesh``."""
    if values.is_global(tensor):
        return tensor
    with torch._C.DisableTorchFunction():
        sharding = values.sharding_of(tensor)
        home = torch_mesh_for(mesh if sharding is None else sharding.mesh, known)
        if sharding is None:
            sharding = replicated(tuple(tensor.shape), mesh)
            _compare_wholes(tensor, mesh)
            if not tensor.ndim:
                # torch lets a scalar on the CPU meet a tensor on any device.
                tensor = tensor.to(home.device_type)
        if view := _view.get():
            view.wrapped[id(tensor)] = tensor
        return cast("TorchDTensor", move(tensor, sharding, Target(sharding.placement, home)))


def _compare_wholes(tensor: torch.Tensor, mesh: Mesh) -> None:
    view = _view.get()
    wholes = view.uncompared if view else []
    if switch.level() == switch.COLLECTIVE:
        wholes.append(("A tensor without a layout, in the global view", tensor))
    while wholes:
        where, whole = wholes.pop(0)
        comparison.compare(where, whole, replicated(tuple(whole.shape), mesh))
        if isinstance(whole, torch.nn.Parameter):
            _compared[whole] = True


def _note_parameters(view: View, tensors: list[torch.Tensor]) -> None:
    """Have the ranks compare the parameters that a kernel captures: they might be shards."""
    for tensor in tensors:
        new = type(tensor) is torch.nn.Parameter and tensor not in _compared
        if new and all(tensor is not other for _, other in view.uncompared):
            view.uncompared.append((_CAPTURED, tensor))


class _Promotion(TorchFunctionMode):
    """Makes a replica of each ordinary tensor that meets a distributed one.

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
        mesh = next(filter(None, map(values.mesh_of, tensors)), None)
        if mesh is None:
            return func(*args, **kwargs)
        known = [tensor.device_mesh for tensor in tensors if values.is_global(tensor)]
        name = getattr(func, "__name__", "")
        if name not in ("__get__", "dim", "size"):
            view.aliases.check_current(tensors)
        args, kwargs = spelling.first_operand_first(args, kwargs)
        target = writes.written_by(func, args, kwargs)
        for written in tree_leaves(target):
            if isinstance(written, torch.Tensor) and not values.is_global(written):
                raise LayoutError(
                    f"In the global view, {name} would write distributed values into a "
                    "tensor that is not distributed. Compute a new tensor, as in a = a + b."
                )
        if len(known) < len(tensors):
            promote = partial(promoted, mesh=mesh, known=known)
            args, kwargs = tree_map_only(torch.Tensor, promote, (args, kwargs))
        args = spelling.with_plain_index(name, args)
        updated = writes.updated_by(func, args, kwargs)
        for written in filter(values.is_global, tree_leaves((target, updated))):
            view.aliases.note_write(name, written)
            view.written.add(memory_of(written))
        with decomposing(tensors):
            if updated:
                return writes.update(func, args, kwargs, updated)
            if target is not None:
                return writes.write(func, args, kwargs)
            result = repairs.call(func, args, kwargs)
        view.aliases.note_result(name, args, result)
        return result
