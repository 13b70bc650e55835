"""Loss scaling inside one call of a model, so that the user's loop needs no scaler.

A gradient is multiplied by the scale where it enters the call's graph, at an output. It is divided
on each edge by which it leaves, to a weight or to an input. So all gradients outside the call are
true ones: ``.grad``, what is reduced over the ranks, and that of a penalty on the same weights.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import graph_task_id, next_sequence_nr, sequence_nr
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.frames import backward_roots
from backendmap._compat.graph import CustomNode, current_node
from backendmap.model import containers, signature
from backendmap.model.param_dtypes import to_float32
from backendmap.optim.loss_scaler import LossScaler

_CALL = "_backendmap_scaled_call"
_UNSCALED = (
    "This backward pass runs in float16 without loss scaling, so small gradients become zero. The "
    "loss uses a tensor from inside the model that its forward() does not return, such as one that "
    "a hook has kept, or a gradient from create_graph=True. Return it in a tuple, list, dict or "
    'dataclass, or use precision="bf16-mixed".'
)

Gradients = tuple[torch.Tensor | None, ...]


def run(scaler: LossScaler, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function, and return its outputs in float32, with a scaled backward pass."""
    if _find_running_call() is not None:
        return containers.map_tensors(to_float32, recompute(function, *args, **kwargs))
    first = next_sequence_nr()
    return _ScaledCall(scaler, first, (args, kwargs)).watch(function(*args, **kwargs))


def recompute(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function. If a reentrant checkpoint repeats it, unscale its weights' gradients."""
    call, first = _find_running_call(), next_sequence_nr()
    output = function(*args, **kwargs)
    if call is not None:
        call.watch_recomputed(output, first)
    return output


def _find_running_call() -> _ScaledCall | None:
    node = current_node()
    return vars(node).get(_CALL) if isinstance(node, CustomNode) else None


class _ScaledCall:
    """The graph of one call. Nodes are known by their numbers, which rise as they are made."""

    def __init__(self, scaler: LossScaler, first: int, inputs: Any) -> None:
        self._scaler, self._first = scaler, first
        with no_torch_function_subclass():
            self._has_inputs = any(each.requires_grad for each in signature.tensors_in(inputs))
        self._entries: set[int] = set()
        self._inner: set[int] = set()
        self._task = -1
        self._scale: torch.Tensor | None = None
        self._has_second_order = False

    @dynamo_disable
    def watch(self, output: Any) -> Any:
        """Return copies of the call's outputs, and hook the edges into and out of its graph."""
        last, entries = next_sequence_nr(), []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            # In float32, where the gradient has not underflowed yet.
            result = to_float32(tensor)
            result = tensor.clone() if result is tensor and tensor.requires_grad else result
            entries.extend(_nodes_of(result))
            return result

        output = containers.map_tensors(copy, output)
        if last > self._first and not signature.tensors_in(output):
            warnings.warn(_UNSCALED, stacklevel=1)
        self._entries = set(map(sequence_nr, entries))
        for node in entries:
            node.register_prehook(self._enter)
        self._inner = self._hook_exits(entries, self._first, is_recomputed=False) - self._entries
        return output

    @dynamo_disable
    def watch_recomputed(self, output: Any, first: int) -> None:
        """Hook a graph that is made during the backward pass. Its inputs stay scaled."""
        self._hook_exits(_nodes_of(output), first, is_recomputed=True)

    def _hook_exits(self, nodes: list[Any], first: int, *, is_recomputed: bool) -> set[int]:
        """Hook the edges to older nodes and to weights. Returns the nodes that were passed."""
        numbers = range(first, next_sequence_nr())

        def is_inner(node: Any) -> bool:
            return sequence_nr(node) in numbers and not _is_gather(node)

        def is_exit(node: Any) -> bool:
            return _is_weight(node) if is_recomputed else node is not None and not is_inner(node)

        passed = set()
        for node in _walk(nodes, is_inner):
            passed.add(sequence_nr(node))
            exits = [i for i, (target, _) in enumerate(node.next_functions) if is_exit(target)]
            if isinstance(node, CustomNode) and _CALL not in vars(node):
                self._follow_recomputation(node)
            # A recomputed function and each module that it calls may both have come here.
            if exits and id(self) not in node.metadata:
                node.metadata[id(self)] = True
                node.register_hook(partial(self._leave, exits, is_recomputed))
        return passed

    def _follow_recomputation(self, node: Any) -> None:
        vars(node)[_CALL] = self
        # torch's reentrant checkpoint, whose function may use weights without calling a module.
        if callable(function := vars(node).get("run_function")):
            node.run_function = partial(recompute, function)

    def _start_pass(self) -> None:
        """Scale the running pass here, unless it enters the call elsewhere than at the outputs."""
        self._task = graph_task_id()
        self._scaler.start_backward(reaches_inputs=self._has_inputs)

        def may_enter(node: Any) -> bool:
            return (number := sequence_nr(node)) >= self._first and number not in self._entries

        self._scale = self._scaler.scale.clone()
        reached = map(sequence_nr, _walk(backward_roots(), may_enter))
        if self._has_second_order or not self._inner.isdisjoint(reached):
            self._scale = None
            warnings.warn(_UNSCALED, stacklevel=1)
        # The nodes of create_graph=True lead into the call, and have another thread's numbers.
        self._has_second_order |= torch.is_grad_enabled()

    def _enter(self, gradients: Gradients) -> Gradients | None:
        if self._task != graph_task_id():
            self._start_pass()
        if (scale := self._scale) is None:
            return None
        return tuple(None if gradient is None else gradient * scale for gradient in gradients)

    def _leave(
        self, exits: list[int], is_recomputed: bool, gradients: Gradients, _: Gradients
    ) -> Gradients:
        # A reentrant checkpoint's pass has its own number, but is part of the one around it.
        if self._task != graph_task_id() and not is_recomputed:
            self._start_pass()
        results = {i: each for i in exits if (each := gradients[i]) is not None}
        if self._scale is not None:
            results = {i: gradient / self._scale for i, gradient in results.items()}
        # Now, because clipping by value would hide an overflow.
        with no_torch_function_subclass():
            self._scaler.check(results.values())
        return tuple(results.get(i, gradient) for i, gradient in enumerate(gradients))


def _walk(nodes: Iterable[Any], is_wanted: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield the wanted nodes that can be reached through wanted ones, each once."""
    pending, seen = list(nodes), set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen and is_wanted(node):
            seen.add(node)
            yield node
            pending += (target for target, _ in node.next_functions)


def _nodes_of(output: Any) -> list[Any]:
    with no_torch_function_subclass():
        return [each.grad_fn for each in signature.tensors_in(output) if each.grad_fn is not None]


def _is_gather(node: Any) -> bool:
    """Whether a backend's node reduces a weight's gradient, which other ranks join unscaled."""
    return isinstance(node, CustomNode) and vars(node).get("gathers_weight", False)


def _is_weight(node: Any) -> bool:
    return _is_gather(node) or isinstance(getattr(node, "variable", None), nn.Parameter)
