"""The peak memory of one rank in a training step, from its sections and its weights.

The gathers and reductions are those of FSDP2, as the backend "hf" runs it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import mul
from typing import NamedTuple

from backendmap.optim import grad_buckets, owner_plan
from backendmap.parallel.cost_model import ring_share
from backendmap.parallel.planner.holdings import Holding, Run, WeightBytes, WeightStorage, add_bytes
from backendmap.parallel.planner.layout import Layout
from backendmap.parallel.planner.optimizer_costs import OptimizerCosts
from backendmap.parallel.planner.profile import SectionCosts
from backendmap.parallel.planner.stages import Pass


class Usage(NamedTuple):
    """The bytes at one moment, besides the weights and the optimizer's state."""

    gradients: float
    activations: float
    buffers: float


class Link(NamedTuple):
    """The bytes of a stage's input and output, and what both passes send to other ranks."""

    received: float = 0
    sent: float = 0
    traffic: float = 0


Layer = tuple[Run, SectionCosts, WeightBytes]


@dataclass(frozen=True)
class Rank:
    """One rank's part of a step.

    Attributes:
        costs: those of each section of the profile.
        links: those of each of its stages.
    """

    layout: Layout
    storage: WeightStorage
    holding: Holding
    costs: Sequence[SectionCosts]
    passes: Collection[Pass] = ()
    links: Sequence[Link] = (Link(),)

    @cached_property
    def runs(self) -> list[Run]:
        return self.holding.runs

    @cached_property
    def stages(self) -> list[list[Layer]]:
        """Each stage's runs, with the costs and the weights of one of their sections."""
        return [
            [(run, self.costs[run.section or 0], run.group.measure(self.storage)[0]) for run in own]
            for own in self.holding.stages
        ]

    @cached_property
    def total(self) -> WeightBytes:
        return add_bytes((run.group.measure(self.storage)[0], run.length) for run in self.runs)

    @cached_property
    def root(self) -> WeightBytes:
        own = (run for run in self.runs if not run.is_unit)
        return add_bytes((run.group.measure(self.storage)[0], run.length) for run in own)

    @cached_property
    def largest(self) -> WeightBytes:
        found = (run.group.measure(self.storage)[1] for run in self.runs)
        return WeightBytes(*map(max, zip(*found, strict=True)))

    def count_state(self, optimizer: OptimizerCosts) -> float:
        """Return the bytes of the optimizer's state."""
        if not optimizer.needs_full:
            return optimizer.state * self.total.trained
        owned = self.total.unsharded / self.layout.stage_ranks + self.largest.unsharded
        return optimizer.state * min(owned, self.total.unsharded)

    def find_peak(self, optimizer: OptimizerCosts) -> Usage:
        """Return the usage at the step's fullest moment."""
        sizes = [
            (
                sum(costs.saved * run.length for run, costs, _ in layers),
                sum(costs.amounts["products"] * run.length for run, costs, _ in layers),
                *(link.sent, link.received),
            )
            for layers, link in zip(self.stages, self.links, strict=True)
        ]
        fullest: dict[tuple[int, str, bool], float] = {}
        for stage, letter, counts, accumulates in self.passes:
            held = sum(map(mul, chain(*counts), chain(*sizes)))
            key = stage, letter, accumulates
            fullest[key] = max(held, fullest.get(key, 0))
        found = [self._during_update(optimizer)]
        for (stage, letter, accumulates), held in fullest.items():
            layers, (received, sent, _) = self.stages[stage], self.links[stage]
            if letter == "F":
                found += self._iter_forward(layers, held - sizes[stage][0] + received, accumulates)
            else:  # The gradient that has arrived, and the one that runs through the layers.
                start = held + sent + max(received, sent)
                found += self._iter_backward(layers, start, accumulates, is_split=letter == "I")
        return max(found, key=sum)

    def _iter_forward(
        self, layers: Sequence[Layer], activations: float, accumulates: bool
    ) -> Iterator[Usage]:
        gradients, root = self.total.trained * accumulates, self.root.gathered_wide
        is_sent = self.layout.shards > 1
        # An all-gather's output is freed when the next one's has been copied out.
        last = root * is_sent
        # The root's weights arrive in half precision, and are widened one at a time.
        rounding = (self.root.gathered < root) * is_sent * self.largest.gathered_wide
        yield Usage(gradients, activations, max(root + last, root / 2 + last + rounding))
        for run, costs, sizes in layers:
            gathered = (sizes.gathered + sizes.experts_gathered) * run.is_unit
            if gathered and not run.is_inner:
                output = max(sizes.gathered * is_sent, sizes.experts_gathered)
                yield Usage(gradients, activations, root + last + output)
                last = output
            if not run.is_inner:
                yield Usage(gradients, activations + costs.forward, root + gathered + last)
            activations += costs.kept * run.length

    def _iter_backward(
        self, layers: Sequence[Layer], activations: float, accumulates: bool, *, is_split: bool
    ) -> Iterator[Usage]:
        gradients, buffers = self.total.trained * accumulates, self.root.gathered_wide
        # A reduce-scatter's input is freed when the next one begins.
        last = 0.0
        units = [sizes.gathered for run, _, sizes in layers if run.is_unit]
        for run, costs, sizes in reversed(layers):
            del units[len(units) - run.is_unit :]
            prefetched = sum(units[-1:]) * (self.layout.shards > 1)
            # A pass for the inputs alone frees nothing, and keeps each product's gradient.
            kept = (costs.saved + costs.amounts["products"]) * is_split
            activations += (kept - costs.saved) * run.length
            own = (sizes.gathered + sizes.experts_gathered) * run.is_unit
            is_kept = sizes.reduced + sizes.experts_reduced or not accumulates
            moment = costs.backward if is_kept else costs.accumulating
            running = max(moment.activations - kept, 0)
            during = Usage(gradients + moment.gradients, activations + running, buffers)
            if not run.is_inner:
                yield during._replace(buffers=buffers + own + prefetched + last)
                if sizes.experts_reduced:
                    yield Usage(
                        gradients + sizes.experts_reduced,
                        activations + max(costs.saved, moment.activations),
                        buffers + sizes.gathered + prefetched + sizes.experts_reduced,
                    )
                if run.is_unit and sizes.reduced:
                    reducing = gradients + sizes.reduced + sizes.whole * (not accumulates)
                    yield Usage(reducing, activations, buffers + prefetched + sizes.reduced)
            last = sizes.reduced if run.is_unit else last
            new = (sizes.trained if run.is_unit else sizes.whole) * (not (accumulates or is_split))
            gradients += (new + sizes.reduced * (not run.is_unit) + costs.pending) * run.length
            buffers += sizes.bucketed * run.length
        buffers -= self.root.gathered_wide
        yield Usage(gradients, activations, buffers + self.root.reduced)
        if self.total.averaged:
            late = next((sizes.bucketed for _, _, sizes in layers if sizes.trained), 0)
            bucket = min(grad_buckets.BUCKET_BYTES, self.total.whole)
            bucket = max(bucket / grad_buckets.FEWEST_BUCKETS, self.largest.whole)
            yield Usage(self.total.trained, activations, buffers - late + bucket)

    def _during_update(self, optimizer: OptimizerCosts) -> Usage:
        at_once, largest = self.total.trained, self.largest.trained
        exchanged = 0.0
        if optimizer.needs_full and self.layout.stage_ranks > 1:
            largest = self.largest.unsharded
            owned = self.total.unsharded / self.layout.stage_ranks
            at_once = max(min(owner_plan.BUCKET_BYTES, owned), largest)
            sent = ring_share(self.layout.stage_ranks) * min(at_once, owner_plan.BUCKET_BYTES)
            # The full weights and their gradients, and the two sides of their all-to-all.
            exchanged = 2 * at_once + 4 * sent
        temporary = optimizer.temporary * at_once + optimizer.temporary_of_largest * largest
        return Usage(self.total.trained, 0, exchanged + temporary)
