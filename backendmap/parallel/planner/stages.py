"""The sections that each rank of a pipeline runs, and how many micro-batches it holds at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

from backendmap.core import fqn
from backendmap.parallel.pipeline import schedules
from backendmap.parallel.pipeline.split import StageSplit
from backendmap.parallel.pipeline.trace import CallId

# For each of a rank's stages, how many micro-batches have their activations there.
InFlight = tuple[int, ...]


def assign_stages(split: StageSplit, layers: Mapping[str, str], names: Sequence[str]) -> list[int]:
    """Return the stage of each of these sections, which are in the order of the forward pass.

    Args:
        layers: for each layer of the split, by its name in the model with wrappers, that without.
    """
    stages, calls = [0], Counter[str]()
    for name in names:
        layer = fqn.find_parent(name, layers)
        call = None if layer is None else split.locate(CallId(layers[layer], calls[name]))
        stages.append(stages[-1] if call is None else max(split.stages[call], stages[-1]))
        calls[name] += 1
    return stages[1:]


def check_microbatches(schedule: str, ranks: int, count: int) -> None:
    """Raise if torch's schedule cannot run so many micro-batches."""
    is_uneven = schedule.startswith("Interleaved") and count % max(count // ranks, 1)
    if is_uneven or (schedule == "DualPipeV" and count < 2 * ranks):
        raise ValueError(
            f'The schedule "{schedule}" cannot run {count} micro-batches on {ranks} ranks. Pass '
            f"microbatches={2 * ranks}, or a multiple of it."
        )


def defers_weights(schedule: str) -> bool:
    """Whether a schedule computes the weights' gradients in a later pass than the inputs'."""
    return schedule in ("InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV")


@lru_cache(maxsize=1024)
def list_in_flight(
    schedule: str, ranks: int, rank: int, count: int, *, defers: bool
) -> list[set[InFlight]]:
    """Return for each of a rank's stages what may be in flight during one of that stage's passes.

    Args:
        count: the number of micro-batches.
        defers: whether the weights' gradients come later, until which the activations stay.
    """
    name, later = schedules.choose_schedule(schedule, ranks, count, has_backward=True), ranks - rank
    if name in ("GPipe", "1F1B"):
        return [{(count if name == "GPipe" else min(count, later),)}]
    if name == "LoopedBFS":
        return [{(count, count)}] * 2
    if name in ("ZBVZeroBubble", "DualPipeV"):
        # The second stage is on the way back, so the first rank has the last stage too.
        second = 1 + rank + (name == "DualPipeV") * defers
        return [{(min(count, ranks + later - 1 + (name == "DualPipeV")), min(count, second))}] * 2
    # A round of micro-batches passes the first stage and then the second, and the other way back.
    size = count // max(count // ranks, 1)
    order = [step // size % 2 for step in range(2 * count)]
    ahead = size + (2 if name == "Interleaved1F1B" else 1) * (later - 1) + rank * defers
    held, found = [0, 0], [set[InFlight](), set[InFlight]()]
    for step in range(2 * count + ahead):
        if step < 2 * count:
            held[order[step]] += 1
            found[order[step]].add(tuple(held))
        if step >= ahead:
            found[1 - order[step - ahead]].add(tuple(held))
            held[1 - order[step - ahead]] -= 1
    return found
