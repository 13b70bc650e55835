"""Replacing the tensors in a module's nested inputs or outputs, keeping the container types."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch


def get_items(container: Any) -> dict[Any, Any] | None:
    """Return the items of a tuple, list, dict, namespace or dataclass; None for anything else."""
    if isinstance(container, tuple | list):
        return dict(enumerate(container))
    if isinstance(container, dict):
        return dict(container)
    if isinstance(container, SimpleNamespace):
        return dict(vars(container))
    if is_dataclass(container) and not isinstance(container, type):
        state = getattr(container, "__dict__", None)
        if state is None:
            return {field.name: getattr(container, field.name, None) for field in fields(container)}
        return {field.name: state.get(field.name) for field in fields(container)}
    return None


def replace_items(container: Any, items: dict[Any, Any]) -> Any:
    """Return a copy with some ``items`` replaced; the container itself if none differs."""
    before = get_items(container) or {}
    items = {key: value for key, value in items.items() if value is not before[key]}
    if not items:
        return container
    if isinstance(container, tuple | list):
        values = list((before | items).values())
        return container._make(values) if hasattr(container, "_make") else type(container)(values)
    if isinstance(container, dict) and is_dataclass(container):
        # The outputs of transformers and diffusers, which have no key for a field that is None.
        return type(container)(**(before | items))
    clone = copy.copy(container)
    for key, value in items.items():
        (type(clone).__setitem__ if isinstance(clone, dict) else object.__setattr__)(
            clone, key, value
        )
    return clone


def map_tensors(function: Callable[[Any], Any], container: Any, cls: type = torch.Tensor) -> Any:
    """Apply ``function`` to each instance of ``cls`` in a nested container."""
    if isinstance(container, cls):
        return function(container)
    items = get_items(container)
    if not items:
        return container
    return replace_items(
        container, {key: map_tensors(function, value, cls) for key, value in items.items()}
    )
