"""Tracing the unsharded proxy model: the input of each linear, and where that came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from backendmap._compat.dispatch import no_dispatch, no_torch_function
from backendmap._compat.frames import has_context_decorator
from backendmap._compat.malloc import trim_heap
from backendmap._compat.pytree import tree_leaves, tree_map_only
from backendmap.model import signature
from backendmap.model.traversal import join_name
from backendmap.parallel.infer import fake_weights, op_log
from backendmap.parallel.infer.graph import Graph
from backendmap.parallel.infer.kept_values import KeptValues
from backendmap.parallel.infer.op_log import Event, OpLog, View
from backendmap.parallel.infer.proxy_model import ProxyModel, prepare_inputs, remove_hooks_after
from backendmap.parallel.infer.repeats import Groups, LayerSkipper
from backendmap.parallel.infer.result_memory import ResultMemory
from backendmap.parallel.tensor.model_info import tensor_attributes

# With more elements in its weights, a model's runs save too much for a backward pass to keep it.
_LARGE = 1e9
# The heap is trimmed each time that a run's linears have returned this many more elements: glibc
# keeps the gaps between the graph's nodes, each just too small to reuse.
_TRIM_ELEMENTS = 1 << 24


class StopTrace(BaseException):
    """Ends a trace early, past any exception handler in the model's code."""


@dataclass(eq=False)
class ModuleCall:
    """One call of a module.

    Attributes:
        arguments: the arguments that are not None, with the shape of each that is a tensor.
        nodes: the autograd node of each tensor argument at the call, with the argument's name.
        ops: the positions of its operations in the trace's log.
        results: the autograd nodes of the outputs.
        inputs: where the tensor arguments are, for one of the proxy's ``expert_owners``. Likewise
            ``outputs``.
        values: a copy of its arguments, if those and its result are just tensors and numbers.
    """

    name: str
    arguments: dict[str, torch.Size | None]
    nodes: dict[Any, str]
    ops: range
    results: list[Any] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    values: dict[str, Any] | None = None


@dataclass(eq=False)
class LayerCall:
    """One call of a linear or of a norm. ``no_grad`` if autograd was off, and recorded nothing.

    A linear's ``output`` is a leaf of the graph: zeros, which are added to the result of
    ``ProxyModel.make_output``. ``position`` is that of the call in the trace's log.
    """

    name: str
    input: torch.Tensor
    output: torch.Tensor
    stack: tuple[ModuleCall, ...]
    no_grad: bool
    position: int

    def enclosing_call(self, owner: str) -> ModuleCall:
        """Return the innermost call of the module ``owner`` around this call."""
        return next(call for call in reversed(self.stack) if call.name == owner)


