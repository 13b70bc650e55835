"""Carrying what a user has put on parameters over to those that replace them in a conversion."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from backendmap._compat.autograd import get_grad_hooks
from backendmap._compat.nn import hook_module
from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND, get_backend
from backendmap.model import traversal
from backendmap.model.storage import ParamRef

# The names of the attributes that a parameter got from its backend.
_BACKEND_ATTRIBUTES = "_backendmap_attributes"
_HOOKS = "_backendmap_hooks"
_COPY_OF = "_backendmap_copy_of"
_INTERNAL = ("_backendmap_", "_fsdp_")


class GradHooks:
    """The tables of a parameter's gradient hooks, from which their handles still remove them."""

    def __init__(self, before: Any = None, after: Any = None) -> None:
        self.before, self.after = before, after

    def __bool__(self) -> bool:
        return bool(self.before or self.after)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # As in torch, a copy of a parameter has no hooks.

    def extend(self, later: GradHooks) -> None:
        """Append the hooks that `ParamState` has recorded from a shard that is no longer used."""
        self.before = _extend_table(self.before, later.before)
        self.after = _extend_table(self.after, later.after)


class _LinkedHook(NamedTuple):
    """An entry in the table of another parameter, from which its handle may still remove it."""

    table: dict[int, Any]
    key: int

    @property
    def hook(self) -> Any:
        return self.table.get(self.key)

    def __call__(self, tensor: torch.Tensor) -> Any:
        return None if self.hook is None else self.hook(tensor)


def _extend_table(table: Any, links: dict[int, _LinkedHook] | None) -> Any:
    if not links:
        return table
    linked = next(iter(links.values())).table
    for key in linked.keys() - links.keys():
        del linked[key]  # A backend's hook would keep its shards alive.
    table = OrderedDict() if table is None else table
    table.update(links)
    return table


@dataclass(frozen=True)
class ParamState:
    """One parameter before a conversion. It keeps only a quantised one's memory alive.

    Attributes:
        hooks: those that the user had registered on the native parameter.
        later_hooks: those that the user has registered since it was sharded or converted.
    """

    tensor: Callable[[], torch.Tensor | None]
    attributes: dict[str, Any]
    hooks: GradHooks
    later_hooks: GradHooks
    device: torch.device


def record_params(model: nn.Module) -> dict[str, ParamState]:
    """Return the user's attributes and hooks on each parameter, by its logical name."""
    found = {}
    for ref in traversal.parameter_refs(model):
        is_sharded = ref.is_tp_sharded or ref.backend_and_piece(tp_local=True)[1]
        is_native = dispatch.backend_of(ref.layer) == NATIVE_BACKEND and not is_sharded
        # On a parameter that a framework has made, the user's cannot be told from its own.
        own = user_attributes(ref.raw) if is_native or _BACKEND_ATTRIBUTES in vars(ref.raw) else {}
        if is_native and not get_moved_hooks(ref):
            hooks = GradHooks(*get_grad_hooks(ref.raw)), GradHooks()
        else:
            hooks = get_moved_hooks(ref) or GradHooks(), _link_user_hooks(ref)
        found[ref.path] = ParamState(_refer_to(ref), own, *hooks, ref.raw.device)
    return found


def _link_user_hooks(ref: ParamRef) -> GradHooks:
    """Return links to a stored parameter's hooks, but for those that serve its backend."""
    name, piece = ref.backend_and_piece(tp_local=True)
    packages = ["backendmap", "torch.distributed"]
    for each in {name, dispatch.backend_of(ref.layer) or name} - {NATIVE_BACKEND}:
        backend = get_backend(each)
        packages += [*backend._packages, *(path.split(".")[0] for path in backend._parts.values())]
    prefixes = tuple(f"{package}." for package in packages)

    def link(table: Any) -> dict[int, _LinkedHook]:
        own = (k for k, hook in table.items() if not f"{hook_module(hook)}.".startswith(prefixes))
        return {key: _LinkedHook(table, key) for key in own}

    tables = get_grad_hooks(piece.tensor if piece else ref.raw)
    return GradHooks(*(table and link(table) for table in tables))


def _refer_to(ref: ParamRef) -> Callable[[], torch.Tensor | None]:
    raw = ref.raw
    # `Module.to` moves such a subclass with `swap_tensors`, which refuses a weakly referenced one.
    piece = ref.backend_and_piece(tp_local=True)[1] if hasattr(raw, "__tensor_flatten__") else None
    return (lambda: raw) if piece and piece._codec else weakref.ref(raw)


def user_attributes(param: torch.Tensor) -> dict[str, Any]:
    """Return a parameter's attributes, without those of backendmap and of the backend."""
    skipped = vars(param).get(_BACKEND_ATTRIBUTES, ())
    return {
        n: v for n, v in vars(param).items() if n not in skipped and not n.startswith(_INTERNAL)
    }


def restore_attributes(ref: ParamRef, recorded: ParamState) -> None:
    """Put the user's attributes on the parameter that has replaced a recorded one."""
    if recorded.tensor() is ref.raw:
        return
    attributes = vars(ref.raw)
    if attributes or ref.stored_piece() or dispatch.backend_of(ref.layer) != NATIVE_BACKEND:
        attributes.setdefault(_BACKEND_ATTRIBUTES, tuple(attributes))
    attributes |= {name: v for name, v in recorded.attributes.items() if name not in attributes}


def get_moved_hooks(ref: ParamRef) -> GradHooks | None:
    """Return the user's hooks, if they were taken off a parameter to run on its full gradient."""
    return vars(ref.raw).get(_HOOKS) or None


def set_moved_hooks(ref: ParamRef, hooks: GradHooks | None) -> None:
    vars(ref.raw).pop(_HOOKS, None)
    if hooks:
        vars(ref.raw)[_HOOKS] = hooks


def tag_as_copy(gathered: torch.Tensor, ref: ParamRef) -> None:
    """Record that a parameter is the gathered copy of another, which an optimizer must not hold."""
    vars(gathered)[_COPY_OF] = ref.path


def get_copied_path(param: torch.Tensor) -> str | None:
    """Return the name of the parameter that this one is a gathered copy of, if it is one."""
    return vars(param).get(_COPY_OF)
