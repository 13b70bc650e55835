"""The arguments of a module's call, by name."""

from __future__ import annotations

import inspect
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


@lru_cache(maxsize=1024)
def _parameters(forward: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return []


def parameters(module: nn.Module) -> list[inspect.Parameter]:
    """Return those of ``forward`` that have a name of their own, without ``self``."""
    found = _parameters(type(module).forward)
    return [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def positional_names(module: nn.Module) -> list[str]:
    return [p.name for p in parameters(module) if p.kind != p.KEYWORD_ONLY]


def tensors_in(value: object) -> list[torch.Tensor]:
    """Return the tensors in a value, which may be a tuple, a dict, a dataclass or a nest."""
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif isinstance(leaf, dict):
            found += tensors_in(dict(leaf))
        elif hasattr(type(leaf), "__dataclass_fields__"):
            found += tensors_in([getattr(leaf, name, None) for name in leaf.__dataclass_fields__])
    return found
