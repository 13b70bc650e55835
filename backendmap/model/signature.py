"""What goes into a module's call, by name, and what comes out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import nn

from backendmap._compat.pytree import tree_leaves
from backendmap.model.traversal import join_name

_TABLES = frozenset(vars(nn.Module()))


@lru_cache(maxsize=1024)
def _parameters(forward: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return []


def forward_parameters(module: nn.Module) -> list[inspect.Parameter]:
    """Return those of ``forward`` that have a name of their own, without ``self``."""
    found = _parameters(type(module).forward)
    return [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def positional_names(module: nn.Module) -> list[str]:
    return [p.name for p in forward_parameters(module) if p.kind != p.KEYWORD_ONLY]


def name_positional_args(module: nn.Module, args: Sequence[Any]) -> list[tuple[str, Any]]:
    """Return each positional argument with its name, which is "" for one that ``*args`` takes."""
    return list(zip(chain(positional_names(module), repeat("")), args, strict=False))


def bind_arguments(
    module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments that have a name."""
    return {name: value for name, value in name_positional_args(module, args) if name} | kwargs


def get_method(module: nn.Module, name: str) -> Callable[..., Any] | None:
    found = getattr(module, name, None)
    return found if inspect.isroutine(found) or isinstance(found, partial) else None


def enabled_optional_args(module: nn.Module, given: dict[str, Any]) -> list[str]:
    """Return the optional arguments that are switched on: not None or False, as by default."""
    return [
        p.name
        for p in forward_parameters(module)
        if (p.default is None or p.default is False)
        and (value := given.get(p.name)) is not None
        and value is not False
    ]


def tensors_in(value: object) -> list[torch.Tensor]:
    """Return the tensors in a value, which may be a tuple, a dict, a dataclass or a nest."""
    if type(value) is torch.Tensor:
        return [value]
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif isinstance(leaf, dict):
            found += tensors_in(dict(leaf))
        elif hasattr(type(leaf), "__dataclass_fields__"):
            found += tensors_in([_field(leaf, name) for name in leaf.__dataclass_fields__])
    return found


def _field(record: object, name: str) -> object:
    # Past the class's own lookup, with which a config may refuse to answer.
    try:
        return object.__getattribute__(record, name)
    except AttributeError:
        return None


def output_values(value: object, depth: int = 4) -> list[torch.Tensor]:
    """Return the tensors and floats in what a model gives, also inside objects of any class.

    A cache is left out: it holds a rank's own heads, and comes back to the same rank.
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


def state_values(
    model: nn.Module, among: Container[str] | None = None
) -> dict[str, list[torch.Tensor]]:
    """Return the values in each attribute and buffer, where a run may leave a loss or a mean."""
    found = {}
    # Many modules share a value, such as a config.
    known: dict[int, list[torch.Tensor]] = {}
    for path, module in model.named_modules():
        for name, value in (*vars(module).items(), *module._buffers.items()):
            if name in _TABLES or (among is not None and join_name(path, name) not in among):
                continue
            if id(value) not in known:
                known[id(value)] = []
                with suppress(RecursionError):  # A table that contains itself.
                    known[id(value)] = output_values(value, depth=0)
            if known[id(value)]:
                found[join_name(path, name)] = known[id(value)]
    return found
