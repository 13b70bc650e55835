"""A module's first call in a trace, which a replay can repeat without the layers before it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from backendmap._compat.dispatch import no_dispatch
from backendmap._compat.pytree import tree_map_only
from backendmap.parallel import clone


@dataclass(frozen=True)
class Excerpt:
    """The name of a module, and the positional and keyword arguments of its first call."""

    module: str
    arguments: tuple[tuple[Any, ...], dict[str, Any]]


def copy_arguments(arguments: Any) -> Any:
    """Return a copy of a call's arguments. An object among them shares its tensors with its copy.

    A KV cache has those of all layers.
    """
    with no_dispatch():
        copied = tree_map_only(torch.Tensor, torch.clone, arguments)
    with _SharedTensors():
        return clone.clone_inputs(copied)


class _SharedTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.__deepcopy__ else func(*args, **kwargs or {})
