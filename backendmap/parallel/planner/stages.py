"""The sections that each rank of a pipeline runs, and how many micro-batches it holds at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from backendmap._compat.pipelining import list_actions
from backendmap.core import fqn
from backendmap.parallel.pipeline import schedules
from backendmap.parallel.pipeline.split import StageSplit
from backendmap.parallel.pipeline.trace import CallId


class Counts(NamedTuple):
    """How many micro-batches have left something on one stage.

    Attributes:
        held: their activations.
        deferred: also the gradients of their products, from which the weights' are yet to come.
        outputs: what they sent on, which most schedules keep until the step ends.
        gradients: what they sent back.
    """

    held: int = 1
    deferred: int = 0
    outputs: int = 0
    gradients: int = 0


class Pass(NamedTuple):
    """One pass of a rank, with the state of each of the rank's stages.

    Attributes:
        stage: the position of the running stage among those.
        letter: "F", "B", or "I" for a backward pass that leaves the weights for later.
        accumulates: whether the weights have gradients from an earlier pass.
    """

    stage: int
    letter: str
    counts: tuple[Counts, ...]
    accumulates: bool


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


@lru_cache(maxsize=256)
def list_passes(schedule: str, ranks: int, count: int, *, may_split: bool) -> list[set[Pass]]:
    """Return the passes of each rank on so many micro-batches, or raise if torch cannot run them.

    Args:
        may_split: whether a schedule that leaves the weights' gradients for later gets to do so.
    """
    name = schedules.choose_schedule(schedule, ranks, count, has_backward=True)
    owners = schedules.stage_ranks(name, ranks)
    if name == "1F1B":
        return [set(_iter_1f1b_passes(rank, ranks - rank, count)) for rank in owners]
    if name == "GPipe":
        orders = [[(rank, letter) for letter in "FB" for _ in range(count)] for rank in owners]
    else:
        with schedules.explain_microbatches(name, len(owners), count):
            orders = list_actions(name, owners, count)
    return [set(_follow_order(order, may_split=may_split)) for order in orders]


def _iter_1f1b_passes(stage: int, ahead: int, count: int) -> Iterator[Pass]:
    steady = min(count - ahead, 2)  # Later passes repeat those.
    order = [(stage, letter) for letter in "F" * ahead + "BF" * steady + "B" * ahead]
    for each in _follow_order(order, may_split=False):
        held, _, outputs, gradients = each.counts[0]
        # torch refers only to the last two outputs that it has sent, and to the last gradient.
        yield each._replace(counts=(Counts(held, 0, min(outputs, 2), min(gradients, 1)),))


def _follow_order(order: Sequence[tuple[int, str]], *, may_split: bool) -> Iterator[Pass]:
    stages = sorted({stage for stage, _ in order})
    done = {stage: Counter[str]() for stage in stages}
    for stage, given in order:
        # The first stage has no inputs' gradients to compute first.
        letter = given if may_split and stage else {"I": "B", "W": ""}.get(given, given)
        done[stage]["F"] += letter == "F"
        counts = (
            Counts(n["F"] - n["B"] - n["W"], n["I"] - n["W"], n["F"], n["B"] + n["I"])
            for n in done.values()
        )
        if letter in ("F", "B", "I"):
            accumulates = any(n["B"] or n["W"] for n in done.values())
            yield Pass(stages.index(stage), letter, tuple(counts), accumulates)
        done[stage][letter] += letter != "F"
