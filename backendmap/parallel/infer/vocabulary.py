"""Finding the embeddings and the head that are as large as the vocabulary."""

from __future__ import annotations

import torch

from backendmap.model import signature
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.tensor.bound_plan import BoundTPPlan
from backendmap.parallel.tensor.styles import get_default_style


def add_vocab_layers(trace: Trace, scheme: BoundTPPlan) -> None:
    """Add them to the scheme. The vocabulary is the largest table that an input is looked up in."""
    inventory = trace.inventory
    given = [t.flatten().cpu() for t in signature.tensors_in(trace.inputs) if not t.is_meta]
    # Ids on the meta device were given to the stand-in as zeros.
    given += [
        torch.zeros(t.shape).flatten() for t in signature.tensors_in(trace.inputs) if t.is_meta
    ]
    fed = [
        inventory.layers[name].shape[0]
        for name, lookups in trace.lookups.items()
        if any(_holds(ids.flatten(), other) for ids in lookups for other in given)
    ]
    size = max(fed, default=0)
    styles = {
        name: get_default_style(layer.kind)
        for name, layer in inventory.layers.items()
        if layer.shape[0] == size
        and (layer.kind == "embedding" or _is_last(trace, name) or inventory.tied_layers(name))
    }
    for name, style in styles.items():
        family = [name, *inventory.tied_layers(name)]
        if used := [other for other in family if other in trace.reached_into]:
            scheme.whole[name] = f"the weight of {used[0]} is used outside its own forward pass"
        elif odd := [other for other in family if other not in styles]:
            scheme.whole[name] = f"it is tied to {odd[0]}, which cannot be split"
        elif len({inventory.layers[other].transposed for other in family}) > 1:
            scheme.whole[name] = "it is tied to a layer that stores its weight transposed"
        else:
            scheme.alone[name] = style


def _holds(ids: torch.Tensor, given: torch.Tensor) -> bool:
    """Whether ``ids`` are the given ones, perhaps among padding."""
    return len(given) > 0 and len(ids) >= len(given) and bool(torch.isin(given, ids).all())


def _is_last(trace: Trace, name: str) -> bool:
    return name in trace.linears and all(sink is None for sink in trace.reaches[name])
