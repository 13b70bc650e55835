"""A run of a proxy model, as the calls of its layers and the values that flow between them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

from backendmap._compat.autograd import version
from backendmap._compat.dispatch import has_storage, op_schema
from backendmap.core import fqn
from backendmap.model import signature, traversal
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.infer.proxy_model import ProxyModel, prepare_inputs
from backendmap.parallel.infer.side_effects import restoring_shared_state
from backendmap.parallel.pipeline import layers, records
from backendmap.parallel.pipeline.placeholders import takes_only_metadata

CPU = torch.device("cpu")
_serials = count()
_MODULE_STATE = frozenset(vars(nn.Module()))


class CallId(NamedTuple):
    """A call of a layer: the layer's name, and how often the pass has called it before."""

    layer: str
    number: int


# Stands for the end of the model's ``forward``, whose output is this call's input.
END = CallId("", 0)


@dataclass(eq=False)
class Value:
    """A tensor that depends on a weight. It is a weight, comes from a call, or has ``parents``.

    Attributes:
        position: how many calls had begun when it was made.
        weight: the name of the weight that it is.
        path: its path in the record of the last of those calls. "" if the layer has made it, and
            no record has it.
    """

    position: int
    parents: tuple[Value, ...] = ()
    weight: str | None = None
    path: str | None = None
    serial: int = field(default_factory=_serials.__next__)


@dataclass
class Call:
    """One traced call of a layer.

    Attributes:
        inputs: its arguments that depend on a weight, by path.
        others: the values that it takes in other ways: weights, and what a side channel brings.
        flops: those of its products, and of the containers' code up to the next call.
        numel: the number of elements of the weights that the same code uses, or that the layer has.
        outputs: a copy of each tensor of its record, by path.
        reads: values from before this call that every stage from here on needs.
    """

    id: CallId
    inputs: dict[str, Value]
    reads: list[Value]
    others: set[Value] = field(default_factory=set)
    flops: int = 0
    numel: int = 0
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)


@dataclass
class PipelineTrace:
    """One run of the proxy.

    Attributes:
        calls: in order. The last is `END`.
        attributes: for each layer, those that its calls have changed.
        buffers: the containers' buffers that the run has changed, each with the positions of its
            first use and of its last change.
        state: likewise, the containers' buffers and attributes that each call reads and then
            changes, for the next.
        norms: the `hidden_norms` of the layers' operations.
    """

    proxy: ProxyModel
    inputs: dict[str, Any]
    training: bool
    calls: list[Call] = field(default_factory=list)
    attributes: dict[str, dict[str, set[str]]] = field(default_factory=dict)
    buffers: dict[str, tuple[int, int]] = field(default_factory=dict)
    state: dict[str, tuple[int, int]] = field(default_factory=dict)
    norms: list[float] = field(default_factory=list)


def run_trace(proxy: ProxyModel, inputs: dict[str, Any], *, training: bool) -> PipelineTrace:
    """Run the proxy on small inputs, and return the trace. Raises what the model raises."""
    trace = PipelineTrace(proxy, inputs, training)
    with fake_weights.deterministic_cpu(), restoring_shared_state(proxy):
        model = proxy.clone_template(training=training)
        containers = layers.find_containers(model)
        before = {(n, k): _Contents(m, k) for n, m in containers.items() for k in _own_keys(m)}
        _Tracer(trace, model).run()
        changed = [
            (name, key)
            for name, module in containers.items()
            for key in _own_keys(module)
            if (name, key) not in before or before[name, key].has_changed()
        ]
        if changed or trace.buffers:
            # Only a second call tells state from a table that the first one has cached.
            again = PipelineTrace(proxy, inputs, training)
            with suppress(Exception):
                _Tracer(again, model, changed).run()
                trace.state = again.state | again.buffers
    return trace


def _own_keys(module: nn.Module) -> list[str]:
    return [key for key in vars(module) if key not in _MODULE_STATE]


class _Contents:
    """All that is nested in an attribute."""

    def __init__(self, module: nn.Module, key: str) -> None:
        self._module, self._key = module, key
        self.items, self._versions = self._read()

    def _read(self) -> tuple[list[Any], list[int]]:
        items = [item for _, item in records.walk(vars(self._module).get(self._key), "")]
        return items, list(map(records.get_version, items))

    def has_changed(self) -> bool:
        """Whether it has, since it was last asked."""
        items, versions = self.items, self._versions
        self.items, self._versions = self._read()
        return versions != self._versions or not all(map(_is_same, items, self.items))


def _is_same(one: object, other: object) -> bool:
    is_equal = isinstance(one, int | float | str) and type(one) is type(other) and one == other
    return is_equal or one is other


def hidden_norms(proxy: ProxyModel, func: Any, tensors: list[torch.Tensor]) -> list[float]:
    """Return the norms of what meets a large fake weight, whose product shows nothing of it."""
    others = [t for t in tensors if fake_weights.storage_address(t) not in proxy.fake_weights]
    if func.is_view or len(others) == len(tensors):
        return []
    return [float(each.norm()) for each in others if each.is_floating_point()]


