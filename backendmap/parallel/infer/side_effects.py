"""Undoing what runs of a proxy model leave in the closures, globals and classes of its code.

The proxy shares those with the real model, which may collect auxiliary losses there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch

from backendmap._compat import closures
from backendmap._compat.pytree import tree_leaves
from backendmap.parallel.infer.proxy_model import ProxyModel
from backendmap.parallel.infer.user_code import is_user_code

_DEPTH = 3


@contextmanager
def restoring_shared_state(proxy: ProxyModel) -> Iterator[None]:
    """Put back each variable, list and dict that the model's code names, if it gains a result."""
    classes = filter(is_user_code, dict.fromkeys(map(type, proxy.model_info.modules.values())))
    slots = [slot for function in proxy.functions for slot in closures.named_slots(function)]
    slots += [(cls, name) for cls in classes for name in vars(cls) if not name.startswith("__")]
    undo: dict[object, Callable[[], None]] = {}
    for holder, name in slots:
        value = closures.read_slot(holder, name)
        undo[id(holder), name] = partial(_restore_slot, holder, name, value)
        _add_containers(value, undo, _DEPTH)
    try:
        yield
    finally:
        for restore in undo.values():
            restore()


def _add_containers(value: Any, undo: dict[object, Callable[[], None]], depth: int) -> None:
    if not isinstance(value, list | dict):
        is_plain = not (callable(value) or isinstance(value, ModuleType | torch.Tensor))
        value = getattr(value, "__dict__", None) if is_plain else None
    if depth and isinstance(value, list | dict) and id(value) not in undo:
        before = list(value) if isinstance(value, list) else dict(value)
        undo[id(value)] = partial(_restore_container, value, before)
        for item in _items(before):
            _add_containers(item, undo, depth - 1)


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _is_result(value: object) -> bool:
    """Whether a run may have computed this. A registry that an import has filled must stay."""
    return any(isinstance(leaf, torch.Tensor | float) for leaf in tree_leaves(value))


def _restore_slot(holder: Any, name: str, before: Any) -> None:
    value = closures.read_slot(holder, name)
    is_result = _is_result(value) or type(value) is int
    if is_result and value is not before and before is not closures.MISSING:
        setattr(holder, name, before)


def _restore_container(container: Any, before: Any) -> None:
    known = set(map(id, _items(before)))
    if any(id(item) not in known and _is_result(item) for item in _items(container)):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(before)
