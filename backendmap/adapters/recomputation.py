"""Noticing an activation checkpoint that is recomputed with other adapters than it first ran with.

Autograd numbers its nodes as it creates them. So the node that asks for a recomputation tells
between which two switches the forward pass ran. Compiled code runs no hook, and so calls an
operator that checks, once its layer has been switched.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch

from backendmap._compat import autograd, graph
from backendmap._compat.compile import is_in_subgraph, mark_ordered
from backendmap.model.adapter_state import AdapterState

_MAX_SPANS = 64
_states: WeakValueDictionary[int, AdapterState] = WeakValueDictionary()


@dataclass
class _Switches:
    """A layer's latest switches.

    Attributes:
        key: the layer's in ``_states``. As a tensor, it lets equal layers share compiled code.
        spans: the numbers of the nodes between two of them, and the adapters that were active.
        start: the number of the first node since the last one.
        task: the outermost backward pass that has been checked, while it runs.
    """

    key: torch.Tensor
    spans: deque[tuple[range, list[str]]] = field(default_factory=lambda: deque(maxlen=_MAX_SPANS))
    start: int = 0
    task: int | None = None

    def end_task(self) -> None:
        self.task = None


def _active_kinds(state: AdapterState) -> list[str]:
    return [each.kind for each in state.active_adapters()]


def record_switch(state: AdapterState) -> None:
    """Call this before a layer's adapter is changed, disabled or enabled."""
    if torch.compiler.is_compiling() or not state.additions:
        return
    if state.switches is None:
        _define_operator()
        _states[id(state)] = state
        with torch.inference_mode(False):
            state.switches = _Switches(torch.tensor(id(state), device="cpu"))
    switches, now = state.switches, autograd.next_sequence_nr()
    if autograd.in_backward() or autograd.in_custom_function() or autograd.saved_tensors_hooks():
        # A checkpointed function that switches does so again when it is recomputed.
        switches.spans.clear()
    elif nodes := range(switches.start, now):
        switches.spans.append((nodes, _active_kinds(state)))
    if not autograd.in_backward():
        switches.start, switches.task = now, None


def check_recomputation(state: AdapterState) -> None:
    """Raise if this call of a layer repeats one that had other adapters."""
    if state.switches is None or not torch.is_grad_enabled():
        return
    if not torch.compiler.is_compiling():
        _check(state)
    # A checkpoint inside the graph is recomputed with the adapter that it was compiled for.
    elif torch.compiler.is_dynamo_compiling() and not is_in_subgraph():
        torch.ops.backendmap.check_recomputation(state.switches.key)


@cache
def _define_operator() -> None:
    """Define it on first use, so that an import adds nothing to torch."""

    def run(key: torch.Tensor) -> None:
        if (state := _states.get(int(key))) is not None:
            _check(state)

    options: dict[str, Any] = {"mutates_args": (), "tags": (torch.Tag.cudagraph_unsafe,)}
    operator = torch.library.custom_op("backendmap::check_recomputation", run, **options)
    operator.register_fake(lambda key: None)
    # Or else the compiler would drop it, as it returns nothing.
    mark_ordered(operator)


def _check(state: AdapterState) -> None:
    switches, task = state.switches, autograd.graph_task_id()
    # The nodes of a nested backward pass may have been numbered by another thread.
    if (node := graph.current_node()) is None or switches.task not in (None, task):
        return
    number, now = autograd.sequence_nr(node), _active_kinds(state)
    if any(number in nodes and kinds != now for nodes, kinds in switches.spans):
        raise RuntimeError(
            "An activation checkpoint is being recomputed with another adapter than its forward "
            "pass had, which would give wrong gradients. Call backward() before set_adapter(), "
            "and on the same side of disable_adapter(); or turn checkpointing off."
        )
    if switches.task is None:
        switches.task = task
        autograd.queue_callback(switches.end_task)
