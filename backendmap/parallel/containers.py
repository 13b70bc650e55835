"""Changing the tensors in what a module takes or gives, and keeping the classes around them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch


def get_items(nest: Any) -> dict[Any, Any] | None:
    """Return the parts of a tuple, a list, a dict or a record; None for anything else."""
    if isinstance(nest, tuple | list):
        return dict(enumerate(nest))
    if isinstance(nest, dict):
        return dict(nest)
    if isinstance(nest, SimpleNamespace):
        return dict(vars(nest))
    if is_dataclass(nest) and not isinstance(nest, type):
        state = getattr(nest, "__dict__", None)
        if state is None:
            return {field.name: getattr(nest, field.name, None) for field in fields(nest)}
        return {field.name: state.get(field.name) for field in fields(nest)}
    return None


def replace_items(nest: Any, parts: dict[Any, Any]) -> Any:
    """Return a copy with some of its ``items`` replaced; the nest itself if none differs."""
    before = get_items(nest) or {}
    parts = {key: value for key, value in parts.items() if value is not before[key]}
    if not parts:
        return nest
    if isinstance(nest, tuple | list):
        values = list((before | parts).values())
        return nest._make(values) if hasattr(nest, "_make") else type(nest)(values)
    if isinstance(nest, dict) and is_dataclass(nest):
        # The outputs of transformers and diffusers, which have no key for a field that is None.
        return type(nest)(**(before | parts))
    twin = copy.copy(nest)
    for key, value in parts.items():
        (type(twin).__setitem__ if isinstance(twin, dict) else object.__setattr__)(twin, key, value)
    return twin


def map_tensors(change: Callable[[Any], Any], nest: Any, cls: type = torch.Tensor) -> Any:
    if isinstance(nest, cls):
        return change(nest)
    parts = get_items(nest)
    if not parts:
        return nest
    return replace_items(
        nest, {key: map_tensors(change, value, cls) for key, value in parts.items()}
    )
