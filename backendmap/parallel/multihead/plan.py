"""Which of a model's ``nn.MultiheadAttention`` layers a plan can shard."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from torch import nn

from backendmap.core import fqn
from backendmap.model.traversal import join_name
from backendmap.parallel.multihead.attention import SHARDED
from backendmap.parallel.tensor.bound_plan import BoundTPPlan, too_few_heads_reason
from backendmap.parallel.tensor.model_info import ModelInfo

if TYPE_CHECKING:
    from backendmap.parallel.infer.tracer import Trace


def find_attention(model_info: ModelInfo) -> list[str]:
    """Return the names of the model's ``nn.MultiheadAttention`` layers."""
    return [n for n, m in model_info.modules.items() if isinstance(m, nn.MultiheadAttention)]


def attention_outputs(bound_plan: BoundTPPlan) -> set[str]:
    """Return the linears that a plan shards as parts of those layers."""
    return {join_name(name, "out_proj") for name in bound_plan.attention}


def add_attention(
    names: Collection[str],
    model_info: ModelInfo,
    traces: Sequence[Trace],
    bound_plan: BoundTPPlan,
    ranks: int,
) -> dict[str, str]:
    """Add these layers to a plan that has its blocks. Returns the reason for each that is not."""
    reasons = {}
    for name in names:
        if reason := _find_obstacle(name, model_info, traces, bound_plan, ranks):
            reasons[name] = reasons[join_name(name, "out_proj")] = reason
        else:
            bound_plan.attention.append(name)
    return reasons


def _find_obstacle(
    name: str, model_info: ModelInfo, traces: Sequence[Trace], bound_plan: BoundTPPlan, ranks: int
) -> str | None:
    layer, projection = model_info.modules[name], join_name(name, "out_proj")
    if not isinstance(layer, nn.MultiheadAttention):
        return f"it is a {type(layer).__name__}, and not an nn.MultiheadAttention"
    if type(layer).forward is not nn.MultiheadAttention.forward or "forward" in vars(layer):
        return "its forward pass is not that of nn.MultiheadAttention"
    own = {relative for relative, _ in layer.named_parameters()}
    if not (model_info.is_a(projection, "linear") and own <= {*SHARDED, "out_proj.bias"}):
        return "it has other parameters than those of nn.MultiheadAttention"
    paths = {join_name(name, relative) for relative in own}
    if tied := sorted({other for path in paths for other in model_info.ties[path]} - paths):
        return f"it is tied to {tied[0]}"
    is_used = any(name in trace.read_directly or projection in trace.linears for trace in traces)
    if is_used or projection in dict(bound_plan.styles()):
        return "its weights are used outside its own forward pass"
    for block in bound_plan.blocks:
        if not paths.isdisjoint(map(block.path, (*block.spec.shared, *block.spec.tensors))):
            return f"it is inside the block of {fqn.wildcard_indices(block.row)}"
    return too_few_heads_reason(layer.num_heads, ranks) if layer.num_heads < ranks else None
