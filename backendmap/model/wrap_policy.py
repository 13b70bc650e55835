"""The repeated layers of a model, which data parallelism gathers one at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from backendmap.model import traversal


def find_repeated_layers(
    model: nn.Module, suits: Callable[[nn.Module], bool] = lambda _: True
) -> Iterator[tuple[Any, str]]:
    """Yield the outermost entries of ModuleLists that share nothing, each as its list and key."""
    uses = _uses(model)
    seen: set[nn.Module] = set()
    pending = [model]
    while pending:
        module = pending.pop()
        if module in seen:
            continue
        seen.add(module)
        for key, child in module.named_children():
            if isinstance(module, nn.ModuleList) and _is_unit(child, uses) and suits(child):
                yield module, key
            else:
                pending.append(child)


def _uses(model: nn.Module) -> Counter[int]:
    """Count the names under which each module and parameter is reached."""
    return Counter(
        id(part)
        for _, layer in traversal.named_modules(model, aliases=True)
        for part in (layer, *layer._parameters.values())
        if part is not None
    )


def _is_unit(layer: nn.Module, uses: Counter[int]) -> bool:
    # A bare layer in a list is often used through its weight, and gains nothing from being one.
    if not layer._modules or type(layer).forward is nn.Module.forward:
        return False
    parameters = [ref.raw for ref in traversal.parameter_refs(layer)]
    own = _uses(layer)
    parts = (traversal.unwrap(layer), *parameters)
    return bool(parameters) and all(own[id(part)] == uses[id(part)] for part in parts)
