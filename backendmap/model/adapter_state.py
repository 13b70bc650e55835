"""What an adapter leaves on a layer: further parameters, whose term is added to its output.

The layer keeps its class and its own parameters, so each backend goes on treating it as before.
Pickled models name ``Record`` and its fields; see ``_compat/pickles.py`` before you rename them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from backendmap.distributed.process_group import Group

_RECORD = "_backendmap_adapted"


@dataclass(frozen=True)
class FeatureShard:
    """The features of a split linear that this rank computes with.

    Attributes:
        is_row: whether they are input features, or else output features.
        select: cuts them out of a whole tensor, along a dimension.
        first: the number of the first of them.
        size: how many there are on all ranks together.
    """

    group: Group
    is_row: bool
    select: Callable[[torch.Tensor, int], torch.Tensor]
    first: int
    size: int


class Adapter(ABC):
    """``names`` are its parameters on the layer. Tensor parallelism leaves them whole."""

    names: tuple[str, ...]

    @property
    def scale(self) -> float | None:
        """The factor of its term, if it has one that its parameters do not show."""
        return None

    @abstractmethod
    def delta(self, layer: Any, x: torch.Tensor, share: FeatureShard | None) -> torch.Tensor:
        """With a share, ``x`` has entered its group; return this rank's features or summand."""


@dataclass
class AdapterState:
    """All that adapters have done to one layer.

    Attributes:
        shape: that of the logical weight, if there are additions.
        flags: what ``requires_grad`` was before.
        originals: the earlier values of the layer's own tensors that now belong to an adapter.
    """

    additions: dict[str, Adapter] = field(default_factory=dict)
    shape: tuple[int, int] = (0, 0)
    flags: dict[str, bool] = field(default_factory=dict)
    originals: dict[str, torch.Tensor] = field(default_factory=dict)
    hooks: list[Any] = field(default_factory=list)
    # For a layer that its own framework splits, once a call has shown that.
    share: FeatureShard | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "share": None}


def get_adapter_state(layer: nn.Module) -> AdapterState | None:
    return vars(layer).get(_RECORD)


def ensure_adapter_state(layer: nn.Module) -> AdapterState:
    return vars(layer).setdefault(_RECORD, AdapterState())


def adapter_parameter_names(layer: nn.Module) -> list[str]:
    found = vars(layer).get(_RECORD)
    return [] if found is None else [n for each in found.additions.values() for n in each.names]


def base_bias(layer: nn.Module) -> torch.Tensor | None:
    return None if "bias" in adapter_parameter_names(layer) else getattr(layer, "bias", None)


def add_adapter_deltas(
    layer: nn.Module, x: torch.Tensor, output: torch.Tensor, share: FeatureShard | None
) -> torch.Tensor:
    for addition in ensure_adapter_state(layer).additions.values():
        output = (output + addition.delta(layer, x, share)).to(output.dtype)
    return output


def remove_parameter(layer: nn.Module, name: str) -> Any:
    """Remove an added parameter, and return it."""
    parameter = layer._parameters.get(name)
    if name == "bias":
        layer._parameters[name] = None
    else:
        del layer._parameters[name]
    return parameter


def add_parameter(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
    # A layer without a bias may have None as an ordinary attribute, which would hide this.
    vars(layer).pop(name, None)
    layer._parameters[name] = parameter


def drop_adapter_state(layer: nn.Module) -> None:
    """Drop the record and the hooks, and leave the parameters."""
    for hook in vars(layer).pop(_RECORD, AdapterState()).hooks:
        hook.remove()


def strip_adapters(layer: nn.Module) -> None:
    """Make a copy of a layer what it was without adapters."""
    for name in adapter_parameter_names(layer):
        remove_parameter(layer, name)
    drop_adapter_state(layer)


@contextmanager
def adapters_detached(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Hide the additions while the layers get other classes and parameters."""
    held = [
        (
            layer,
            {name: remove_parameter(layer, name) for name in adapter_parameter_names(layer)},
            vars(layer).pop(_RECORD),
        )
        for layer in list(layers)
        if _RECORD in vars(layer)
    ]
    try:
        yield
    finally:
        for layer, parameters, found in held:
            vars(layer)[_RECORD], found.share = found, None
            for name, parameter in parameters.items():
                add_parameter(layer, name, parameter)
