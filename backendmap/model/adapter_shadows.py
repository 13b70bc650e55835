"""Hiding a layer's parameters behind their adapted values, for the length of a call."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from torch import nn

from backendmap._compat.compile import is_in_compiled_call
from backendmap.model import adapter_state, module_state
from backendmap.model.adapter_state import AdapterState

_TURNS = threading.Condition()
# A call that a KeyboardInterrupt has ended never gives up its turn.
_PATIENCE_SECONDS = 60


def _wait_for_turn(state: AdapterState) -> None:
    """Let one thread at a time call the layer, or it would uncover the weights under another."""
    own = threading.get_ident()
    with _TURNS:
        _TURNS.wait_for(lambda: state.caller in (None, own), _PATIENCE_SECONDS)
        state.caller = own


def _end_turn(state: AdapterState) -> None:
    with _TURNS:
        state.caller = None
        _TURNS.notify_all()


def shadow_parameters(layer: nn.Module) -> None:
    """Hide each adapted parameter behind an attribute that has the adapted values."""
    state = adapter_state.ensure_adapter_state(layer)
    adapters = state.active_on_parameters()
    if adapters and not is_in_compiled_call():
        _wait_for_turn(state)
    # A KeyboardInterrupt skips the hook that ends a call.
    _restore(layer, state)
    for adapter in adapters:
        # Each stage of a pipeline calls the modules around the layers, also without their weights.
        placement = module_state.get_stage_placement(layer, adapter.names[0])
        if placement is not None and not placement.is_held:
            continue
        adapted = adapter.adapt(layer)
        state.shadows += ((adapter.target, vars(layer).get(adapter.target), adapted),)
        vars(layer)[adapter.target] = adapted
    # After a graph break, torch.compile reuses code that reads the table, whatever now hides it.
    # Elsewhere the table is left alone, so that an interrupt cannot cost the model a weight.
    if state.shadows and is_in_compiled_call():
        for name, _, adapted in state.shadows:
            state.displaced += ((name, layer._parameters[name]),)
            layer._parameters[name] = cast(nn.Parameter, adapted)


def restore_parameters(layer: nn.Module) -> list[str]:
    """Undo `shadow_parameters`. Returns the names that other code has replaced since."""
    state = adapter_state.ensure_adapter_state(layer)
    replaced = _restore(layer, state)
    if state.caller is not None:
        _end_turn(state)
    return replaced


def _restore(layer: nn.Module, state: AdapterState) -> list[str]:
    replaced = []
    if state.displaced:
        for name, parameter in reversed(state.displaced):
            layer._parameters[name] = parameter
        state.displaced = ()
    for name, earlier, adapted in reversed(state.shadows):
        if vars(layer).get(name) is not adapted:
            replaced.append(name)
        elif earlier is None:
            del vars(layer)[name]
        else:
            vars(layer)[name] = earlier
    if state.shadows:
        state.shadows = ()
    return replaced


@contextmanager
def shadowed(layer: nn.Module) -> Iterator[None]:
    """Show a layer's adapted parameters to code that reads them without calling it."""
    if adapter_state.get_adapter_state(layer) is None:
        yield
        return
    try:
        shadow_parameters(layer)
        yield
    finally:
        restore_parameters(layer)