def find_placed_weights(model: nn.Module) -> list[list[str]]:
    """Return the names of each tensor that only some stages hold: all but containers' buffers."""
    containers = layers.find_containers(model).values()
    refs = [r for r in layers.weight_refs(model) if r.is_parameter or r.layer not in containers]
    return [[ref.path for ref in tied] for tied in traversal.refs_by_tensor(refs).values()]


class _Tracer:
    """Fills in a trace. ``watched`` has containers' names, each with one of its attributes."""

    def __init__(
        self, trace: PipelineTrace, model: nn.Module, watched: Iterable[tuple[str, str]] = ()
    ) -> None:
        self._trace, self._model = trace, model
        self._values, self._counts = WeakIdKeyDictionary(), Counter[str]()
        # By storage: the value that it was made with, and the last that was written to it.
        self._made: WeakKeyDictionary[Any, Value] = WeakKeyDictionary()
        self._written: WeakKeyDictionary[Any, Value] = WeakKeyDictionary()
        self._inside: Value | None = None
        self._reads: list[Value] = []
        self._weights: dict[str, Value] = {}
        self._numels: dict[Value, int] = {}
        self._used: list[set[Value]] = [set()]
        for names in find_placed_weights(model):
            tensor, value = traversal.get_ref(model, names[0]).raw, Value(0, weight=names[0])
            self._set(tensor, value, is_new=True)
            self._weights |= dict.fromkeys(names, value)
            self._numels[value] = tensor.numel()
        containers = layers.find_containers(model)
        self._buffers = [r for pair in containers.items() for r in traversal.own_buffers(*pair)]
        self._states = {ref: (ref.raw, version(ref.raw)) for ref in self._buffers}
        self._buffer_names = {id(ref.raw): ref.path for ref in self._buffers}
        self._first_uses: dict[str, int] = {}
        self._contents: dict[str, _Contents] = {}
        self._kept: list[torch.Tensor] = []  # Alive, so that their ids stay theirs.
        for name, key in watched:
            path = traversal.join_name(name, key)
            contents = self._contents[path] = _Contents(containers[name], key)
            self._kept += (tensors := list(filter(torch.is_tensor, contents.items)))
            self._buffer_names |= dict.fromkeys(map(id, tensors), path)
            if not tensors:
                self._watch(containers[name], key, path)
        owners = {
            name for weight in self._weights for name in fqn.with_parents(weight)
        } - containers.keys()
        self._modules = {name: m for name, m in model.named_modules() if name in owners}

    def _watch(self, module: nn.Module, key: str, path: str) -> None:
        """Note where an attribute without tensors is first read, if it is set afterwards."""
        calls, reads = self._trace.calls, list[int]()

        def read(module: nn.Module) -> Any:
            reads.append(len(calls))
            return vars(module)[key]

        def write(module: nn.Module, value: Any) -> None:
            if reads and not _is_same(vars(module)[key], value):
                self._trace.state[path] = reads[0], len(calls)
            vars(module)[key] = value
            delattr(cls, key)

        # A property that the class has already stays in charge.
        if not hasattr(getattr(base := type(module), key, None), "__set__"):
            names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
            cls = type(base.__name__, (base,), {key: property(read, write), **names})
            object.__setattr__(module, "__class__", cls)

    def run(self) -> None:
        inputs = prepare_inputs(self._trace.inputs)
        with (
            torch.no_grad(),
            layers.intercepted(self._modules, self._call),
            fake_weights.FakeWeightMode(self._trace.proxy.fake_weights, self._on_op),
        ):
            output = self._model(**inputs)
            end = self._begin(END, records.name_inputs((output,), {}))
            end.outputs = _copy(dict(enumerate(signature.tensors_in(output))))
        self._used[1] |= self._used[0]
        for call, used in zip(self._trace.calls, self._used[1:], strict=True):
            call.numel = sum(self._numels.get(value, 0) for value in used)

    def _begin(self, call_id: CallId, inputs: dict[str, Any]) -> Call:
        position = len(self._trace.calls)
        for ref in self._buffers:
            tensor, before = self._states[ref]
            if ref.raw is not tensor or version(tensor) != before:
                self._states[ref] = ref.raw, version(ref.raw)
                self._trace.buffers[ref.path] = self._first_uses.get(ref.path, position), position
                self._reads += filter(None, [self._get(ref.raw)])
        for path, contents in self._contents.items():
            if contents.has_changed() and path in self._first_uses:
                self._trace.state[path] = self._first_uses[path], position
        found = {p: self._get(v) for p, v in inputs.items() if isinstance(v, torch.Tensor)}
        call = Call(call_id, {path: value for path, value in found.items() if value}, self._reads)
        self._trace.calls.append(call)
        self._used.append(set())
        self._reads = []
        return call

    def _call(self, name: str, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._inside is not None:
            return run(*args, **kwargs)
        layer, inputs = self._modules[name], records.name_inputs(args, kwargs)
        call = self._begin(CallId(name, self._counts[name]), inputs)
        self._counts[name] += 1
        position = len(self._trace.calls)
        own = (traversal.join_name(name, ref.path) for ref in layers.weight_refs(layer))
        call.others |= {self._weights[path] for path in own if path in self._weights}
        self._inside = Value(position, path="")
        try:
            watched = _AnyAttributes(layer)
            recorder = records.Recorder(layer, inputs, watched, CPU)
            output = run(*args, **kwargs)
            watched.add_new()
            record, tensors = recorder.finish(output)
            call.outputs = _copy(tensors)
        finally:
            self._inside = None
        self._used[position] |= call.others
        for path, tensor in tensors.items():
            if path.startswith(records.ATTRIBUTE) and self._get(tensor) is None:
                del call.outputs[path]  # Such as a cached table, which each stage makes itself.
            else:
                self._set(tensor, Value(position, path=path))
        self._note_attributes(name, watched, record, call.outputs)
        return output

    def _note_attributes(
        self, name: str, watched: _AnyAttributes, record: Any, paths: Iterable[str]
    ) -> None:
        """Keep those that have got a result of the layer's, or a Python number."""
        changed = [*paths]
        for path, _, items in record["changes"]:
            changed += [f"{path}.{key}" for key, item in items if not isinstance(item, dict)]
        changed = [path for path in changed if path.startswith(records.ATTRIBUTE)]
        found: dict[str, set[str]] = defaultdict(set)
        for relative, keys in watched.items() if changed else ():
            for key in keys:
                own = f"{records.ATTRIBUTE}.{relative}.{key}"
                if any(fqn.is_within(path, own) for path in changed):
                    found[relative].add(key)
        merge_attributes(self._trace.attributes, {name: found})

    def _get(self, tensor: torch.Tensor) -> Value | None:
        storage = tensor.untyped_storage() if has_storage(tensor) else None
        value = self._values.get(tensor)
        if storage is not None:
            value, write = value or self._made.get(storage), self._written.get(storage)
            if write is not None and (value is None or write.serial > value.serial):
                parents = tuple(filter(None, (value, write)))
                value = self._values[tensor] = Value(write.position, parents)
        return value

    def _set(self, tensor: torch.Tensor, value: Value, *, is_new: bool = False) -> None:
        self._values[tensor] = value
        if is_new and has_storage(tensor):
            self._made.setdefault(tensor.untyped_storage(), value)

    def _on_op(
        self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor], result: Any
    ) -> None:
        calls = self._trace.calls
        for name in filter(None, (self._buffer_names.get(id(tensor)) for tensor in tensors)):
            self._first_uses.setdefault(name, len(calls))
        if calls and (formula := flop_registry.get(func.overloadpacket)):
            calls[-1].flops += formula(*args, **kwargs, out_val=result)
        if self._inside is not None:
            self._trace.norms += hidden_norms(self._trace.proxy, func, tensors)
        parents = tuple(filter(None, map(self._get, tensors)))
        if not parents or takes_only_metadata(func.overloadpacket.__name__):
            return
        if (value := self._inside) is not None:
            given = calls[-1].inputs.values()
            calls[-1].others.update(p for p in parents if p is not value and p not in given)
        else:
            value = Value(len(calls), parents)
            self._used[-1].update(parents)
            self._reads += filter(None, map(self._get, _read_operands(func, tensors)))
        results = fake_weights.tensor_arguments([result])
        for tensor in results:
            self._set(tensor, value, is_new=True)
        for tensor in results if op_schema(func).is_mutable else ():
            if has_storage(tensor) and any(tensor is each for each in tensors):
                self._written[tensor.untyped_storage()] = value


class _AnyAttributes(dict[str, set[str]]):
    """All attributes of a layer and its submodules, but torch's own."""

    def __init__(self, layer: nn.Module) -> None:
        self._modules = dict(layer.named_modules())
        super().__init__({name: set() for name in self._modules})
        self.add_new()

    def add_new(self) -> None:
        for name, module in self._modules.items():
            self[name] |= vars(module).keys() - _MODULE_STATE


def merge_attributes(into: dict[str, dict[str, set[str]]], more: dict[str, Any]) -> None:
    """Add the layers' attributes in ``more`` to those in ``into``."""
    for name, by_module in more.items():
        for relative, keys in by_module.items():
            into.setdefault(name, {}).setdefault(relative, set()).update(keys)


def _read_operands(func: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the operands whose values reach Python, or decide the shape of the result."""
    if func is torch.ops.aten.index.Tensor:
        return [index for index in tensors[1:] if index.dtype == torch.bool]
    tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    return tensors if any(tag in func.tags for tag in tags) else []


def _copy(tensors: dict[Any, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {str(path): tensor.detach().clone() for path, tensor in tensors.items()}
