"""A log of the operations of a trace, and of the memory that each reads and writes.

Unlike autograd's graph, it has what runs under ``no_grad``, on detached values and on integers.
It holds no activation, so those that are still alive after the run are ones that the model keeps.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from backendmap._compat import custom_function
from backendmap._compat.dispatch import has_storage, no_dispatch, no_torch_function, op_schema
from backendmap.model import signature
from backendmap.parallel.context.op_rules import op_name
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.infer.proxy_model import ProxyModel

# Bits for what a storage's values depend on. With none, they are constants of the code.
# ``COUNTERS`` are integer buffers that a condition in the code names.
INPUTS, WEIGHTS, GRADIENTS, COUNTERS = 1, 2, 4, 8
# Stands for the next of an operation's ``inputs`` among its arguments.
TENSOR = object()
# The operations whose indices are logged.
INDEXING = {
    *("index", "index_select", "_unsafe_index"),
    *("index_put", "_index_put_impl", "index_add", "index_copy", "index_fill"),
}

# These read a tensor's memory without an operation.
_READS = {getattr(torch.Tensor, name) for name in ("tolist", "numpy", "__array__", "__dlpack__")}
_CLONE = torch.ops.aten.clone.default


class View(NamedTuple):
    """Where a tensor's elements are. ``storage`` is unique within a log."""

    storage: int
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    itemsize: int


class Event(Enum):
    """An entry of the log that is no ATen operation."""

    # A call of a linear or of a norm. Its argument is the layer's name.
    LAYER = auto()
    # Values go where the log cannot follow. Its argument says where.
    ESCAPE = auto()
    # Python code will get the gradients of the inputs. Its argument names that code.
    BACKWARD = auto()


class Index(NamedTuple):
    """An indexing operation's index. ``is_constant`` if it is the same in any run of this shape."""

    values: torch.Tensor
    is_constant: bool


@dataclass(eq=False, slots=True)
class Op:
    """One entry of the log.

    Attributes:
        func: an ATen operation, or an ``Event``.
        args: the positional arguments, with ``TENSOR`` for each tensor. Likewise ``kwargs``.
        norm: the norm in whose ``forward`` it ran, if any.
        indices: for each input of an operation in ``INDEXING``, its values if they are integers.
        is_branch: whether Python may branch on its result, which depends on weights or buffers.
    """

    func: Any
    args: tuple[Any, ...]
    inputs: list[View]
    outputs: list[View]
    norm: str | None
    kwargs: tuple[tuple[str, Any], ...] = ()
    indices: Sequence[Index | None] = ()
    is_branch: bool = False


@dataclass(eq=False)
class _Backward:
    """A custom backward pass or a tensor's hook. ``outputs`` has the position of each input."""

    run: Callable[..., object]
    make_gradients: Callable[[], list[torch.Tensor]]
    outputs: list[int] = field(default_factory=list)


