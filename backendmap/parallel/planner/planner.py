"""Estimating a layout, from the recorded step of its kind and the layers of each of its ranks."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, cached_property
from math import ceil

import torch

from backendmap.distributed.accelerator import accelerator_type
from backendmap.model import traversal
from backendmap.parallel.infer.side_effects import restoring_shared_state
from backendmap.parallel.pipeline.schedules import check_schedule, stage_ranks
from backendmap.parallel.planner import step_time
from backendmap.parallel.planner.analysis import Analysis
from backendmap.parallel.planner.holdings import Holding, Layers, WeightStorage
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
from backendmap.parallel.planner.step import StepKind, record_step
from backendmap.parallel.planner.step_time import Network

_FUSING_DEVICES = ("cuda", "xpu")


class Planner:
    """Estimates the layouts of one model and batch. It records each kind of step once.

    Args:
        analysis: its plan must be resolved by the first estimate, if any layout has ``tp``.
        device: see `estimate`.
    """

    def __init__(
        self,
        analysis: Analysis,
        optimizer: OptimizerClass | None,
        network: Network,
        device: str | None,
    ) -> None:
        self.analysis, self.batch, self.network = analysis, analysis.batch, network
        self._optimizer = optimizer
        self._is_cuda = (device or accelerator_type()) in _FUSING_DEVICES
        self._describe = cache(analysis.describe)
        self._recorded: dict[StepKind, tuple[Profile, Layers]] = {}
        self._placed: dict[object, tuple[list[Holding], list[int]]] = {}
        self._optimizer_costs: dict[bool, OptimizerCosts] = {}

    def record(self, layout: Layout) -> tuple[Profile, Layers]:
        """Return the step that a layout runs."""
        kind = StepKind(
            is_mixed=layout.is_mixed,
            gathers_half=layout.is_mixed and layout.has_fsdp,
            gathers_half_experts=layout.is_mixed and layout.ep > 1 and layout.expert_shards > 1,
            checkpoints=layout.activation_checkpointing,
            has_cp=layout.cp > 1,
            has_ep=layout.ep > 1,
            drops_cache=layout.cp * layout.pp > 1 or layout.activation_checkpointing,
            is_cuda=self._is_cuda,
        )
        if kind not in self._recorded:
            sharded = self._describe(has_ep=kind.has_ep)
            entries = self.analysis.cp_entries if kind.has_cp else []
            with restoring_shared_state(self.analysis.proxy):
                profile = record_step(
                    self.analysis.model, self.batch, sharded, self.analysis.units, entries, kind
                )
            layers = Layers(sharded.weights, set(self.analysis.units), profile)
            self._recorded[kind] = profile, layers
        return self._recorded[kind]

    def _measure_optimizer(self, *, is_mixed: bool) -> OptimizerCosts:
        if is_mixed not in self._optimizer_costs:
            weights = self._describe(has_ep=False).weights.values()
            largest = max(weights, key=lambda w: (w.is_trained, torch.Size(w.shape).numel()))
            dtype = largest.stored_dtype(is_mixed=is_mixed)
            self._optimizer_costs[is_mixed] = measure_optimizer(self._optimizer, dtype)
        return self._optimizer_costs[is_mixed]

    @cached_property
    def _buffer_bytes(self) -> int:
        refs = traversal.unique_refs(traversal.tensor_refs(self.analysis.model))
        return sum(ref.raw.nbytes for ref in refs if not ref.is_parameter)

    def count_weights(self, layout: Layout) -> float:
        """Return a lower bound on the bytes of weights, gradients and state on the fullest rank."""
        storage = WeightStorage.of(layout, self.analysis.tp_sizes.index(layout.tp))
        (holding,), _ = self._place_layers(replace(layout, pp=1, schedule=None))
        total = Rank(layout, storage, holding, ()).total
        state = self._measure_optimizer(is_mixed=layout.is_mixed)
        copies = 1 + state.state * (not state.needs_full)
        return (total.stored + total.trained * copies) / layout.pp

    def _place_layers(self, layout: Layout) -> tuple[list[Holding], list[int]]:
        """Return what each pipeline rank holds, and the first section of each stage."""
        profile, layers = self.record(layout)
        owners = stage_ranks(check_schedule(layout.schedule), layout.pp) if layout.pp > 1 else [0]
        if (key := (id(profile), *owners)) not in self._placed:
            names, idle = profile.names, layers.idle
            stages, idle_stages = [0] * len(names), dict.fromkeys(idle, 0)
            if layout.pp > 1:
                split = self.analysis.split(len(owners), has_ep=layout.ep > 1)
                known = {self.analysis.names[name]: name for name in split.layers}
                stages = assign_stages(split, known, names)
                idle_stages = {name: assign_stages(split, known, [name])[0] for name in idle}
            sections = [[at for at, s in enumerate(stages) if s == i] for i in range(len(owners))]
            holdings = []
            for rank in range(layout.pp):
                own = [sections[stage] for stage, owner in enumerate(owners) if owner == rank]
                rest = [name for name, stage in idle_stages.items() if owners[stage] == rank]
                holdings.append(layers.hold(own, rest))
            self._placed[key] = holdings, [min(each, default=0) for each in sections]
        return self._placed[key]

    def _list_ranks(self, layout: Layout, rows: int) -> list[Rank]:
        """Return the first rank of each of the pipeline's groups."""
        tp_index, count = self.analysis.tp_sizes.index(layout.tp), layout.microbatches
        profile, _ = self.record(layout)
        sharding = Sharding(
            tp=layout.tp,
            tp_index=tp_index,
            cp=layout.cp,
            ep=layout.ep,
            sequence_parallel=layout.sequence_parallel,
            loss_parallel=layout.loss_parallel,
            attention=layout.attention,
            rows=ceil(rows / count),
            recorded_rows=profile.rows,
            routed=profile.routed,
            ranks_per_node=self.network.ranks_per_node,
        )
        costs, storage = profile.costs(sharding), WeightStorage.of(layout, tp_index)
        holdings, firsts = self._place_layers(layout)
        if layout.pp == 1:
            passes = [Pass(0, letter, (Counts(),), count > 1) for letter in "FB"]
            return [Rank(layout, storage, holdings[0], costs, passes)]
        schedule = check_schedule(layout.schedule)
        owners = stage_ranks(schedule, layout.pp)
        sizes = [0, *(costs[at].amounts["inputs"] for at in firsts[1:]), 0]
        remote = [0, *(sizes[i] * (owners[i - 1] != owners[i]) for i in range(1, len(owners))), 0]
        links = [Link(sizes[i], sizes[i + 1], sum(remote[i : i + 2])) for i in range(len(owners))]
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
        optimizer = self._measure_optimizer(is_mixed=layout.is_mixed)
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
