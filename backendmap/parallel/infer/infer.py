"""From runs of the stand-in to a scheme of which every part is proven."""

from __future__ import annotations

import re
from dataclasses import replace
from math import prod

from backendmap.core import fqn
from backendmap.core.fqn import PlanError, wildcard_indices
from backendmap.parallel.infer import dataflow, search, validate, vocabulary
from backendmap.parallel.infer.dataflow import BlockDataflow
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.tensor.bound_plan import BoundTPPlan, TPBlock


class BlockFinder:
    """Searches once for all blocks that look alike. ``fault_in`` then tries each."""

    def __init__(self, trace: Trace, ranks: int | None) -> None:
        self.trace, self._ranks = trace, ranks
        self._known: dict[object, TPBlock | PlanError] = {}

    def block(self, flow: BlockDataflow) -> TPBlock:
        key = self._likeness(flow)
        if key not in self._known:
            try:
                self._known[key] = search.search_block(self.trace, flow, self._ranks)
            except PlanError as fault:
                self._known[key] = fault
        found = self._known[key]
        if isinstance(found, PlanError):
            raise found
        return replace(found, row=flow.row)

    def _likeness(self, flow: BlockDataflow) -> object:
        inventory = self.trace.inventory
        owner = inventory.modules[flow.owner]
        names = (*flow.columns, flow.row, *flow.parameters, *flow.norms)
        shapes = [inventory.shapes.get(name) or inventory.layers.get(name) for name in names]
        numbers = [
            (name, value)
            for module in owner.modules()
            for name, value in vars(module).items()
            if type(value) in (int, bool) and not ("layer" in name or name.endswith(("idx", "id")))
        ]
        call = self.trace.linears[flow.row][0].call_of(flow.owner)
        given = list(call.arguments)
        relative = [fqn.relative_name(name, flow.owner) for name in names]
        return type(owner), repr((relative, shapes, numbers, given, flow.arguments))


def infer_tp_plan(traces: list[Trace], ranks: int | None) -> BoundTPPlan:
    """Return all that can be proven for ``ranks``; with None, for a few numbers of ranks."""
    trace, scheme = traces[0], BoundTPPlan()
    inventory = trace.inventory
    vocabulary.add_vocab_layers(trace, scheme)
    flows = []
    for row in trace.linears:
        try:
            flows.append(dataflow.trace_dataflow(trace, row))
        except dataflow.NotABlockError:
            continue
        except PlanError as fault:
            _explain(scheme, [*trace.sources[row], row], fault)

    def priority(flow: BlockDataflow) -> tuple[int, int]:
        weights = sum(prod(inventory.layers[name].shape) for name in (*flow.columns, flow.row))
        return -len(flow.owner.split(".")) * bool(flow.owner), -weights

    finder, taken = BlockFinder(trace, ranks), set(scheme.alone)
    for flow in sorted(flows, key=priority):
        layers = [*flow.columns, flow.row]
        if taken.isdisjoint(layers):
            try:
                scheme.blocks.append(finder.block(flow))
                taken.update(layers)
            except PlanError as fault:
                _explain(scheme, layers, fault)
    order = {name: index for index, name in enumerate(inventory.modules)}
    scheme.blocks.sort(key=lambda block: order[block.row])

    scheme.leave_too_small(inventory, ranks or 2)
    while (found := first_error(traces, scheme, ranks or 2)) is not None:
        scheme = _without_culprit(traces, scheme, found, ranks or 2)
    split = {name for name, _ in scheme.styles()}
    split |= {fqn.parent_name(b.path(name)) for b in scheme.blocks for name in b.spec.tensors}
    known = scheme.whole | inventory.odd
    scheme.whole = {
        name: known.get(name) or _why_alone(trace, name)
        for name in inventory.modules
        if name not in split and (name in inventory.layers or name in inventory.odd)
    }
    return scheme


def first_error(traces: list[Trace], scheme: BoundTPPlan, ranks: int) -> PlanError | None:
    """Return the first thing that goes wrong when the whole scheme is applied."""
    for trace in traces:
        for name in scheme.alone:
            if name in trace.reached_into:
                return PlanError(name, dataflow.READ_DIRECTLY)
        for block in scheme.blocks:
            try:
                dataflow.check_gradient_sums(trace, block)
            except PlanError as fault:
                mismatch = validate.MismatchError(fault.module, fault.cause)
                mismatch.block = block
                return mismatch
        try:
            if scheme.blocks or scheme.alone:
                validate.validate_plan(trace, scheme, ranks)
        except PlanError as fault:
            return fault
    return None


def _without_culprit(
    traces: list[Trace], scheme: BoundTPPlan, fault: PlanError, ranks: int
) -> BoundTPPlan:
    """Leave out the blocks like the one at fault; if that is unknown, whichever mends it."""

    def without(like: TPBlock | None, *, alone: bool = False) -> BoundTPPlan:
        gone = [b for b in scheme.blocks if like is not None and b.spec is like.spec]
        kept = [block for block in scheme.blocks if block not in gone]
        smaller = BoundTPPlan(kept, {} if alone else scheme.alone, dict(scheme.whole))
        layers = [name for block in gone for name in block.layers]
        _explain(smaller, [*layers, *(scheme.alone if alone else ())], fault, insist=True)
        return smaller

    if isinstance(fault, validate.MismatchError) and fault.block is not None:
        return without(fault.block)
    kinds = list({id(block.spec): block for block in scheme.blocks}.values())
    options = [without(None, alone=True)] * bool(scheme.alone) + list(map(without, kinds))
    mended = (option for option in options if first_error(traces, option, ranks) is None)
    return next(mended, options[0])


def _explain(
    scheme: BoundTPPlan, layers: list[str], fault: PlanError, *, insist: bool = False
) -> None:
    # Without indices, the reason reads the same for each layer, and the plan gives it once.
    reason = re.sub(r"(?<=\w\.)\d+(?=\.[^\d\s])", "*", str(fault))
    for name in layers:
        if insist or name not in scheme.whole:
            scheme.whole[name] = reason


def _why_alone(trace: Trace, name: str) -> str:
    if name in trace.reached_into:
        return dataflow.READ_DIRECTLY
    if trace.inventory.is_a(name, "embedding"):
        return "it is not the vocabulary's table"
    if name not in trace.linears:
        return "the example inputs do not run it"
    sinks = trace.reaches[name]
    if None in sinks:
        return "its output reaches the model's output, and no column layers alone feed it"
    if all(event.blind for event in trace.linears[name]):
        return "it runs with autograd off, as under no_grad or a reentrant checkpoint"
    if not sinks:
        return "no gradient flows from its output to another linear"
    if len(sinks) > 1:
        return "its output reaches several linears, and no column layers alone feed it"
    return f"its output reaches {wildcard_indices(sinks[0] or '')}, which cannot be its row layer"
