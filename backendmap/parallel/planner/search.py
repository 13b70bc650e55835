"""Searching the layouts that `parallelize` accepts for those that fit, the fastest first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import gcd, isqrt
from typing import NamedTuple

from backendmap.core.byte_sizes import format_bytes
from backendmap.parallel.context.seq_layout import FEWEST_PER_RANK
from backendmap.parallel.plan import get_tp_plan
from backendmap.parallel.planner.layout import Layout
from backendmap.parallel.planner.planner import Planner
from backendmap.parallel.planner.results import Estimate
from backendmap.parallel.resolve import ResolvedPlan

# Beyond a node, a rank needs this many tokens of a sequence for its attention to hide the ring.
_FEWEST_TOKENS = 1024
_MOST_RANKS, _MOST_STAGES = 1 << 16, 16


class Candidate(NamedTuple):
    """A layout, with the rows of a replica's batch and its estimate."""

    layout: Layout
    rows: int
    estimate: Estimate

    @property
    def cost(self) -> tuple[float, int]:
        """The seconds for each row of all replicas, and then the memory."""
        seconds = self.estimate.step_seconds / (self.rows * self.layout.dp)
        return float(f"{seconds:.4g}"), self.estimate.peak_bytes


@dataclass
class Search:
    """The layouts of one model.

    Attributes:
        memory: the most bytes that a rank may hold.
        global_rows: the rows of all replicas together; None if each has the planner's batch.
    """

    planner: Planner
    memory: int
    precisions: Sequence[str | None]
    global_rows: int | None
    _splits: dict[int, bool] = field(default_factory=dict)

    def rank_layouts(self, world_size: int) -> list[Candidate]:
        """Return for each mesh and precision its fastest form that fits, the fastest first."""
        meshes = self._iter_meshes(world_size)
        found = (self._find_fastest(layout) for layout in meshes if self._may_fit(layout))
        return sorted(filter(None, found), key=lambda each: each.cost)

    def explain_failure(self, world_size: int) -> str:
        """Return what memory, and how many ranks, would let a layout fit."""
        text = f"No layout on {world_size} ranks fits in {format_bytes(self.memory)}."
        smallest = min(
            map(self._find_smallest, self._iter_meshes(world_size)),
            key=lambda each: each.estimate.peak_bytes,
            default=None,
        )
        if smallest is None:
            return (
                f"No layout divides a batch of {self.global_rows} rows over {world_size} ranks. "
                f"Make the batch a multiple of {world_size}, or take fewer ranks."
            )
        needed = smallest.estimate.peak_bytes
        text += f" {format_bytes(needed, up=True)} would do, with {_describe(smallest.layout)}."
        while (world_size := 2 * world_size) <= _MOST_RANKS:
            layouts = filter(self._may_fit, self._iter_meshes(world_size))
            for each in map(self._find_smallest, layouts):
                if each.estimate.peak_bytes <= self.memory:
                    return f"{text} So would {world_size} ranks, with {_describe(each.layout)}."
        return (
            f"{text} More ranks alone would not. Shorten the sequences, train adapters on frozen "
            "weights, or take an optimizer with less state."
        )

    def _count_rows(self, layout: Layout) -> int:
        return self.global_rows // layout.dp if self.global_rows else self.planner.batch.rows

    def _estimate(self, layout: Layout) -> Candidate:
        rows = self._count_rows(layout)
        return Candidate(layout, rows, self.planner.estimate(layout, rows))

    def _may_fit(self, layout: Layout) -> bool:
        return self.planner.count_weights(layout) <= self.memory

    def _shard_activations(self, layout: Layout) -> Layout:
        return replace(
            layout, sequence_parallel=layout.tp > 1, loss_parallel=bool(self.planner.analysis.heads)
        )

    def _list_checkpointing(self, layout: Layout) -> list[bool]:
        """Return the settings that differ. The model may have its own, or no layers for it."""
        if self.planner.record(layout)[0].has_recomputed:
            return [False]
        return [False, True] if self.planner.analysis.units else [False]

    def _find_smallest(self, layout: Layout) -> Candidate:
        leanest = replace(
            self._shard_activations(layout),
            activation_checkpointing=self._list_checkpointing(layout)[-1],
        )
        counts = {1, self._count_rows(layout)}  # Accumulated gradients take memory too.
        found = (self._estimate(replace(leanest, microbatches=count)) for count in counts)
        return min(found, key=lambda each: each.estimate.peak_bytes)

    def _find_fastest(self, layout: Layout) -> Candidate | None:
        fitting: list[Candidate] = []
        lean, counts = self._shard_activations(layout), _divisors(self._count_rows(layout))
        for checkpoints in self._list_checkpointing(layout):
            if fitting and fitting[-1].layout.microbatches == 1:
                break
            fits = True
            for count in reversed(counts):
                if fits or count == 1:
                    form = replace(lean, microbatches=count, activation_checkpointing=checkpoints)
                    found = self._estimate(form)
                    fits = found.estimate.peak_bytes <= self.memory
                    fitting += [found] * fits
        if not fitting:
            return None
        best = min(fitting, key=lambda each: each.cost)
        plain = replace(best.layout, sequence_parallel=False, loss_parallel=False)
        found = self._estimate(plain)
        is_better = found.estimate.peak_bytes <= self.memory and found.cost[0] <= best.cost[0]
        return found if is_better else best

    def _iter_meshes(self, world_size: int) -> Iterator[Layout]:
        per_node = self.planner.network.ranks_per_node
        tp_sizes = [tp for tp in self._tp_sizes if world_size % tp == 0]
        for tp, cp, pp in product(tp_sizes, *[_divisors(world_size)] * 2):
            dp, rest = divmod(world_size, tp * cp * pp)
            if rest or (self.global_rows or dp) % dp or not self._allows(cp, pp):
                continue
            # One copy of the weights, one on each node, or one on each replica.
            copies = dict.fromkeys([1, dp // gcd(dp, max(per_node // (tp * cp), 1)), dp])
            eps = _divisors(gcd(tp * cp * dp, self._experts))
            for ep, dp_replicate, precision in product(eps, copies, self.precisions):
                yield Layout(tp, cp, dp, pp, ep, dp_replicate, precision=precision)

    def _allows(self, cp: int, pp: int) -> bool:
        tokens = self.planner.batch.length // cp
        is_local = cp <= self.planner.network.ranks_per_node and tokens >= FEWEST_PER_RANK
        if cp > 1 and not ((is_local or tokens >= _FEWEST_TOKENS) and self._has_cp_plan):
            return False
        return pp == 1 or (
            pp <= min(_MOST_STAGES, len(self.planner.analysis.units) or pp) and self._can_split(pp)
        )

    def _can_split(self, count: int) -> bool:
        if count not in self._splits:
            self._splits[count] = False
            with suppress(ValueError, NotImplementedError):
                self._splits[count] = bool(
                    self.planner.analysis.split(count, has_ep=self._experts > 1)
                )
        return self._splits[count]

    @cached_property
    def _tp_sizes(self) -> list[int]:
        """The sizes within a node at which the plan shards all of its blocks."""
        analysis = self.planner.analysis
        is_given = analysis.inside(lambda m: get_tp_plan(analysis.plan, type(m))) is not None
        try:
            resolved = analysis.resolve(2, 1)
        except ValueError:
            if analysis.plan is not None:
                raise
            return [1]
        sizes = [1]
        for tp in range(2, min(self.planner.network.ranks_per_node, _count_heads(resolved)) + 1):
            with suppress(ValueError):
                # An inferred plan gives way where it must, and a given one is refused.
                if is_given and tp > 2:
                    analysis.resolve(tp, 1)
                sizes.append(tp)
        analysis.resolved, analysis.tp_sizes = resolved, sizes
        return sizes

    @cached_property
    def _has_cp_plan(self) -> bool:
        with suppress(ValueError, NotImplementedError):
            return bool(self.planner.analysis.cp_entries)
        return False

    @cached_property
    def _experts(self) -> int:
        """The greatest ``ep`` that gives each rank equally many experts."""
        resolved = self.planner.analysis.resolved
        if resolved is not None and not resolved.bound_plan.expert_blocks:
            return 1
        with suppress(ValueError, NotImplementedError):
            return gcd(*(layer.count for layer in self.planner.analysis.experts)) or 1
        return 1


def _count_heads(resolved: ResolvedPlan) -> int:
    """Return the most ranks that all of a plan's blocks can be sharded over; 1 if it has none."""
    plan, modules = resolved.bound_plan, resolved.model_info.modules
    counts = [block.heads for block in plan.blocks]
    counts += [experts.layout.features for experts in plan.expert_blocks if experts.layout]
    counts += [vars(modules[name])["num_heads"] for name in plan.attention]
    return min(counts, default=1)


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _describe(layout: Layout) -> str:
    options = [f"{name}={value!r}" for name, value in layout.options.items()]
    options += [f"{layout.microbatches} micro-batches"] * (layout.microbatches > 1)
    options += ["activation checkpointing"] * layout.activation_checkpointing
    return ", ".join(options) or "no parallelism"
