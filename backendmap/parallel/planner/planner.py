"""One model and one batch, with all that the estimates of their layouts have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import ceil
from typing import Any, TypeVar

import torch
from torch import nn

from backendmap.core import fqn
from backendmap.distributed.accelerator import accelerator_type
from backendmap.model import containers, traversal
from backendmap.model.integration import is_library_model, without_wrappers
from backendmap.model.wrap_policy import find_repeated_layers
from backendmap.parallel.context import apply as context
from backendmap.parallel.expert import apply as expert
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.infer.infer import placed_members
from backendmap.parallel.infer.proxy_model import ProxyModel
from backendmap.parallel.infer.side_effects import restoring_shared_state
from backendmap.parallel.loss.head import find_heads
from backendmap.parallel.pipeline import validate
from backendmap.parallel.pipeline.apply import find_inseparable
from backendmap.parallel.pipeline.schedules import check_schedule, stage_ranks
from backendmap.parallel.pipeline.split import StageSplit
from backendmap.parallel.pipeline.trace import PipelineTrace
from backendmap.parallel.plan import get_cp_plan
from backendmap.parallel.planner import step_time
from backendmap.parallel.planner.holdings import Holding, Layers, Storage
from backendmap.parallel.planner.layout import Layout
from backendmap.parallel.planner.memory import Link, Rank
from backendmap.parallel.planner.optimizer_costs import (
    OptimizerClass,
    OptimizerCosts,
    measure_optimizer,
)
from backendmap.parallel.planner.profile import Profile
from backendmap.parallel.planner.results import Estimate
from backendmap.parallel.planner.sharding import Sharding
from backendmap.parallel.planner.stages import Counts, Pass, assign_stages, list_passes
from backendmap.parallel.planner.step import Batch, StepKind, record_step
from backendmap.parallel.planner.step_time import Network
from backendmap.parallel.planner.weights import ShardedModel, describe_sharding
from backendmap.parallel.resolve import ResolvedPlan, resolve_plan

ResultT = TypeVar("ResultT")
# The most rows and tokens of the inputs that a plan is derived from.
_SMALL = 2, 8


class Planner:
    """Estimates layouts. It derives the plan once, and records each kind of step once.

    Attributes:
        resolved: the tensor-parallel plan, after `resolve`.
        tp_sizes: the sizes that it serves, and 1.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        plan: object,
        optimizer: OptimizerClass | None,
        network: Network,
        device: str | None,
    ) -> None:
        self.model, self.batch, self.network = model, batch, network
        self.plan, self._optimizer = plan, optimizer
        self._is_cuda = (device or accelerator_type()) in ("cuda", "xpu")
        self.resolved: ResolvedPlan | None = None
        self.tp_sizes, self._has_placed = [1], False
        self._sharded: dict[bool, ShardedModel] = {}
        self._recorded: dict[StepKind, tuple[Profile, Layers]] = {}
        self._splits: dict[int, StageSplit] = {}
        self._placed: dict[object, tuple[list[Holding], list[int]]] = {}
        self._optimizer_costs: dict[bool, OptimizerCosts] = {}
        outer = {id(module): name for name, module in traversal.named_modules(model)}
        modules = self.inside(lambda inner: list(traversal.named_modules(inner, aliases=True)))
        self._names = {name: outer[id(module)] for name, module in modules if id(module) in outer}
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
        errors = []
        for option in options:
            try:
                return self.inside(partial(lambda given, inner: function(inner, given), option))
            except fqn.PlanError:
                raise
            except ValueError as error:
                errors.append(error)
        raise errors[-1]

    def resolve(self, tp: int, ep: int) -> ResolvedPlan:
        """Derive or validate the plan for these sizes."""
        resolved = self._trace(lambda model, inputs: resolve_plan(model, self.plan, inputs, tp, ep))
        self._has_placed = ep > 1
        self.use_plan(resolved, [1, tp])
        return resolved

    def use_plan(self, resolved: ResolvedPlan, tp_sizes: list[int]) -> None:
        """Estimate with this plan from now on, for these sizes."""
        self.resolved, self.tp_sizes = resolved, tp_sizes
        self._sharded.clear()
        self._recorded.clear()
        self._placed.clear()

    @cached_property
    def experts(self) -> list[ExpertLayer]:
        """The layers that ``ep`` places. Raises if the model has none."""
        resolved = self.resolved if self._has_placed else None
        return self._trace(lambda model, inputs: expert.select_layers(model, resolved, inputs))

    @cached_property
    def cp_entries(self) -> list[tuple[str, Any]]:
        """The entries of the ``cp_plan``. Raises if the model has none."""
        found = self.inside(lambda m: context.bind_cp_plan(m, get_cp_plan(self.plan, m)))
        return [(self._names[name], entry) for name, entry in found]

    @cached_property
    def heads(self) -> list[str]:
        """The layers whose logits ``loss_parallel`` avoids."""
        return [name for name, _ in self.inside(find_heads)]

    @cached_property
    def _proxy(self) -> ProxyModel:
        return self.resolved.proxy if self.resolved else self.inside(ProxyModel)

    def _get_sharded(self, *, has_ep: bool) -> ShardedModel:
        if has_ep not in self._sharded:
            experts, resolved = self.experts if has_ep else [], self.resolved
            if resolved is not None and experts:
                resolved = _without_experts(resolved, experts)
            self._sharded[has_ep] = describe_sharding(
                self.model, self._names, resolved, self.tp_sizes, experts, self.heads
            )
        return self._sharded[has_ep]

    def record(self, layout: Layout) -> tuple[Profile, Layers]:
        """Return the step that a layout runs."""
        kind = StepKind(
            layout.is_mixed,
            layout.is_mixed and layout.has_fsdp,
            layout.is_mixed and layout.ep > 1 and layout.expert_shards > 1,
            layout.activation_checkpointing,
            layout.cp > 1,
            layout.ep > 1,
            layout.cp * layout.pp > 1 or layout.activation_checkpointing,
            self._is_cuda,
        )
        if kind not in self._recorded:
            sharded = self._get_sharded(has_ep=kind.has_ep)
            entries = self.cp_entries if kind.has_cp else []
            with restoring_shared_state(self._proxy):
                profile = record_step(self.model, self.batch, sharded, self.units, entries, kind)
            self._recorded[kind] = profile, Layers(sharded.weights, set(self.units), profile)
        return self._recorded[kind]

    def measure_optimizer(self, *, is_mixed: bool) -> OptimizerCosts:
        if is_mixed not in self._optimizer_costs:
            weights = self._get_sharded(has_ep=False).weights.values()
            largest = max(weights, key=lambda w: (w.is_trained, torch.Size(w.shape).numel()))
            dtype = largest.stored_dtype(is_mixed=is_mixed)
            self._optimizer_costs[is_mixed] = measure_optimizer(self._optimizer, dtype)
        return self._optimizer_costs[is_mixed]

    @cached_property
    def _buffer_bytes(self) -> int:
        refs = traversal.unique_refs(traversal.tensor_refs(self.model))
        return sum(ref.raw.nbytes for ref in refs if not ref.is_parameter)

    def count_weights(self, layout: Layout) -> float:
        """Return a lower bound on the bytes of weights, gradients and state on the fullest rank."""
        storage = Storage.of(layout, self.tp_sizes.index(layout.tp))
        (holding,), _ = self._place_layers(replace(layout, pp=1, schedule=None))
        total = Rank(layout, storage, holding, ()).total
        state = self.measure_optimizer(is_mixed=layout.is_mixed)
        copies = 1 + state.state * (not state.needs_full)
        return (total.stored + total.trained * copies) / layout.pp

    @cached_property
    def _pipeline_traces(self) -> list[PipelineTrace]:
        return self._trace(lambda _, inputs: validate.trace_examples(self._proxy, inputs))

    def split(self, count: int, *, has_ep: bool = False) -> StageSplit:
        """Return the model's validated split into so many stages, or raise if it has none."""
        if count not in self._splits:
            together = find_inseparable(self.resolved, self.experts if has_ep else ())
            traces = self._pipeline_traces
            self._splits[count] = self.inside(
                lambda _: validate.find_stages(traces, count, together)
            )
        return self._splits[count]

    def _place_layers(self, layout: Layout) -> tuple[list[Holding], list[int]]:
        """Return what each pipeline rank holds, and the first section of each stage."""
        profile, layers = self.record(layout)
        owners = stage_ranks(check_schedule(layout.schedule), layout.pp) if layout.pp > 1 else [0]
        if (key := (id(profile), *owners)) not in self._placed:
            names, idle = profile.names, layers.idle
            stages, idle_stages = [0] * len(names), [0] * len(idle)
            if layout.pp > 1:
                split = self.split(len(owners), has_ep=layout.ep > 1)
                known = {self._names[name]: name for name in split.layers}
                stages = assign_stages(split, known, names)
                idle_stages = [assign_stages(split, known, [name])[0] for name in idle]
            sections = [[at for at, s in enumerate(stages) if s == i] for i in range(len(owners))]
            holdings = [
                layers.hold(
                    [own for own, owner in zip(sections, owners, strict=True) if owner == rank],
                    [
                        n
                        for n, stage in zip(idle, idle_stages, strict=True)
                        if owners[stage] == rank
                    ],
                )
                for rank in range(layout.pp)
            ]
            self._placed[key] = holdings, [own[0] if own else 0 for own in sections]
        return self._placed[key]

    def _list_ranks(self, layout: Layout, rows: int) -> list[Rank]:
        """Return the first rank of each of the pipeline's groups."""
        tp_index, count = self.tp_sizes.index(layout.tp), layout.microbatches
        profile, _ = self.record(layout)
        sharding = Sharding(
            *(layout.tp, tp_index, layout.cp, layout.ep),
            *(layout.sequence_parallel, layout.loss_parallel, layout.attention),
            *(ceil(rows / count), profile.rows, profile.routed, self.network.ranks_per_node),
        )
        costs, storage = profile.costs(sharding), Storage.of(layout, tp_index)
        holdings, firsts = self._place_layers(layout)
        if layout.pp == 1:
            passes = [Pass(0, letter, (Counts(),), count > 1) for letter in "FB"]
            return [Rank(layout, storage, holdings[0], costs, passes)]
        schedule = check_schedule(layout.schedule)
        owners = stage_ranks(schedule, layout.pp)
        sizes = [0, *(costs[at].amounts["inputs"] for at in firsts[1:]), 0]
        remote = [0, *(sizes[i] * (owners[i - 1] != owners[i]) for i in range(1, len(owners))), 0]
        links = [Link(*sizes[i : i + 2], sum(remote[i : i + 2])) for i in range(len(owners))]
        is_plain = layout.dp * layout.cp * layout.ep == 1 and layout.precision != "fp16-mixed"
        may_split = is_plain and not (layout.sequence_parallel or profile.has_recomputed)
        by_rank = list_passes(schedule, layout.pp, count, may_split=may_split)
        return [
            Rank(
                *(layout, storage, holding, costs, by_rank[rank]),
                [link for link, owner in zip(links, owners, strict=True) if owner == rank],
            )
            for rank, holding in enumerate(holdings)
        ]

    def estimate(self, layout: Layout, rows: int) -> Estimate:
        """Return the estimate for a replica's batch of so many rows."""
        ranks = self._list_ranks(layout, rows)
        optimizer = self.measure_optimizer(is_mixed=layout.is_mixed)
        peaks = []
        for rank in ranks:
            usage = rank.find_peak(optimizer)
            found = {
                "weights": rank.total.stored,
                "gradients": usage.gradients,
                "optimizer_state": rank.count_state(optimizer),
                "activations": usage.activations + rows * self.batch.row_bytes,
                "buffers": usage.buffers + self._buffer_bytes,
            }
            peaks.append({name: round(size) for name, size in found.items()})
        peak = max(peaks, key=lambda sizes: sum(sizes.values()))
        seconds, sent = step_time.measure_step(ranks, self.network)
        return Estimate(
            peak_bytes=sum(peak.values()),
            **peak,
            link_bytes={axis: round(size) for axis, size in sent.items()},
            step_seconds=seconds,
        )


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
