"""The state that adapters leave on a layer: extra parameters, and a delta for its output.

The layer keeps its class and its own parameters, so each backend goes on treating it as before.
Pickled models name ``AdapterState`` and its fields; see ``_compat/pickles.py`` before a rename.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from backendmap.distributed.process_group import Group

_STATE = "_backendmap_adapted"
DEFAULT = "default"


@dataclass(frozen=True)
class FeatureShard:
    """The features of a tensor-parallel linear that this rank computes with.

    Attributes:
        group: the tensor-parallel group.
        is_row: whether they are input features (row-parallel), or else output features.
        select: takes them from a full tensor, along a dimension.
        first: the global index of the first of them.
        size: the global number of features.
    """

    group: Group
    is_row: bool
    select: Callable[[torch.Tensor, int], torch.Tensor]
    first: int
    size: int


class LayerCall(NamedTuple):
    """What a layer has computed without its adapters, for one that rescales it, as DoRA does.

    Attributes:
        output: its output, if that has the form of the adapter's delta.
        bias: the bias that the output includes.
        weight: this rank's shard of the logical weight, if the caller has it.
    """

    output: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    weight: torch.Tensor | None = None


class Adapter(ABC):
    """One adapter on one layer.

    Attributes:
        target: the layer's own parameter that it adapts.
        adapter_name: which of the model's adapters it is a part of.
        order: those of one layer act in this order.
        indices: the ids of the tokens whose rows it replaces, if it does that.
        is_merged: whether it has become a part of the layer, which cannot be disabled.
    """

    target: str = "weight"
    adapter_name: str = DEFAULT
    order: int = 2
    indices: tuple[int, ...] = ()
    is_merged: bool = False

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """Its parameters on the layer. Tensor parallelism leaves them replicated."""

    @property
    @abstractmethod
    def kind(self) -> str:
        """Its key among the layer's adapters."""

    @property
    def suffix(self) -> str:
        """What sets its parameters' names apart from those of the model's other adapters."""
        return "" if self.adapter_name == DEFAULT else f"__{self.adapter_name}"

    @property
    def scale(self) -> float | None:
        """The factor of the delta, if there is one that the parameters do not include."""
        return None

    def target_name(self, layer_name: str) -> str:
        """Return the full name of what it adapts, given its layer's."""
        return f"{layer_name}.{self.target}" if layer_name else self.target

    def adapted_name(self, layer_name: str) -> str:
        """Return the `target_name`, in a form that differs for each of the model's adapters."""
        return self.target_name(layer_name) + self.suffix


class ParameterAdapter(Adapter):
    """An adapter that gives its layer other values for a parameter."""

    @abstractmethod
    def adapt(self, layer: Any) -> torch.Tensor:
        """Collective in backward: return this rank's part of the parameter, adapted."""


Products = list[tuple[torch.Tensor, torch.Tensor]]


class OutputAdapter(Adapter):
    """An adapter that adds to the output of a linear or an embedding."""

    def target_name(self, layer_name: str) -> str:
        return layer_name

    @abstractmethod
    def delta(
        self, layer: Any, x: torch.Tensor, shard: FeatureShard | None, call: LayerCall
    ) -> torch.Tensor:
        """Return what the adapter adds to the layer's output.

        With a ``shard``, ``x`` is already in the tensor-parallel region. The delta is then the
        local output shard for a column-parallel layer, and a partial sum for a row-parallel one.
        """

    @abstractmethod
    def terms(
        self, layer: Any, x: torch.Tensor, shard: FeatureShard | None, weight: torch.Tensor
    ) -> tuple[Products, torch.Tensor | None]:
        """Return a linear's `delta` as a sum of ``linear(input, weight)``, and a bias."""


@dataclass
class AdapterState:
    """All that adapters have done to one layer.

    Attributes:
        additions: the layer's adapters.
        shape: the logical weight's shape, if adapters add to the output.
        flags: each parameter's original ``requires_grad``.
        originals: the earlier values of the layer's own tensors that now belong to an adapter.
        hooks: the handles of the adapters' hooks on the layer.
        active: the name of the model's adapter that computes.
        form: how the backend stores the layer, once an adapter has asked.
        is_disabled: whether the layer computes without its adapters for now.
        switches: when ``active`` and ``is_disabled`` have changed lately.
        shadows: during a call, each adapted parameter's name, the attribute that hid it before, if
            any, and the one that hides it now.
        caller: the thread whose call has set the ``shadows``.
        displaced: during a compiled call, the parameters that those have replaced, and their names.
    """

    additions: dict[str, Adapter] = field(default_factory=dict)
    shape: tuple[int, int] = (0, 0)
    flags: dict[str, bool] = field(default_factory=dict)
    originals: dict[str, torch.Tensor] = field(default_factory=dict)
    hooks: list[Any] = field(default_factory=list)
    # For a layer that its own framework shards, once a call has shown that.
    share: FeatureShard | None = None
    active: str = DEFAULT
    form: tuple[bool, bool, float] | None = None
    is_disabled: bool = False
    switches: Any = None
    shadows: tuple[tuple[str, torch.Tensor | None, torch.Tensor], ...] = ()
    caller: int | None = None
    displaced: tuple[tuple[str, nn.Parameter | None], ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "is_disabled": False} | dict.fromkeys(["share", "switches", "caller"])

    def is_active(self, kind: str) -> bool:
        """Whether the layer computes with its adapter of this kind now."""
        adapter = self.additions[kind]
        return adapter.is_merged or (not self.is_disabled and adapter.adapter_name == self.active)

    def active_adapters(self) -> list[Adapter]:
        """Return the adapters that the layer computes with now, in their order."""
        active = [each for kind, each in self.additions.items() if self.is_active(kind)]
        return sorted(active, key=lambda each: each.order)

    def active_on_output(self) -> list[OutputAdapter]:
        return [each for each in self.active_adapters() if isinstance(each, OutputAdapter)]

    def active_on_parameters(self) -> list[ParameterAdapter]:
        return [each for each in self.active_adapters() if isinstance(each, ParameterAdapter)]