class OpLog:
    """The operations that run while it is ``recording``.

    Args:
        saves: whether to keep the tensors that autograd saves for a backward pass.

    Attributes:
        readers: for each storage, the positions in ``ops`` of those that read it.
        schedule_reads: the positions of the branches on weights or buffers alone.
        kept: the storages that outlive the run, other than in autograd's graph or in the trace.
    """

    def __init__(self, proxy: ProxyModel, *, saves: bool) -> None:
        self.ops: list[Op] = []
        self.readers: dict[int, list[int]] = defaultdict(list)
        self.schedule_reads: list[int] = []
        self.kept: set[int] = set()
        self._norm: str | None = None
        self._weights, self._saves, self._in_backward = proxy.fake_weights, saves, False
        self._interner = proxy.interner
        # While a weak reference lasts, no other storage gets its number.
        self._storages: dict[int, StorageWeakRef] = {}
        self._sources: dict[int, int] = {}
        self._written: set[int] = set()
        self._ignored: set[int] = set()
        self._nodes: dict[Any, int] = {}
        self._backwards: dict[int, _Backward] = {}

    def view(self, tensor: torch.Tensor) -> View:
        """Return where a tensor's elements are. It must be ``is_dense``."""
        reference = StorageWeakRef(tensor.untyped_storage())
        self._storages.setdefault(reference.cdata, reference)
        offset = int(tensor.storage_offset())
        return View(reference.cdata, tensor.shape, tensor.stride(), offset, tensor.itemsize)

    def views(self, tensors: Iterable[torch.Tensor]) -> list[View]:
        return [self.view(tensor) for tensor in tensors if is_dense(tensor)]

    def set_source(self, tensors: Iterable[torch.Tensor], source: int) -> None:
        """Note that these tensors hold ``INPUTS``, ``WEIGHTS`` or another source."""
        self._sources.update((view.storage, source) for view in self.views(tensors))

    def depends_on_weights(self, tensor: torch.Tensor) -> bool:
        return any(self._sources.get(view.storage, 0) & WEIGHTS for view in self.views([tensor]))

    def ignore_kept(self, tensors: Iterable[torch.Tensor]) -> None:
        """Leave these tensors out of ``kept``."""
        self._ignored.update(view.storage for view in self.views(tensors))

    @contextmanager
    def running_norm(self, name: str | None) -> Iterator[None]:
        """Log the body's operations as those of this norm."""
        outer, self._norm = self._norm, name
        try:
            yield
        finally:
            self._norm = outer

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Log what no dispatch mode sees, and at the end find what is ``kept``."""
        collects = gc.isenabled()
        # So all garbage of the run is in the youngest generation, which is quick to collect.
        gc.disable()
        try:
            with _PythonCalls(self), saved_tensors_hooks(self._pack, self._unpack):
                yield
            gc.collect(0)
        finally:
            if collects:
                gc.enable()
        for node in self._nodes:
            self.ignore_kept(signature.tensors_in(vars(node)))
        self.kept |= {
            storage
            for storage in self._written - self._ignored
            if not self._storages[storage].expired()
            and (not self._in_backward or self._sources[storage] & GRADIENTS)
        }

    def add_op(
        self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor], result: Any
    ) -> None:
        """Log an ATen operation. ``tensors`` are those among its arguments, in order."""
        if not _touches_values(func):
            return
        results = result if isinstance(result, tuple | list) else [result]
        if result is None or not all(isinstance(each, torch.Tensor | None) for each in results):
            self._add_read(tensors, op_name(func))
            return
        results = [each for each in results if each is not None]
        if not all(map(is_dense, (*tensors, *results))):
            self.add_event(Event.ESCAPE, "a tensor that is not dense", tensors)
            return
        keywords = tuple((name, _without_tensors(value)) for name, value in kwargs.items())
        inputs, outputs = list(map(self.view, tensors)), list(map(self.view, results))
        op = Op(func, tuple(map(_without_tensors, args)), inputs, outputs, self._norm, keywords)
        if op_name(func) in INDEXING:
            op.indices = [
                None
                if tensor.is_floating_point() or position == 0
                else Index(tensor.clone(), not self._sources.get(view.storage))
                for position, (tensor, view) in enumerate(zip(tensors, inputs, strict=True))
            ]
        self._append(op, INPUTS if fake_weights.is_random(func) else 0)

    def add_event(
        self,
        event: Event,
        argument: str,
        inputs: Iterable[torch.Tensor],
        outputs: Iterable[torch.Tensor] = (),
    ) -> Op:
        op = Op(event, (argument,), self.views(inputs), self.views(outputs), self._norm)
        self._append(op, WEIGHTS)
        return op

    def _append(self, op: Op, sources: int = 0) -> None:
        for view in op.inputs:
            self.readers[view.storage].append(len(self.ops))
            sources |= self._sources.get(view.storage, 0)
        for view in op.outputs:
            self._sources[view.storage] = sources | self._sources.get(view.storage, 0)
            # A new empty tensor holds nothing. torch 2.11's activation checkpoints keep some.
            if op.inputs or 0 not in view.shape:
                self._written.add(view.storage)
        self.ops.append(op)

    def _add_read(self, tensors: list[torch.Tensor], name: str) -> None:
        how = "item() or bool()" if name == "_local_scalar_dense" else f"{name}()"
        op = self.add_event(Event.ESCAPE, f"Python, through {how}", tensors)
        for tensor in filter(is_dense, tensors):
            # Any other integer is taken for a position, as in a cache.
            is_integer = not (tensor.is_floating_point() or tensor.dtype == torch.bool)
            sources = self._sources.get(self.view(tensor).storage, 0)
            if sources & (COUNTERS if is_integer else WEIGHTS):
                op.is_branch = True
                self.schedule_reads += [] if sources & INPUTS else [len(self.ops) - 1]

    def add_call(self, func: Any, args: Sequence[Any]) -> None:
        """Log what a call of a torch function shows, and its operations do not."""
        if func in _READS:
            self._add_read([args[0]], func.__name__)
        elif func is torch.Tensor.register_hook and is_dense(args[0]) and len(args) > 1:
            shape, dtype = args[0].shape, args[0].dtype
            backward = _Backward(args[1], lambda: [torch.ones(shape, dtype=dtype)], [0])
            self._backwards[len(self.ops)] = backward
            self.add_event(Event.BACKWARD, "a tensor's hook", args[:1])
        self.find_custom_functions(fake_weights.tensor_arguments(args))

    def find_custom_functions(self, tensors: Iterable[torch.Tensor]) -> None:
        """Log each ``autograd.Function`` that has returned one of these tensors."""
        for tensor in tensors:
            # It is raised for a view that was changed in place, where autograd forbids that.
            with suppress(RuntimeError):
                if custom_function.has_custom_backward(node := tensor.grad_fn) and is_dense(tensor):
                    self._add_function_output(node, tensor)

    def _add_function_output(self, node: Any, tensor: torch.Tensor) -> None:
        if custom_function.runs_module_hooks(node):
            self.add_event(Event.ESCAPE, "a module's backward hook", [tensor])
            return
        if node not in self._nodes:
            self._nodes[node] = len(self.ops)
            make_gradients = custom_function.grad_outputs_factory(node)
            self._backwards[len(self.ops)] = _Backward(node.apply, make_gradients)
            name = custom_function.function_of(node).__name__
            self.add_event(Event.BACKWARD, f"{name}.backward", [])
        position, view = self._nodes[node], self.view(tensor)
        backward = self._backwards.get(position)
        if backward is not None and tensor.output_nr not in backward.outputs:
            backward.outputs.append(tensor.output_nr)
            self.ops[position].inputs.append(view)
            self.readers[view.storage].append(position)

    def run_backward(self, position: int) -> None:
        """Run and log the code of a ``BACKWARD`` event, unless it has run."""
        if (backward := self._backwards.pop(position, None)) is None:
            return
        op = self.ops[position]
        self._in_backward = True
        mode = fake_weights.FakeWeightMode(self._weights, self.add_op)
        with self.recording(), torch.no_grad():
            gradients = backward.make_gradients()
            for view, index in zip(op.inputs, backward.outputs, strict=True):
                self._add_copy(view, gradients[index], GRADIENTS)
            try:
                with mode:
                    backward.run(*gradients)
            except Exception as error:
                where = f"{op.args[0]}, which raises {type(error).__name__}: {error!s:.200}"
                self._append(Op(Event.ESCAPE, (where,), op.inputs, [], None))
            del gradients
        self._in_backward = False

    def _add_copy(self, view: View, copy: torch.Tensor, source: int = 0) -> None:
        self._append(Op(_CLONE, (TENSOR,), [view], [self.view(copy)], None), source)

    def _pack(self, tensor: torch.Tensor) -> Any:
        """Save a copy of an activation, so that the graph does not keep the model's own alive."""
        with no_torch_function(), no_dispatch():
            if not is_dense(tensor) or (view := self.view(tensor)).storage not in self._written:
                return tensor.detach()
            if fake_weights.storage_address(tensor) in self._weights:
                return tensor.detach()
            if not self._saves:
                return view, tensor.dtype, None
            copy = tensor.detach().clone()
            self._interner.intern(copy)
            return view, tensor.dtype, copy

    def _unpack(self, saved: Any) -> Any:
        if isinstance(saved, torch.Tensor):
            return saved
        view, dtype, tensor = saved
        if self._in_backward:
            with no_torch_function(), no_dispatch():
                tensor = torch.ones(view.shape, dtype=dtype) if tensor is None else tensor.clone()
                self._add_copy(view, tensor)
        return tensor


class _PythonCalls(TorchFunctionMode):
    def __init__(self, log: OpLog) -> None:
        super().__init__()
        self._log = log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._log.add_call(func, (*args, *kwargs.values()))
        return func(*args, **kwargs)


def is_dense(tensor: torch.Tensor) -> bool:
    return has_storage(tensor) and tensor.layout == torch.strided and not tensor.is_nested


@cache
def _touches_values(func: Any) -> bool:
    """Whether an operation does more than to make a view, or to read a tensor's type."""
    name = op_schema(func).name.partition("::")[2]
    is_view = func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view"
    return not (is_view or name.startswith("new_"))


def _without_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(TENSOR if isinstance(each, torch.Tensor) else each for each in value)
    return TENSOR if isinstance(value, torch.Tensor) else value
