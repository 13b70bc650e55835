"""One run of the whole stand-in: what each linear was fed, and where that came from."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from backendmap._compat.dispatch import no_dispatch
from backendmap.model import signature
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.infer.graph import Graph
from backendmap.parallel.infer.proxy_model import ProxyModel, prepare_inputs, remove_hooks_after

# With more elements in its weights, a model's runs save too much for a backward pass to keep it.
_LARGE = 1e9


class StopTrace(BaseException):
    """Ends a run early, past any handler in the model's code."""


@dataclass(eq=False)
class ModuleCall:
    """A call of a module. The nodes are those of autograd, at the time.

    ``arguments`` has those that are not None, with the shape of each that is a tensor.
    """

    name: str
    arguments: dict[str, torch.Size | None]
    nodes: dict[Any, str]
    results: list[Any] = field(default_factory=list)


@dataclass(eq=False)
class LayerCall:
    """A call of a linear or of a norm. ``blind`` if autograd was off, and saw none of it.

    What a linear ``gave`` is a leaf of the graph: zeros, which are added to ``StandIn.output_of``.
    """

    name: str
    fed: torch.Tensor
    gave: torch.Tensor
    stack: tuple[ModuleCall, ...]
    blind: bool

    def call_of(self, owner: str) -> ModuleCall:
        """Return the innermost call of a module around this one."""
        return next(call for call in reversed(self.stack) if call.name == owner)


