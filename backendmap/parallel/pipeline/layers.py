"""The layers that a pipeline places whole on a stage, and intercepting their calls.

The modules around them are *containers*. Each stage runs their code, as far as its last layer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from torch import nn

from backendmap._compat.nn import CALL_METHOD, COMPILED_CALL
from backendmap.model import traversal
from backendmap.model.module_state import replaced_attrs
from backendmap.model.storage import ParamRef

# Takes a layer's name, a function that really calls it, and the call's arguments.
Interceptor = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_INTERCEPTOR = "_backendmap_interceptor"


def weight_refs(module: nn.Module) -> list[ParamRef]:
    """Return a module's parameters and persistent buffers, under all of their names."""
    return [ref for ref in traversal.tensor_refs(module, aliases=True) if ref.is_persistent]


def find_containers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the model, and the modules in it that hold a stack of layers, by name."""
    found = {"": model}
    pending = [("", model)]
    while pending:
        name, parent = pending.pop()
        for key, child in parent.named_children():
            if child not in found.values() and _is_container(child, parent):
                found[path := traversal.join_name(name, key)] = child
                pending.append((path, child))
    return found


def find_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the containers' other children that have weights, in the model's order."""
    containers = set(find_containers(model).values())
    children = {child for container in containers for child in container.children()} - containers
    return {
        name: module
        for name, module in model.named_modules()
        if module in children and weight_refs(module)
    }


def _is_container(module: nn.Module, parent: nn.Module) -> bool:
    if type(module).forward is nn.Module.forward:
        return True
    is_repeated = isinstance(parent, nn.Sequential) and any(
        type(other) is type(module) and other is not module for other in parent
    )
    if is_repeated or isinstance(parent, nn.ModuleList):
        return False
    return any(map(_is_stack, module.modules()))


def _is_stack(module: nn.Module) -> bool:
    if not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return False
    count = sum(next(child.parameters(), None) is not None for child in module.children())
    return count > isinstance(module, nn.Sequential)


@contextmanager
def intercepted(layers: Mapping[str, nn.Module], interceptor: Interceptor) -> Iterator[None]:
    """Send each call of the layers to the interceptor, ahead of their hooks and checkpoints."""
    with ExitStack() as stack:
        for name, layer in layers.items():
            cls: Any = type(layer)
            if cls.__call__ is nn.Module.__call__:
                key, call = COMPILED_CALL, vars(layer).get(COMPILED_CALL)
                call = call or getattr(layer, CALL_METHOD)
            else:
                # Such as a layer of transformers, which starts its activation checkpoint there.
                key, call = _INTERCEPTOR, partial(cls.__call__, layer)
                object.__setattr__(layer, "__class__", _intercepting_class(cls))
                stack.callback(object.__setattr__, layer, "__class__", cls)
            stack.enter_context(
                replaced_attrs(layer, {key: partial(_intercept, interceptor, name, call)})
            )
        yield


def _intercept(
    interceptor: Interceptor, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return interceptor(name, call, args, kwargs)


def _call_interceptor(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return vars(layer)[_INTERCEPTOR](*args, **kwargs)


@cache
def _intercepting_class(cls: Any) -> type:
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (cls,), {"__call__": _call_interceptor, **names})
