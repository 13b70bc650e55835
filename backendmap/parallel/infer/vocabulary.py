"""Finding the embeddings and the head as large as the vocabulary, and tables of experts."""

from __future__ import annotations

from collections import defaultdict

import torch

from backendmap.model import signature
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.tensor.bound_plan import BoundTPPlan
from backendmap.parallel.tensor.styles import get_default_style


def add_vocab_layers(trace: Trace, bound_plan: BoundTPPlan) -> None:
    """Add the embeddings and the head that are as large as the vocabulary to the bound plan.

    The vocabulary is the largest embedding table that a model input is looked up in.
    """
    model_info = trace.model_info
    # Ids on the meta device were given to the proxy model as zeros.
    inputs = signature.tensors_in(trace.inputs)
    given = [torch.zeros(t.numel()) if t.is_meta else t.flatten().cpu() for t in inputs]
    table_sizes = [
        model_info.layers[name].shape[0]
        for name, embedding_ids in trace.embedding_ids.items()
        if any(_contains_ids(ids.flatten(), other) for ids in embedding_ids for other in given)
    ]
    size = max(table_sizes, default=0)
    styles = {
        name: get_default_style(layer.kind)
        for name, layer in model_info.layers.items()
        if layer.shape[0] == size
        and (layer.kind == "embedding" or _is_last(trace, name) or model_info.tied_layers(name))
    }
    for name, style in styles.items():
        tied = [name, *model_info.tied_layers(name)]
        if used := [other for other in tied if other in trace.read_directly]:
            bound_plan.replicated[name] = (
                f"the weight of {used[0]} is used outside its own forward pass"
            )
        elif unsharded := [other for other in tied if other not in styles]:
            bound_plan.replicated[name] = f"it is tied to {unsharded[0]}, which cannot be sharded"
        elif len({model_info.layers[other].transposed for other in tied}) > 1:
            bound_plan.replicated[name] = "it is tied to a layer that stores its weight transposed"
        else:
            bound_plan.standalone[name] = style


def add_expert_tables(trace: Trace, bound_plan: BoundTPPlan) -> None:
    """Add the embeddings that hold experts of one neuron: several, whose rows one router picks."""
    tables: dict[int, list[str]] = defaultdict(list)
    for name, (ids, *_) in trace.embedding_ids.items():
        is_own = name not in trace.read_directly and not trace.model_info.tied_layers(name)
        if is_own and trace.log.depends_on_weights(ids):
            tables[id(ids)].append(name)
    for names in tables.values():
        if len(names) > 1:
            bound_plan.standalone |= dict.fromkeys(names, get_default_style("embedding"))


def _contains_ids(ids: torch.Tensor, given: torch.Tensor) -> bool:
    """Whether ``ids`` are the given ones, perhaps among padding."""
    return len(given) > 0 and len(ids) >= len(given) and bool(torch.isin(given, ids).all())


def _is_last(trace: Trace, name: str) -> bool:
    """Whether a linear's output reaches no other linear."""
    return name in trace.linears and all(sink is None for sink in trace.reaches[name])
