"""Finding what a block's code must be told, so that it computes some heads as it does all."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, product
from operator import itemgetter
from typing import Any

from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.parallel.infer import candidates, dataflow, validate
from backendmap.parallel.infer.dataflow import BlockDataflow
from backendmap.parallel.infer.head_detection import HeadProbe, Heads
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.tensor.bound_plan import BoundTPPlan, TPBlock, too_few_heads_reason
from backendmap.parallel.tensor.head_partition import Segments
from backendmap.parallel.tensor.schema import BlockSpec

_MAX_CHANGES = 4
# The trials end by a count of tensor elements, because every rank must come to the same end.
_ELEMENTS = 5e9
_FEWEST_TRIALS, _MOST_TRIALS = 16, 150
# Which of the dimensions of a reshape that would do is taken for that of the heads.
_RESHAPE = candidates.Candidate("", "", [itemgetter(0), itemgetter(-1)], None)

Picks = list[Any]


def search_block(trace: Trace, flow: BlockDataflow, ranks: int | None) -> TPBlock:
    """Return a block that is proven for ``ranks``, or for a few numbers of them; or raise."""
    faults: list[PlanError] = []
    for heads in HeadProbe(trace, flow).readings():
        if ranks is not None and heads.heads < ranks:
            faults.append(PlanError(flow.row, too_few_heads_reason(heads.heads, ranks)))
            break
        finest = [heads.heads] * (heads.heads <= 256)
        # Some code, such as a squeeze(), fails only with one head on a rank.
        wishes = [[ranks]] if ranks else [[2, 3, *finest], [2]]
        for counts in wishes:
            try:
                return _Search(trace, flow, heads, counts).block()
            except PlanError as fault:
                faults.append(fault)
    raise faults[0]


class _Search:
    def __init__(self, trace: Trace, flow: BlockDataflow, heads: Heads, counts: list[int]) -> None:
        self._trace, self._row = trace, flow.row
        self._counts = sorted({count for count in counts if count <= heads.heads})
        self._width = trace.inventory.layers[flow.row].shape[1]
        self._fixed = _findings(flow, heads, self._width)
        self._choices = [*candidates.find_candidates(trace, flow, heads), _RESHAPE]
        self._modest = [choice.options[0] for choice in self._choices]
        self._faults: list[PlanError] = []

    def block(self) -> TPBlock:
        trials = min(max(_ELEMENTS / max(self._trace.elements, 1), _FEWEST_TRIALS), _MOST_TRIALS)
        fallback = None
        for trial, (changes, picks) in enumerate(self._candidates()):
            if trial >= trials or (fallback is not None and changes > 2):
                break
            # Correcting reshapes costs time on every call, so it is the last resort.
            if found := self._tried(picks, learn=fallback is None):
                found = self._least(picks, found)
                if not found.spec.reshapes:
                    return found
                fallback = found
        if fallback is None:
            raise self._faults[0]
        return fallback

    def _candidates(self) -> Iterator[tuple[int, Picks]]:
        """Yield the modest and the bold picks, and then each with more and more changes."""
        bold = [*(choice.bold for choice in self._choices[:-1]), self._modest[-1]]
        seen = set()
        for changes, start in product(range(_MAX_CHANGES + 1), (self._modest, bold)):
            for changed in combinations(range(len(start)), changes):
                others = ([o for o in self._choices[i].options if o != start[i]] for i in changed)
                for values in product(*others):
                    new = dict(zip(changed, values, strict=True))
                    picks = [new.get(index, pick) for index, pick in enumerate(start)]
                    if repr(picks) not in seen:
                        seen.add(repr(picks))
                        yield changes, picks

    def _least(self, picks: Picks, found: TPBlock) -> TPBlock:
        """Take back each pick that the proof does not need: its size may match by chance."""
        unusual = [index for index, pick in enumerate(picks) if pick != self._modest[index]]
        for index in unusual if len(unusual) > 1 else ():
            fewer = [*picks[:index], self._modest[index], *picks[index + 1 :]]
            if simpler := self._tried(fewer, learn=bool(found.spec.reshapes)):
                picks, found = fewer, simpler
        return found

    def _tried(self, picks: Picks, *, learn: bool) -> TPBlock | None:
        fields: dict[str, Any] = {**self._fixed, "tensors": dict(self._fixed["tensors"])}
        for choice, pick in zip(self._choices[:-1], picks, strict=False):
            if pick is not None:
                fields.setdefault(choice.field, {})[choice.key] = pick
        block = TPBlock(self._row, self._width, BlockSpec(style="row", **fields))
        options = {"until": block, "learn": picks[-1] if learn else None}
        try:
            for count in self._counts:
                validate.validate_plan(self._trace, BoundTPPlan([block]), count, **options)
            dataflow.check_gradient_sums(self._trace, block)
        except PlanError as fault:
            # Without its traceback, which would keep the run's tensors.
            self._faults.append(PlanError(fault.module, fault.cause))
            return None
        return block


def _shares(segments: Segments) -> Any:
    return segments[0][1] if len(segments) == 1 else list(segments)


def _findings(flow: BlockDataflow, heads: Heads, width: int) -> dict[str, Any]:
    """Return the entries that the dataflow has settled."""

    def short(name: str) -> str:
        return fqn.relative_name(name, flow.owner)

    loose = [p for p in flow.parameters if not any(fqn.is_within(p, n) for n in heads.norms)]
    cut = {name: heads.parameters[name] for name in loose if name in heads.parameters}
    return {
        "up": short(flow.row).count(".") + 1,
        "heads": None if heads.heads == width else heads.heads,
        "kv_heads": None if heads.kv_heads in (1, heads.heads) else heads.kv_heads,
        "columns": {short(name): _shares(found) for name, found in heads.columns.items()},
        "inner": [short(name) for name in flow.inner],
        "tensors": {short(name): (dim, _shares(found)) for name, (dim, found) in cut.items()},
        "shared": sorted(short(name) for name in loose if name not in cut),
        "gathered": {short(name): list(found) for name, found in heads.norms.items()},
    }
