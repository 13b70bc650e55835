"""Hiding a layer's parameters behind their adapted values, for the length of a call."""

from __future__ import annotations

from typing import cast

from torch import nn

from backendmap._compat.compile import is_in_compiled_call
from backendmap.model import adapter_state, module_state


def shadow_parameters(layer: nn.Module) -> None:
    """Hide each adapted parameter behind an attribute that has the adapted values."""
    state = adapter_state.ensure_adapter_state(layer)
    # A KeyboardInterrupt skips the hook that ends a call.
    restore_parameters(layer)
    for adapter in state.active_on_parameters():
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
    state, replaced = adapter_state.ensure_adapter_state(layer), []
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
