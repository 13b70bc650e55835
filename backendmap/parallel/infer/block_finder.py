"""Searching once for all blocks that look alike, at a cost that does not grow with their depth."""

from __future__ import annotations

from dataclasses import replace

from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.parallel.infer import search
from backendmap.parallel.infer.dataflow import BlockDataflow
from backendmap.parallel.infer.excerpt import Excerpt
from backendmap.parallel.infer.expert_lists import is_index
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.infer.validate import Replay
from backendmap.parallel.tensor.bound_plan import BoundTPPlan, TPBlock


class BlockFinder:
    """Proposes a block for each dataflow. ``first_error`` then validates them in the whole model.

    The first block of each class is searched for by running the model up to it. If running its
    module alone gives the same result, the other blocks of that class run alone.
    """

    def __init__(self, trace: Trace, ranks: int | None) -> None:
        self.trace, self._ranks = trace, ranks
        self._known: dict[object, TPBlock | PlanError] = {}
        self._first: dict[object, tuple[BlockDataflow, TPBlock | PlanError]] = {}
        self._runs_alone: dict[object, bool] = {}
        self._excerpts: dict[tuple[Trace, type], dict[str, Excerpt]] = {}

    def block(self, dataflow: BlockDataflow) -> TPBlock:
        """Return the block for a dataflow, or raise the ``PlanError`` of its search."""
        key = self._cache_key(dataflow)
        if key not in self._known:
            self._known[key] = self._find(dataflow)
        found = self._known[key]
        if isinstance(found, PlanError):
            raise found
        return replace(found, row=dataflow.row)

    def _find(self, dataflow: BlockDataflow) -> TPBlock | PlanError:
        owner = self.trace.model_info.modules[dataflow.owner]
        kind = type(owner), fqn.relative_name(dataflow.row, dataflow.owner)
        if kind not in self._first:
            self._first[kind] = dataflow, self._search(dataflow, None)
            return self._first[kind][1]
        if kind not in self._runs_alone:
            # It does not if the code around it reads an attribute that the search patches.
            first, expected = self._first[kind]
            excerpt = self._excerpt(first)
            found = excerpt and _outcome(self._search(first, excerpt))
            self._runs_alone[kind] = found == _outcome(expected)
        return self._search(dataflow, self._excerpt(dataflow) if self._runs_alone[kind] else None)

    def _search(self, dataflow: BlockDataflow, excerpt: Excerpt | None) -> TPBlock | PlanError:
        try:
            return search.search_block(self._trace_of(dataflow), dataflow, self._ranks, excerpt)
        except PlanError as error:
            return error

    def _trace_of(self, dataflow: BlockDataflow) -> Trace:
        """Return a trace that has the values of the block's layers."""
        trace, layers = self.trace.with_values, (*dataflow.columns, dataflow.row)
        is_skipped = any(fqn.find_parent(name, trace.skipped) for name in layers)
        return self.trace.in_full if is_skipped else trace

    def _excerpt(self, dataflow: BlockDataflow) -> Excerpt | None:
        """Return the first call of the block's module, if it runs alone as it does in the model."""
        trace, owner = self._trace_of(dataflow), dataflow.owner
        model_info, unsharded = trace.model_info, BoundTPPlan()
        module = model_info.modules[owner]
        inside = {name for name, _ in module.named_modules(prefix=owner)}
        tensors = (*module.named_parameters(owner), *module.named_buffers(owner))
        holders = (fqn.parent_name(tie) for name, _ in tensors for tie in model_info.ties[name])
        call = trace.linears[dataflow.row][0].enclosing_call(owner)
        is_closed = inside <= model_info.modules.keys() and inside.issuperset(holders)
        if not is_closed or call is not trace.calls_of[owner][0]:
            return None
        if (key := (trace, type(module))) not in self._excerpts:
            self._excerpts[key] = Replay(trace, unsharded, 1, 0).record_excerpts(type(module))
        try:
            if (excerpt := self._excerpts[key].get(owner)) is not None:
                Replay(trace, unsharded, 1, 0, excerpt=excerpt).run()
        except PlanError:
            return None
        return excerpt

    def _cache_key(self, dataflow: BlockDataflow) -> object:
        model_info = self.trace.model_info
        owner = model_info.modules[dataflow.owner]
        names = (*dataflow.columns, dataflow.row, *dataflow.parameters, *dataflow.norms)
        shapes = [model_info.shapes.get(name) or model_info.layers.get(name) for name in names]
        numbers = [
            (name, value)
            for module in owner.modules()
            for name, value in vars(module).items()
            if type(value) in (int, bool) and not is_index(name, value)
        ]
        call = self.trace.linears[dataflow.row][0].enclosing_call(dataflow.owner)
        given = list(call.arguments)
        relative = [fqn.relative_name(name, dataflow.owner) for name in names]
        return type(owner), repr((relative, shapes, numbers, given, dataflow.arguments))


def _outcome(found: TPBlock | PlanError) -> object:
    return str(found) if isinstance(found, PlanError) else found.spec