class Trace:
    """Runs the stand-in. Whatever the model raises comes through.

    Args:
        saves: whether to keep what a backward pass needs. The graph is there in any case.
        until: a linear, and after how many of its calls to stop. Such a run has only its events.

    Attributes:
        linears: the calls of each linear that ran.
        norms: likewise. To autograd they treat each feature alone.
        within: for each call of a module, those of linears inside it.
        lookups: the ids that each embedding was given.
        reached_into: the layers whose parameters were used outside their own forward pass.
        left: the values in the modules' attributes afterwards.
        dropouts: the shape of each mask that was drawn.
        elements: how many the operations read, as a measure of what a run costs.
    """

    def __init__(
        self,
        standin: ProxyModel,
        inputs: dict[str, Any],
        *,
        training: bool = False,
        saves: bool = True,
        until: tuple[str, int] | None = None,
    ) -> None:
        self.standin, self.inputs, self.training = standin, inputs, training
        self.inventory = standin.inventory
        self.linears: dict[str, list[LayerCall]] = {}
        self.norms: dict[str, list[LayerCall]] = {}
        self.within: dict[ModuleCall, list[LayerCall]] = defaultdict(list)
        self.lookups: dict[str, list[torch.Tensor]] = {}
        self.reached_into: set[str] = set()
        self.dropouts: list[torch.Size] = []
        self.elements = 0
        self._stack: list[ModuleCall] = []
        self._holders: dict[int, set[str]] = defaultdict(set)
        self._running, self._saves, self._until = True, saves, until

        with fake_weights.deterministic_cpu(), ExitStack() as stack:
            model = standin.fresh(training=training)
            if not saves:
                stack.enter_context(remove_hooks_after(model))
                stack.enter_context(saved_tensors_hooks(_dropped, _dropped))
            for name, module in model.named_modules():
                self._watch(name, module)
            _let_autograd_see(model)
            given = prepare_inputs(inputs)
            economy = fake_weights.FakeWeightMode(
                standin.hollows, self._on_use, self.dropouts.append
            )
            with suppress(StopTrace), economy:
                self.outputs = signature.output_values(model(**given))
            self._running = False
            if until is None:
                self.left = signature.state_values(model)
                self._read_graph(model)

    def _read_graph(self, model: nn.Module) -> None:
        leaves = {id(p): name for name, p in model.named_parameters()}
        leaves |= {id(e.gave): name for name, events in self.linears.items() for e in events}
        graph = Graph(leaves)
        self.graph = graph
        # For each linear and parameter, the linears that it reaches. None is the model's output.
        self.reaches: dict[str, list[str | None]] = defaultdict(list)
        self.sources: dict[str, list[str]] = {}
        sinks: Iterable[tuple[str | None, list[torch.Tensor]]] = [
            *((name, [e.fed for e in events]) for name, events in self.linears.items()),
            (None, self.outputs),
        ]
        order = {name: index for index, name in enumerate(self.linears)}
        for sink, tensors in sinks:
            found = graph.origins(get_gradient_edge(t).node for t in tensors if t.requires_grad)
            for name in found:
                self.reaches[name].append(sink)
            if sink is not None:
                linears = (name for name in found if self.inventory.is_a(name, "linear"))
                self.sources[sink] = sorted(linears, key=order.__getitem__)

    def with_gradients(self, linear: str) -> Trace:
        """Return this run, or the like, with a backward pass from what ``linear`` was fed."""
        if self._saves:
            return self
        until = linear, len(self.linears[linear])
        return Trace(self.standin, self.inputs, training=self.training, until=until)

    def _watch(self, name: str, module: nn.Module) -> None:
        module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True, prepend=True)
        module.register_forward_hook(self._leave, always_call=True)
        if name in self.inventory.layers:
            for parameter in module.parameters():
                self._holders[fake_weights.storage_address(parameter)].add(name)
        if self.inventory.is_a(name, "linear"):
            vars(module)["forward"] = partial(self._linear, name)
        elif name in self.inventory.norms:
            vars(module)["forward"] = partial(self._norm, name, module.forward)

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        named = signature.bind_arguments(module, args, kwargs)
        nodes = {
            tensor.grad_fn: key
            for key, value in named.items()
            for tensor in signature.tensors_in(value)
            if tensor.grad_fn is not None
        }
        shapes = {
            key: value.shape if isinstance(value, torch.Tensor) and not value.is_nested else None
            for key, value in named.items()
            if value is not None
        }
        self._stack.append(ModuleCall(name, shapes, nodes))
        if self.inventory.is_a(name, "embedding"):
            self.lookups.setdefault(name, []).extend(signature.tensors_in((args, kwargs)))

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        self._stack.pop().results = [tensor.grad_fn for tensor in signature.tensors_in(result)]

    def _on_use(self, tensor: torch.Tensor) -> None:
        address = fake_weights.storage_address(tensor)
        self.elements += 0 if address in self.standin.hollows else tensor.numel()
        holders = self._holders.get(address)
        if holders and not (self._stack and self._stack[-1].name in holders):
            self.reached_into |= holders

    def _linear(self, name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
        (x,) = (*args, *kwargs.values())
        features = self.inventory.layers[name].shape[1]
        if x.shape[-1:] != (features,):
            raise ValueError(f"{name} takes {features} features, and was given {tuple(x.shape)}.")
        self._on_use(x)
        with no_dispatch():
            result = self.standin.output_of(name, x)
            gave = result.new_zeros(()).expand(result.shape).requires_grad_()
            result += gave
            self._note(self.linears, name, x.clone(), gave)
        self.elements += gave.numel()
        if self._running and self._until == (name, len(self.linears[name])):
            raise StopTrace
        return result

    def _norm(self, name: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not isinstance(args[0], torch.Tensor):
            return forward(*args, **kwargs)
        x = args[0].clone()
        result = forward(x.detach().clone())
        if not (isinstance(result, torch.Tensor) and result.shape == x.shape):
            return forward(*args)
        with no_dispatch():
            self._note(self.norms, name, x, result.detach().clone())
        return result + (x - x.detach()).to(result.dtype)

    def _note(self, table: dict[str, list[LayerCall]], name: str, *values: torch.Tensor) -> None:
        # Activation checkpointing calls the layers again when the graph is probed.
        if self._running:
            for value in values:
                self.standin.shelf.keep(value)
            blind = not torch.is_grad_enabled()
            event = LayerCall(name, values[0], values[1], tuple(self._stack), blind)
            table.setdefault(name, []).append(event)
            for call in event.stack if table is self.linears else ():
                self.within[call].append(event)


def run_trace(standin: ProxyModel, inputs: dict[str, Any], *, training: bool = False) -> Trace:
    """Return a run that takes little memory, unless the forward pass has a backward pass in it."""
    if sum(prod(layer.shape) for layer in standin.inventory.layers.values()) > _LARGE:
        with suppress(Exception):
            trace = Trace(standin, inputs, training=training, saves=False)
            _return_free_memory()
            return trace
    return Trace(standin, inputs, training=training)


def _return_free_memory() -> None:
    """glibc keeps the gaps between the graph's nodes, each just too small for a like tensor."""
    with suppress(AttributeError, OSError, TypeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)


def _dropped(_: object) -> Any:
    return None


def _let_autograd_see(model: nn.Module) -> None:
    """Take ``@torch.no_grad()`` or ``@torch.inference_mode()`` off the model's forward pass."""
    forward: Any = type(model).forward
    if getattr(getattr(forward, "__code__", None), "co_name", "") == "decorate_context":
        vars(model).setdefault("forward", partial(forward.__wrapped__, model))
