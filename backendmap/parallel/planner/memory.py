"""The peak memory of one rank in a training step, from its sections and its weights.

The gathers and reductions are those of FSDP2, as the backend "hf" runs it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import mul
from typing import NamedTuple

from backendmap.optim import grad_buckets, owner_plan
from backendmap.parallel.planner.holdings import Holding, Run, Storage, WeightBytes, add_bytes
from backendmap.parallel.planner.layout import Layout
from backendmap.parallel.planner.optimizer_costs import OptimizerCosts
from backendmap.parallel.planner.profile import SectionCosts
from backendmap.parallel.planner.stages import InFlight


class Usage(NamedTuple):
    """The bytes at one moment, besides the weights and the optimizer's state."""

    gradients: float
    activations: float
    buffers: float


Layer = tuple[Run, SectionCosts, WeightBytes]


@dataclass(frozen=True)
class Rank:
    """One rank's part of a step.

    Attributes:
        costs: those of each section of the profile.
        in_flight: see `list_in_flight`.
        links: for each of its stages, the bytes that it receives and that it sends, forward.
        defers: whether a backward pass leaves the weights' gradients to a later one.
    """

    layout: Layout
    storage: Storage
    holding: Holding
    costs: Sequence[SectionCosts]
    in_flight: Sequence[Collection[InFlight]] = ({(1,)},)
    links: Sequence[tuple[float, float]] = ((0, 0),)
    defers: bool = False

    @property
    def accumulates(self) -> bool:
        """Whether a backward pass finds the gradients of an earlier one."""
        return self.layout.microbatches * len(self.holding.stages) > 1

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
        saved = [sum(c.saved * run.length for run, c, _ in own) for own in self.stages]
        found = [self._during_update(optimizer)]
        for index, layers in enumerate(self.stages):
            held = max(sum(map(mul, counts, saved)) for counts in self.in_flight[index])
            # GPipe's first backward pass is the last with all micro-batches in flight.
            is_first = self.in_flight[index] == {(self.layout.microbatches,) * len(saved)}
            others, (received, sent) = held - saved[index], self.links[index]
            if self.defers:  # Nothing is freed, and the gradient of each weight's product stays.
                products = sum(c.amounts["products"] * run.length for run, c, _ in layers)
                held += products * max(max(counts) for counts in self.in_flight[index])
            passes = [(held, self.accumulates and not is_first)]
            passes += [(others, True)] * (is_first and self.accumulates)
            found += self._iter_forward(layers, others + received + sent, accumulates=passes[0][1])
            for activations, accumulates in passes:
                start = activations + sent + max(received, sent)
                found += self._iter_backward(layers, start, accumulates=accumulates)
        return max(found, key=sum)

    def _iter_forward(
        self, layers: Sequence[Layer], activations: float, *, accumulates: bool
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
        self, layers: Sequence[Layer], activations: float, *, accumulates: bool
    ) -> Iterator[Usage]:
        gradients, buffers = self.total.trained * accumulates, self.root.gathered_wide
        # A reduce-scatter's input is freed when the next one begins.
        last = 0.0
        units = [sizes.gathered for run, _, sizes in layers if run.is_unit]
        for run, costs, sizes in reversed(layers):
            del units[len(units) - run.is_unit :]
            prefetched = sum(units[-1:]) * (self.layout.shards > 1)
            activations -= costs.saved * run.length
            own = (sizes.gathered + sizes.experts_gathered) * run.is_unit
            is_kept = sizes.reduced + sizes.experts_reduced or not accumulates
            moment = costs.backward if is_kept else costs.accumulating
            during = Usage(gradients + moment.gradients, activations + moment.activations, buffers)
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
            kept = (sizes.trained if run.is_unit else sizes.whole) * (not accumulates)
            gradients += (kept + sizes.reduced * (not run.is_unit) + costs.pending) * run.length
            buffers += sizes.bucketed * run.length
        buffers -= self.root.gathered_wide
        yield Usage(gradients, activations, buffers + self.root.reduced)
        if self.total.averaged:
            bucket = min(grad_buckets.BUCKET_BYTES, self.total.whole)
            late = next((sizes.bucketed for _, _, sizes in layers if sizes.trained), 0)
            bucket = max(bucket / grad_buckets.FEWEST_BUCKETS, self.largest.whole)
            yield Usage(self.total.trained, activations, buffers - late + bucket)

    def _during_update(self, optimizer: OptimizerCosts) -> Usage:
        at_once, largest = self.total.trained, self.largest.trained
        exchanged = 0.0
        if optimizer.needs_full and self.layout.stage_ranks > 1:
            largest = self.largest.unsharded
            owned = self.total.unsharded / self.layout.stage_ranks + largest
            at_once = max(min(owner_plan.BUCKET_BYTES, owned), largest)
            # The full weights and their gradients, and the two sides of their all-to-all.
            exchanged = 2 * at_once + 4 * min(at_once, owner_plan.BUCKET_BYTES)
        temporary = optimizer.temporary * at_once + optimizer.temporary_of_largest * largest
        return Usage(self.total.trained, 0, exchanged + temporary)
