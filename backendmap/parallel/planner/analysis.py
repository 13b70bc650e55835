"""What `parallelize` would find in a model: its plans, experts, head and stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import nn

from backendmap.core import fqn
from backendmap.model import containers, traversal
from backendmap.model.integration import is_library_model, without_wrappers
from backendmap.model.wrap_policy import find_repeated_layers
from backendmap.parallel.context import apply as context
from backendmap.parallel.expert import apply as expert
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.infer.infer import placed_members
from backendmap.parallel.infer.proxy_model import ProxyModel
from backendmap.parallel.loss.head import find_heads
from backendmap.parallel.pipeline import validate
from backendmap.parallel.pipeline.apply import find_inseparable
from backendmap.parallel.pipeline.split import StageSplit
from backendmap.parallel.pipeline.trace import PipelineTrace
from backendmap.parallel.plan import get_cp_plan
from backendmap.parallel.planner.step import Batch
from backendmap.parallel.planner.weights import ShardedModel, describe_sharding
from backendmap.parallel.resolve import ResolvedPlan, resolve_plan

ResultT = TypeVar("ResultT")
# The most rows and tokens of the inputs that a plan is derived from.
_SMALL = 2, 8


class Analysis:
    """The plans of one model, for the estimates of any layout. The model is not changed.

    Attributes:
        names: for each module's name in a plan, that in the model, which may have wrappers.
        units: the names of the repeated layers in the model.
        resolved: the tensor-parallel plan, after `resolve`.
        tp_sizes: the sizes that it serves, and 1.
    """

    def __init__(self, model: nn.Module, batch: Batch, plan: object) -> None:
        self.model, self.batch, self.plan = model, batch, plan
        self.resolved: ResolvedPlan | None = None
        self.tp_sizes, self._has_placed = [1], False
        self._splits: dict[int, StageSplit] = {}
        outer = {id(module): name for name, module in traversal.named_modules(model)}
        modules = self.inside(lambda inner: list(traversal.named_modules(inner, aliases=True)))
        self.names = {name: outer[id(module)] for name, module in modules if id(module) in outer}
        layers = self.inside(lambda m: [c._modules[key] for c, key in find_repeated_layers(m)])
        repeated = set(map(id, layers))
        self.units = [name for key, name in outer.items() if key in repeated]

    def inside(self, function: Callable[[nn.Module], ResultT]) -> ResultT:
        """Call a function on the model as `parallelize` sees it, without a library's wrappers."""
        return without_wrappers(function)(self.model)

    def _trace(self, function: Callable[[nn.Module, Any], ResultT]) -> ResultT:
        """Call a function that runs the model on small inputs, with the first that serve."""
        inputs = self.batch.inputs
        options: list[Any] = [
            containers.map_tensors(partial(_shrink, self.batch, dims), inputs) for dims in (2, 1)
        ]
        options.insert(0 if self.inside(is_library_model) else 1, None)
        run = without_wrappers(function)
        for option in options[:-1]:
            try:
                return run(self.model, option)
            except fqn.PlanError:
                raise
            except ValueError:
                continue
        return run(self.model, options[-1])

    def resolve(self, tp: int, ep: int) -> ResolvedPlan:
        """Derive or validate the plan for these sizes."""
        resolved = self._trace(lambda model, inputs: resolve_plan(model, self.plan, inputs, tp, ep))
        self.resolved, self.tp_sizes, self._has_placed = resolved, [1, tp], ep > 1
        return resolved

    @cached_property
    def experts(self) -> list[ExpertLayer]:
        """The layers that ``ep`` places. Raises if the model has none."""
        resolved = self.resolved if self._has_placed else None
        return self._trace(lambda model, inputs: expert.select_layers(model, resolved, inputs))

    @cached_property
    def cp_entries(self) -> list[tuple[str, Any]]:
        """The entries of the ``cp_plan``. Raises if the model has none."""
        found = self.inside(lambda m: context.bind_cp_plan(m, get_cp_plan(self.plan, m)))
        return [(self.names[name], entry) for name, entry in found]

    @cached_property
    def heads(self) -> list[str]:
        """The layers whose logits ``loss_parallel`` avoids."""
        return [name for name, _ in self.inside(find_heads)]

    @cached_property
    def proxy(self) -> ProxyModel:
        """The clone with fake weights that the plans are derived from."""
        return self.resolved.proxy if self.resolved else self.inside(ProxyModel)

    def describe(self, *, has_ep: bool) -> ShardedModel:
        """Return what the plan does to each weight and module."""
        experts, resolved = self.experts if has_ep else [], self.resolved
        if resolved is not None and experts:
            resolved = _without_experts(resolved, experts)
        names, sizes = self.names, self.tp_sizes
        return describe_sharding(self.model, names, resolved, sizes, experts, self.heads)

    @cached_property
    def _pipeline_traces(self) -> list[PipelineTrace]:
        return self._trace(lambda _, inputs: validate.trace_examples(self.proxy, inputs))

    def split(self, count: int, *, has_ep: bool = False) -> StageSplit:
        """Return the model's validated split into so many stages, or raise if it has none."""
        if count not in self._splits:
            together = find_inseparable(self.resolved, self.experts if has_ep else ())
            traces = self._pipeline_traces
            self._splits[count] = self.inside(
                lambda _: validate.find_stages(traces, count, together)
            )
        return self._splits[count]


def _shrink(batch: Batch, dims: int, tensor: torch.Tensor) -> torch.Tensor:
    """Return an input's first rows, and with ``dims`` at 2 its first tokens."""
    if tensor.shape[:1] != (batch.rows,):
        return tensor
    has_tokens = tensor.dim() == (3 if tensor.is_floating_point() else 2)
    return tensor[tuple(map(slice, _SMALL[: dims if has_tokens else 1]))]


def _without_experts(resolved: ResolvedPlan, layers: Sequence[ExpertLayer]) -> ResolvedPlan:
    """Return the plan as it is with ``ep``, which takes these experts from it."""
    plan, members = resolved.bound_plan, placed_members(list(layers))
    placed = {layer.name for layer in layers}
    kept = replace(
        plan,
        blocks=[each for each in plan.blocks if not fqn.find_parent(each.row, members)],
        standalone={n: s for n, s in plan.standalone.items() if not fqn.find_parent(n, members)},
        expert_blocks=[
            each
            for each in plan.expert_blocks
            if not any(fqn.is_within(name, each.owner) for name in placed)
        ],
    )
    return replace(resolved, bound_plan=kept)