def get_adapter_state(layer: nn.Module) -> AdapterState | None:
    return vars(layer).get(_STATE)


def ensure_adapter_state(layer: nn.Module) -> AdapterState:
    """Return the layer's adapter state, creating it if there is none."""
    if _STATE not in vars(layer):  # torch 2.11 cannot compile setdefault.
        vars(layer)[_STATE] = AdapterState()
    return vars(layer)[_STATE]


def adapter_parameter_names(layer: nn.Module, of: str | None = None) -> list[str]:
    """Return the names of the parameters that adapters have added to the layer, or to ``of``."""
    state = vars(layer).get(_STATE)
    if state is None:
        return []
    return [n for each in state.additions.values() if of in (None, each.target) for n in each.names]


def active_parameter_names(layer: nn.Module) -> list[str]:
    """Return those of `adapter_parameter_names` that belong to the model's active adapter."""
    state = get_adapter_state(layer) or AdapterState()
    adapters = state.additions.values()
    return [
        n
        for each in adapters
        if each.is_merged or each.adapter_name == state.active
        for n in each.names
    ]


def get_target(layer: nn.Module, name: str) -> str | None:
    """Return the name of the weight that an adapter's parameter adapts; None for another tensor."""
    adapters = (get_adapter_state(layer) or AdapterState()).additions.values()
    return next((each.target for each in adapters if name in each.names), None)


def base_bias(layer: nn.Module) -> torch.Tensor | None:
    """Return the layer's own bias; None if it has none, or only one that an adapter added."""
    return None if "bias" in adapter_parameter_names(layer) else getattr(layer, "bias", None)


def add_adapter_deltas(
    layer: nn.Module, x: torch.Tensor, shard: FeatureShard | None, call: LayerCall
) -> torch.Tensor:
    """Return the call's output plus the delta of each of the layer's adapters for ``x``."""
    output = call.output
    assert output is not None
    for adapter in ensure_adapter_state(layer).active_on_output():
        output = (output + adapter.delta(layer, x, shard, call)).to(output.dtype)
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
    """Register an adapter's parameter on a layer, bypassing the layer's ``__setattr__``."""
    # A layer without a bias may have None as an ordinary attribute, which would hide this.
    vars(layer).pop(name, None)
    layer._parameters[name] = parameter


def drop_adapter_state(layer: nn.Module) -> None:
    """Drop the layer's adapter state and hooks, and leave the parameters."""
    for hook in vars(layer).pop(_STATE, AdapterState()).hooks:
        hook.remove()


def adapt_parameters_last(layer: nn.Module) -> None:
    """Move the pre-hook that adds deltas to parameters after the others, as a part of the call."""
    state = get_adapter_state(layer)
    if state and not all(isinstance(each, OutputAdapter) for each in state.additions.values()):
        pre_hook = state.hooks[0]
        pre_hook.hooks_dict_ref().move_to_end(pre_hook.id)


def strip_adapters(layer: nn.Module) -> None:
    """Remove the adapters' parameters, state and hooks from a clone of a layer."""
    for name in adapter_parameter_names(layer):
        remove_parameter(layer, name)
    drop_adapter_state(layer)


@contextmanager
def adapters_detached(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Hide the adapters while the layers' classes and parameters are replaced."""
    detached = [
        (
            layer,
            {name: remove_parameter(layer, name) for name in adapter_parameter_names(layer)},
            vars(layer).pop(_STATE),
        )
        for layer in list(layers)
        if _STATE in vars(layer)
    ]
    try:
        yield
    finally:
        for layer, parameters, state in detached:
            vars(layer)[_STATE], state.share, state.form = state, None, None
            for name, parameter in parameters.items():
                add_parameter(layer, name, parameter)
