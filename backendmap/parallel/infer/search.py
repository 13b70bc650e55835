"""Searching for the patches with which a block's code runs correctly on a rank's local heads."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, product
from operator import itemgetter
from typing import Any

from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.parallel.infer import candidates, validate
from backendmap.parallel.infer.dataflow import BlockDataflow, check_gradient_sums
from backendmap.parallel.infer.excerpt import Excerpt
from backendmap.parallel.infer.head_detection import HeadProbe, Heads
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.tensor.bound_plan import BoundTPPlan, TPBlock, too_few_heads_reason
from backendmap.parallel.tensor.head_partition import Segments
from backendmap.parallel.tensor.schema import BlockSpec

_MAX_CHANGES = 4
# The trials end by a count of tensor elements, because every rank must reach the same result.
_ELEMENTS = 5e9
_FEWEST_TRIALS, _MOST_TRIALS = 16, 150
# Which of the dimensions of a reshape that would do is taken to count the heads.
_RESHAPE = candidates.Candidate("", "", [itemgetter(0), itemgetter(-1)], None)

Picks = list[Any]


def search_block(
    trace: Trace, dataflow: BlockDataflow, ranks: int | None, excerpt: Excerpt | None = None
) -> TPBlock:
    """Return a block that is validated for ``ranks``, or for a few numbers of ranks; or raise.

    Args:
        excerpt: the call of the block's module, to replay in place of the model up to there.
    """
    errors: list[PlanError] = []
    for heads in HeadProbe(trace, dataflow).iter_candidates():
        if ranks is not None and heads.heads < ranks:
            errors.append(PlanError(dataflow.row, too_few_heads_reason(heads.heads, ranks)))
            break
        finest = [heads.heads] * (heads.heads <= 256)
        # Some code, such as a squeeze(), fails only with one head on a rank.
        size_sets = [[ranks]] if ranks else [[2, 3, *finest], [2]]
        for counts in size_sets:
            try:
                return _Search(trace, dataflow, heads, counts, excerpt).block()
            except PlanError as error:
                errors.append(error)
    raise errors[0]


class _Search:
    """Tries combinations of candidates until the block is valid on each of ``counts`` ranks."""

    def __init__(
        self,
        trace: Trace,
        dataflow: BlockDataflow,
        heads: Heads,
        counts: list[int],
        excerpt: Excerpt | None,
    ) -> None:
        self._trace, self._row, self._excerpt = trace, dataflow.row, excerpt
        self._counts = sorted({count for count in counts if count <= heads.heads})
        self._width = trace.model_info.layers[dataflow.row].shape[1]
        self._fixed = _fixed_fields(dataflow, heads, self._width)
        self._candidates = [*candidates.find_candidates(trace, dataflow, heads), _RESHAPE]
        self._conservative = [candidate.options[0] for candidate in self._candidates]
        self._errors: list[PlanError] = []

    def block(self) -> TPBlock:
        trials = min(max(_ELEMENTS / max(self._trace.elements, 1), _FEWEST_TRIALS), _MOST_TRIALS)
        fallback = None
        for trial, (changes, picks) in enumerate(self._iter_picks()):
            if trial >= trials or (fallback is not None and changes > 2):
                break
            # Correcting reshapes costs time on every call, so it is the last resort.
            if found := self._try_picks(picks, learn=fallback is None):
                found = self._minimize(picks, found)
                if not found.spec.reshapes:
                    return found
                fallback = found
        if fallback is None:
            raise self._errors[0]
        return fallback

    def _iter_picks(self) -> Iterator[tuple[int, Picks]]:
        """Yield the conservative and the aggressive picks, then each with more and more changes."""
        aggressive = [
            *(candidate.aggressive for candidate in self._candidates[:-1]),
            self._conservative[-1],
        ]
        seen = set()
        for changes, start in product(range(_MAX_CHANGES + 1), (self._conservative, aggressive)):
            for changed in combinations(range(len(start)), changes):
                others = (
                    [o for o in self._candidates[i].options if o != start[i]] for i in changed
                )
                for values in product(*others):
                    new = dict(zip(changed, values, strict=True))
                    picks = [new.get(index, pick) for index, pick in enumerate(start)]
                    if repr(picks) not in seen:
                        seen.add(repr(picks))
                        yield changes, picks

    def _minimize(self, picks: Picks, found: TPBlock) -> TPBlock:
        """Undo each pick that validation does not need: its size may match by chance."""
        unusual = [index for index, pick in enumerate(picks) if pick != self._conservative[index]]
        for index in unusual if len(unusual) > 1 else ():
            fewer = [*picks[:index], self._conservative[index], *picks[index + 1 :]]
            if simpler := self._try_picks(fewer, learn=bool(found.spec.reshapes)):
                picks, found = fewer, simpler
        return found

    def _try_picks(self, picks: Picks, *, learn: bool) -> TPBlock | None:
        fields: dict[str, Any] = {**self._fixed, "tensors": dict(self._fixed["tensors"])}
        for candidate, pick in zip(self._candidates[:-1], picks, strict=False):
            if pick is not None:
                fields.setdefault(candidate.field, {})[candidate.key] = pick
        block = TPBlock(self._row, self._width, BlockSpec(style="row", **fields))
        options = {"until": block, "learn": picks[-1] if learn else None, "excerpt": self._excerpt}
        try:
            for count in self._counts:
                validate.validate_plan(self._trace, BoundTPPlan([block]), count, **options)
            check_gradient_sums(self._trace, block)
        except PlanError as error:
            # Without its traceback, which would keep the run's tensors.
            self._errors.append(PlanError(error.module, error.cause))
            return None
        return block


def _to_shard_by(segments: Segments) -> Any:
    return segments[0][1] if len(segments) == 1 else list(segments)


def _fixed_fields(dataflow: BlockDataflow, heads: Heads, width: int) -> dict[str, Any]:
    """Return the fields of the ``BlockSpec`` that dataflow and head detection have determined."""

    def short(name: str) -> str:
        return fqn.relative_name(name, dataflow.owner)

    outside_norms = [
        p for p in dataflow.parameters if not any(fqn.is_within(p, n) for n in heads.norms)
    ]
    sharded = {name: heads.parameters[name] for name in outside_norms if name in heads.parameters}
    return {
        "up": short(dataflow.row).count(".") + 1,
        "heads": None if heads.heads == width else heads.heads,
        "kv_heads": None if heads.kv_heads in (1, heads.heads) else heads.kv_heads,
        "columns": {short(name): _to_shard_by(found) for name, found in heads.columns.items()},
        "inner": [short(name) for name in dataflow.inner],
        "tensors": {
            short(name): (dim, _to_shard_by(found)) for name, (dim, found) in sharded.items()
        },
        "shared": sorted(short(name) for name in outside_norms if name not in sharded),
        "gathered": {short(name): list(found) for name, found in heads.norms.items()},
    }
