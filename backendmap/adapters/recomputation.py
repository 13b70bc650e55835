"""Noticing an activation checkpoint that is recomputed with other adapters than it first ran with.

Autograd numbers its nodes as it creates them. So the node that asks for a recomputation tells
between which two switches the forward pass ran.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

import torch

from backendmap._compat import autograd, graph
from backendmap.model.adapter_state import AdapterState

_MAX_SPANS = 64


@dataclass
class _Switches:
    """A layer's latest switches.

    Attributes:
        spans: the numbers of the nodes between two of them, and the adapters that were active.
        start: the number of the first node since the last one.
        task: the outermost backward pass that has been checked, while it runs.
    """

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
    switches = state.switches = state.switches or _Switches()
    now = autograd.next_sequence_nr()
    if autograd.in_backward() or autograd.in_custom_function() or autograd.saved_tensors_hooks():
        # A checkpointed function that switches does so again when it is recomputed.
        switches.spans.clear()
    elif nodes := range(switches.start, now):
        switches.spans.append((nodes, _active_kinds(state)))
    if not autograd.in_backward():
        switches.start, switches.task = now, None


def check_recomputation(state: AdapterState) -> None:
    """Raise if this call of a layer repeats one that had other adapters."""
    if torch.compiler.is_compiling() or not (state.switches and torch.is_grad_enabled()):
        return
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
