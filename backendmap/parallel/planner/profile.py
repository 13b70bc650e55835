"""A recorded step, reduced to a few sums for each section, from which any layout's follow."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from backendmap.parallel.cost_model import ring_share
from backendmap.parallel.planner.recorder import Allocation, Recorder, SectionLog
from backendmap.parallel.planner.sharding import Gradient, Sharding, Share

# Activations; the gradients of weights that autograd still holds; and those that it has finished.
_ACTIVATIONS, _PENDING, _FINISHED = range(3)


class Moment(NamedTuple):
    """The bytes at one moment of a section's backward pass, above those of other sections."""

    activations: float
    gradients: float


class SectionCosts(NamedTuple):
    """What one section costs the fullest rank for one micro-batch.

    Attributes:
        kept: the bytes of activations that its forward pass adds.
        forward: their peak in that pass.
        saved: the bytes of activations that its backward pass frees.
        backward: the peak of that pass, if its gradients are kept.
        accumulating: the same, if they are added to earlier ones and freed.
        pending: the bytes of gradients that it leaves to a section with a tied weight.
        amounts: its "flops", the bytes that its other operations have "moved", and its traffic.
        operations: how many it launches.
    """

    kept: float
    forward: float
    saved: float
    backward: Moment
    accumulating: Moment
    pending: float
    amounts: dict[str, float]
    operations: int


@dataclass
class Profile:
    """A step on one micro-batch.

    Attributes:
        names: the layer that begins each section; "" for what precedes the first.
        rows: the rows of the recorded batch.
        routed: see `Sharding`.
        unused: the ids of the trainable weights that get no gradient.
        has_recomputed: whether it has activation checkpoints.
        has_loss: whether the model returns its loss.
    """

    names: list[str]
    rows: int
    routed: float
    unused: set[int]
    has_recomputed: bool
    has_loss: bool
    _logs: list[SectionLog]
    _columns: list[tuple[Share, int]]
    # For each pass of each section, the bytes in each column at its start, its peaks and its end.
    _passes: dict[int, torch.Tensor]
    _costs: dict[Sharding, list[SectionCosts]] = field(default_factory=dict)

    @classmethod
    def of(cls, recorder: Recorder, rows: int, unused: set[int], *, has_loss: bool) -> Profile:
        events: list[tuple[int, Any]] = [*recorder.events, (0, None)]
        columns = {_get_column(each): None for sign, each in events if sign}
        positions = {column: at for at, column in enumerate(columns)}
        held, passes = [0] * len(columns), {}
        moments: list[list[int]] = []
        for (sign, each), (following, _) in pairwise(events):
            if not sign:
                moments = passes[each] = [list(held)]
            else:
                held[positions[_get_column(each)]] += sign * each.nbytes
            if not following or sign > following:
                moments.append(list(held))
        tables = {key: torch.tensor(found, dtype=torch.float64) for key, found in passes.items()}
        names = [section.name for section in recorder.sections]
        facts = names, rows, recorder.routed / rows, unused, recorder.has_recomputed, has_loss
        return cls(*facts, recorder.sections, list(columns), tables)

    def find_twin(self, index: int) -> int:
        """Return the section that ran in place of this one, which may be itself."""
        twin = self._logs[index].twin
        return index if twin is None else twin

    def costs(self, sharding: Sharding) -> list[SectionCosts]:
        """Return the costs of each section."""
        if sharding not in self._costs:
            factors = torch.zeros(len(self._columns), 3, dtype=torch.float64)
            scales = [share.scale(sharding) for share, _ in self._columns]
            kinds = [kind for _, kind in self._columns]
            factors[range(len(scales)), kinds] = torch.tensor(scales, dtype=torch.float64)
            found: list[SectionCosts] = []
            for at, twin in enumerate(log.twin for log in self._logs):
                found.append(self._evaluate(at, factors, sharding) if twin is None else found[twin])
            self._costs[sharding] = found
        return self._costs[sharding]

    def _evaluate(self, index: int, factors: torch.Tensor, sharding: Sharding) -> SectionCosts:
        forward = (self._passes[index] @ factors[:, _ACTIVATIONS]).tolist()
        backward = self._passes[~index] @ factors
        start, end = backward[0].tolist(), backward[-1].tolist()
        backward -= backward.new_tensor([end[_ACTIVATIONS], *start[_PENDING:]])
        own, pending, finished = backward[int(backward.sum(1).argmax())].tolist()
        return SectionCosts(
            forward[-1] - forward[0],
            max(forward) - forward[0],
            start[_ACTIVATIONS] - end[_ACTIVATIONS],
            Moment(own, pending + finished),
            Moment(*backward[int(backward[:, :_FINISHED].sum(1).argmax()), :_FINISHED].tolist()),
            end[_PENDING] - start[_PENDING],
            _sum_amounts(self._logs[index], sharding),
            self._logs[index].operations,
        )


def _get_column(allocation: Allocation) -> tuple[Any, int]:
    if isinstance(allocation.share, Gradient):
        return allocation.share, _FINISHED
    return allocation.share, _PENDING if allocation.is_gradient else _ACTIVATIONS


def _sum_amounts(log: SectionLog, sharding: Sharding) -> dict[str, float]:
    amounts: dict[str, float] = defaultdict(float)
    for kind, counts in log.amounts.items():
        amounts[kind] = sum(share.scale(sharding) * count for share, count in counts.items())
    amounts["tp"] *= ring_share(sharding.tp)
    amounts["ep"] *= ring_share(sharding.ep)
    for call, is_backward in log.attention if sharding.cp > 1 else ():
        (ulysses, ring), (queries, keys) = call.degrees(sharding), call.local_bytes(sharding)
        amounts["ulysses"] += ring_share(ulysses) * (2 * queries + keys)
        # The keys' gradients follow them, in at least float32.
        amounts["ring"] += (ring - 1) * keys * (1 + is_backward * max(4 // call.itemsize, 1))
    return amounts
