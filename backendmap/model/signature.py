"""Binding a module's arguments to their names, and finding the tensors in its outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import nn

from backendmap._compat.pytree import tree_leaves


@lru_cache(maxsize=1024)
def _inspect_parameters(forward: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return []


def forward_parameters(module: nn.Module) -> list[inspect.Parameter]:
    """Return the parameters of ``forward``, without ``self``, ``*args`` and ``**kwargs``."""
    found = _inspect_parameters(type(module).forward)
    return [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def positional_names(module: nn.Module) -> list[str]:
    """Return the names of the parameters of ``forward`` that can be passed by position."""
    return [p.name for p in forward_parameters(module) if p.kind != p.KEYWORD_ONLY]


def name_positional_args(module: nn.Module, args: Sequence[Any]) -> list[tuple[str, Any]]:
    """Return each positional argument with its name, which is "" for one that ``*args`` takes."""
    return list(zip(chain(positional_names(module), repeat("")), args, strict=False))


def bind_arguments(
    module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return a call's arguments by name, without those that ``*args`` takes."""
    return {name: value for name, value in name_positional_args(module, args) if name} | kwargs


def get_method(module: nn.Module, name: str) -> Callable[..., Any] | None:
    """Return the module's method ``name``; None if it is missing or is not a function."""
    found = getattr(module, name, None)
    return found if inspect.isroutine(found) or isinstance(found, partial) else None


def tensors_in(value: object) -> list[torch.Tensor]:
    """Return the tensors in a value, which may be a pytree and may contain dataclasses."""
    if type(value) is torch.Tensor:
        return [value]
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif isinstance(leaf, dict):
            found += tensors_in(dict(leaf))
        elif hasattr(type(leaf), "__dataclass_fields__"):
            found += tensors_in([_get_field(leaf, name) for name in leaf.__dataclass_fields__])
    return found


def _get_field(instance: object, name: str) -> object:
    # Bypass the class's __getattribute__, which may raise on a config.
    try:
        return object.__getattribute__(instance, name)
    except AttributeError:
        return None


def output_values(value: object, depth: int = 4) -> list[torch.Tensor]:
    """Return the tensors and floats in a model's output, also inside objects of any class.

    A KV cache is left out: it holds a rank's local heads, and comes back to the same rank.
    """
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, float):
            found.append(torch.tensor(leaf))
        elif isinstance(leaf, torch.Tensor | dict) or hasattr(type(leaf), "__dataclass_fields__"):
            found += tensors_in(leaf)
        elif depth and not callable(leaf) and "cache" not in type(leaf).__name__.lower():
            found += output_values(list(getattr(leaf, "__dict__", {}).values()), depth - 1)
    return found


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Return a complex tensor as pairs of real numbers, and any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
