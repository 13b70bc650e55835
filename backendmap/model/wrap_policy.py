"""Finding a model's repeated layers, which sharded data parallelism gathers one at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from backendmap.model import traversal


def find_repeated_layers(
    model: nn.Module, suits: Callable[[nn.Module], bool] = lambda _: True
) -> Iterator[tuple[Any, str]]:
    """Yield the layers, such as transformer blocks, to wrap as units of sharded data parallelism.

    These are the outermost entries of ``nn.ModuleList`` objects that have children, a ``forward``
    and parameters, and that share neither themselves nor a parameter with the rest of the model.

    Args:
        model: the model to search.
        suits: a further test of each entry. The search goes on inside one that fails it.

    Yields:
        The ``nn.ModuleList`` and the entry's key in it, so that the caller can replace the entry.
    """
    uses = _count_uses(model)
    seen: set[nn.Module] = set()
    pending = [model]
    while pending:
        module = pending.pop()
        if module in seen:
            continue
        seen.add(module)
        for key, child in module.named_children():
            if isinstance(module, nn.ModuleList) and _is_wrappable(child, uses) and suits(child):
                yield module, key
            else:
                pending.append(child)


def _count_uses(model: nn.Module) -> Counter[int]:
    """Count the names under which each module and parameter is reached."""
    return Counter(
        id(obj)
        for _, layer in traversal.named_modules(model, aliases=True)
        for obj in (layer, *layer._parameters.values())
        if obj is not None
    )


def _is_wrappable(layer: nn.Module, uses: Counter[int]) -> bool:
    # A bare layer in a list is often used through its weight, and gains nothing from wrapping.
    if not layer._modules or type(layer).forward is nn.Module.forward:
        return False
    refs = traversal.parameter_refs(layer)
    # An expert runs on only some of the ranks.
    parameters = [ref.raw for ref in refs if not ref._is_ep_sharded]
    inner_uses = _count_uses(layer)
    objects = (traversal.unwrap(layer), *parameters)
    return bool(parameters) and all(inner_uses[id(obj)] == uses[id(obj)] for obj in objects)