class Trace:
    """One recorded forward pass of the proxy model. Whatever the model raises propagates.

    Args:
        saves: whether to save the tensors for a backward pass. The graph is built in any case.
        until: after how many calls of linears to stop. Such a trace has only its layer calls.
        groups: the layers that are skipped if they repeat an earlier one.
        keeps_values: whether layer calls keep their values, or just their shapes and graph.

    Attributes:
        skipped: for each layer that was skipped, the one that stands in for it.
        linears: the calls of each linear that ran.
        norms: the calls of each norm that ran. To autograd, a norm is elementwise.
        calls: each call of a module.
        calls_of: the same, by the module's name.
        within: for each call of a module, the calls of linears inside it.
        embedding_ids: the ids that each embedding was given.
        read_directly: the layers whose parameters were used outside their own forward pass.
        log: all operations.
        tensors: the place in the log of each parameter, buffer and tensor attribute.
        storages: the storage of each of those, also of the large ones that ``tensors`` lacks.
        kept: where the model keeps values after the pass.
        draws: the shape of each tensor of random numbers.
        constants: each result of ``fake_weights.python_constants``.
        elements: how many elements the operations read, as a measure of what a run costs.
    """

    def __init__(
        self,
        proxy: ProxyModel,
        inputs: dict[str, Any],
        *,
        training: bool = False,
        saves: bool = True,
        until: int | None = None,
        groups: Groups | None = None,
        keeps_values: bool = True,
    ) -> None:
        self.proxy, self.inputs, self.training = proxy, inputs, training
        self.model_info, self.groups = proxy.model_info, groups or {}
        self.linears: dict[str, list[LayerCall]] = {}
        self.norms: dict[str, list[LayerCall]] = {}
        self.calls: list[ModuleCall] = []
        self.calls_of: dict[str, list[ModuleCall]] = {}
        self.storages: dict[str, int] = {}
        self.within: dict[ModuleCall, list[LayerCall]] = defaultdict(list)
        self.embedding_ids: dict[str, list[torch.Tensor]] = {}
        self.read_directly: set[str] = set()
        self.log = OpLog(proxy, saves=saves)
        self.draws: list[torch.Size] = []
        self.constants: set[object] = set()
        self.elements = self._untrimmed = 0
        self._stack: list[ModuleCall] = []
        self._layers_by_address: dict[int, set[str]] = defaultdict(set)
        self._running, self._saves, self._until = True, saves, until
        self._keeps_values, self._linear_calls = keeps_values, 0
        self._memory = None if saves or keeps_values else ResultMemory()
        self._with_gradients: Trace | None = None
        self._with_values: Trace | None = None

        with fake_weights.deterministic_cpu(), ExitStack() as stack:
            model = proxy.clone_template(training=training)
            if not saves:
                stack.enter_context(remove_hooks_after(model))
            modules = dict(model.named_modules())
            for name, module in modules.items():
                self._hook_module(name, module)
            self.skipped = LayerSkipper(modules, self.groups).skipped
            _remove_no_grad_decorator(model)
            given = prepare_inputs(inputs)
            self.tensors = self._log_sources(model, given)
            fake_mode = fake_weights.FakeWeightMode(proxy.fake_weights, self._on_op, self._memory)
            with suppress(StopTrace), self.log.recording(), fake_mode:
                output = model(**given)
            self._running = False
            if until is None:
                self.outputs = signature.output_values(output)
                self.kept = KeptValues(self.log, model, given, output)
                self._read_graph(model)

    def _log_sources(self, model: nn.Module, inputs: dict[str, Any]) -> dict[str, View]:
        """Tell the log of the inputs and weights. Return the latter, unless their rows overlap."""
        named = {
            join_name(path, name): tensor
            for path, module in model.named_modules(remove_duplicate=False)
            for table in (module._parameters, module._buffers, dict(tensor_attributes(module)))
            for name, tensor in table.items()
            if tensor is not None and op_log.is_dense(tensor)
        }
        self.storages = {name: self.log.view(tensor).storage for name, tensor in named.items()}
        given = signature.tensors_in(inputs)
        self.log.set_source(given, op_log.INPUTS)
        # Unlike masks and ids, features may have any value.
        features = (tensor for tensor in given if tensor.requires_grad)
        self.log.set_source(features, op_log.INPUTS | op_log.WEIGHTS)
        self.log.set_source(named.values(), op_log.WEIGHTS)
        tested = (
            t for name, t in named.items() if name.rpartition(".")[2] in self.proxy.conditions
        )
        counters = (tensor for tensor in tested if not tensor.is_floating_point())
        self.log.set_source(counters, op_log.WEIGHTS | op_log.COUNTERS)
        return {
            name: self.log.view(tensor)
            for name, tensor in named.items()
            if fake_weights.storage_address(tensor) not in self.proxy.fake_weights
        }

    def _read_graph(self, model: nn.Module) -> None:
        leaves = {id(p): name for name, p in model.named_parameters()}
        leaves |= {
            id(e.output): name for name, layer_calls in self.linears.items() for e in layer_calls
        }
        graph = self.graph = Graph(leaves)
        # For each linear and parameter, the linears that it reaches. None is the model's output.
        self.reaches: dict[str, list[str | None]] = defaultdict(list)
        self.sources: dict[str, list[str]] = {}
        sinks: Iterable[tuple[str | None, list[torch.Tensor]]] = [
            *((name, [e.input for e in layer_calls]) for name, layer_calls in self.linears.items()),
            (None, self.outputs),
        ]
        order = {name: index for index, name in enumerate(self.linears)}
        for sink, tensors in sinks:
            found = graph.origins(get_gradient_edge(t).node for t in tensors if t.requires_grad)
            for name in found:
                self.reaches[name].append(sink)
            if sink is not None:
                linears = (name for name in found if self.model_info.is_a(name, "linear"))
                self.sources[sink] = sorted(linears, key=order.__getitem__)

    @property
    def with_values(self) -> Trace:
        """This trace; if it keeps no values, one of the same run that does, and may skip layers."""
        return self._with_values or self

    @with_values.setter
    def with_values(self, trace: Trace) -> None:
        self._with_values = trace

    @property
    def in_full(self) -> Trace:
        """This trace, or one of the same run, that has the values of all layers."""
        return self._retraced if self.with_values.skipped else self.with_values

    @cached_property
    def _retraced(self) -> Trace:
        return run_trace(self.proxy, self.inputs, training=self.training)

    def with_gradients(self, linear: str) -> Trace:
        """Return this trace, or another one, that allows a backward pass from a linear's input."""
        if self._saves:
            return self
        last = self.linears[linear][-1].position
        needed = sum(each.position <= last for calls in self.linears.values() for each in calls)
        if self._with_gradients is None or self._with_gradients._linear_calls < needed:
            self._with_gradients = None
            # Twice as far, so that all such traces together run each layer a few times at most.
            self._with_gradients = Trace(
                self.proxy,
                self.inputs,
                training=self.training,
                until=2 * needed,
                groups=self.groups,
            )
        return self._with_gradients

    def _hook_module(self, name: str, module: nn.Module) -> None:
        module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True, prepend=True)
        module.register_forward_hook(self._leave, always_call=True)
        if name in self.model_info.layers or isinstance(module, nn.MultiheadAttention):
            for parameter in module.parameters(recurse=False):
                self._layers_by_address[fake_weights.storage_address(parameter)].add(name)
        if self.model_info.is_a(name, "linear"):
            vars(module)["forward"] = partial(self._linear, name)
        elif name in self.model_info.norms:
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
        self._stack.append(call := ModuleCall(name, shapes, nodes, range(len(self.log.ops), 0)))
        if name in self.proxy.expert_owners:
            with no_torch_function(), no_dispatch():
                call.inputs = self.log.views(signature.tensors_in((args, kwargs)))
                if _is_plain(named) and len(named) == len(args) + len(kwargs):
                    call.values = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), named)
        if self.model_info.is_a(name, "embedding"):
            self.embedding_ids.setdefault(name, []).extend(signature.tensors_in((args, kwargs)))

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        call = self._stack.pop()
        call.results = [tensor.grad_fn for tensor in signature.tensors_in(result)]
        call.ops = range(call.ops.start, len(self.log.ops))
        if call.name in self.proxy.expert_owners:
            with no_torch_function(), no_dispatch():
                call.outputs = self.log.views(signature.tensors_in(result))
            call.values = call.values if _is_plain(result) else None
        if self._running:
            self.calls.append(call)
            self.calls_of.setdefault(call.name, []).append(call)

    def _on_op(
        self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor], result: Any
    ) -> None:
        if not func.__name__.startswith("new_"):
            for tensor in tensors:
                self._on_use(tensor)
        if fake_weights.is_random(func):
            self.draws.append(signature.tensors_in(result)[0].shape)
        self.constants.add(fake_weights.python_constants(func, args, result))
        self.log.add_op(func, args, kwargs, tensors, result)

    def _on_use(self, tensor: torch.Tensor) -> None:
        address = fake_weights.storage_address(tensor)
        self.elements += 0 if address in self.proxy.fake_weights else tensor.numel()
        layers = self._layers_by_address.get(address)
        if layers and not (self._stack and self._stack[-1].name in layers):
            self.read_directly |= layers

    def _linear(self, name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
        (x,) = (*args, *kwargs.values())
        features = self.model_info.layers[name].shape[1]
        if x.shape[-1:] != (features,):
            raise ValueError(f"{name} takes {features} features, and was given {tuple(x.shape)}.")
        with no_torch_function(), no_dispatch():
            self._on_use(x)
            self.log.find_custom_functions([x])
            result = self.proxy.make_output(name, x, memory=self._memory)
            output = result.new_zeros(()).expand(result.shape).requires_grad_()
            result += output
            self._record(self.linears, name, self._copy(x), output)
            self.log.add_event(Event.LAYER, name, [x], [result])
        self.elements += output.numel()
        self._untrimmed += output.numel()
        if self._untrimmed > _TRIM_ELEMENTS:
            self._untrimmed = 0
            trim_heap()
        self._linear_calls += self._running
        if self._running and self._linear_calls == self._until:
            raise StopTrace
        return result

    def _norm(self, name: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not isinstance(args[0], torch.Tensor):
            return forward(*args, **kwargs)
        self.log.find_custom_functions(args)
        with self.log.running_norm(name):
            x = args[0].clone()
            result = forward(x.detach().clone())
            if not (isinstance(result, torch.Tensor) and result.shape == x.shape):
                return forward(*args)
            output = result + (x - x.detach()).to(result.dtype)
        with no_torch_function(), no_dispatch():
            self.log.ignore_kept([x])
            self._record(self.norms, name, x, self._copy(result.detach()))
            if not self._keeps_values:
                # The graph needs this tensor itself.
                x.data = self._copy(x.detach())
            self.log.add_event(Event.LAYER, name, args, [output])
        return output

    def _copy(self, x: torch.Tensor) -> torch.Tensor:
        """Return a tensor that follows ``x`` in the graph, with its values if those are kept."""
        if self._keeps_values or not x.dim():
            return x.clone()
        return x[..., :0].sum().expand(x.shape)

    def _record(self, table: dict[str, list[LayerCall]], name: str, *values: torch.Tensor) -> None:
        # Activation checkpointing calls the layers again when the graph is probed.
        if self._running:
            for value in values if self._keeps_values else ():
                self.proxy.interner.intern(value)
            no_grad = not torch.is_grad_enabled()
            stack, position = tuple(self._stack), len(self.log.ops)
            layer_call = LayerCall(name, values[0], values[1], stack, no_grad, position)
            table.setdefault(name, []).append(layer_call)
            for call in layer_call.stack if table is self.linears else ():
                self.within[call].append(layer_call)


def _is_plain(value: object) -> bool:
    plain = torch.Tensor | int | float | str | torch.dtype | torch.device | None
    return all(isinstance(leaf, plain) for leaf in tree_leaves(value))


def run_trace(
    proxy: ProxyModel,
    inputs: dict[str, Any],
    *,
    training: bool = False,
    groups: Groups | None = None,
    keeps_values: bool = True,
) -> Trace:
    """Return a trace that takes little memory, unless the forward pass runs a backward pass.

    It skips no layer of ``groups`` if the model does not run without them.
    """
    run = partial(Trace, proxy, inputs, training=training, keeps_values=keeps_values)
    if sum(prod(layer.shape) for layer in proxy.model_info.layers.values()) > _LARGE:
        with suppress(Exception):
            trace = run(saves=False, groups=groups)
            trim_heap()
            return trace
    elif groups:
        with suppress(Exception):
            return run(groups=groups)
    return run()


def _remove_no_grad_decorator(model: nn.Module) -> None:
    """Take ``@torch.no_grad()`` or ``@torch.inference_mode()`` off the model's forward pass."""
    forward: Any = type(model).forward
    if has_context_decorator(forward):
        vars(model).setdefault("forward", partial(forward.__wrapped__, model))
