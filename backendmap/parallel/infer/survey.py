"""The one trace of all layers, and what the traces that skip layers may be used for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.model.traversal import join_name
from backendmap.parallel.infer import expert_lists
from backendmap.parallel.infer.graph import upstream
from backendmap.parallel.infer.op_log import Event, View
from backendmap.parallel.infer.tracer import ModuleCall, Trace, run_trace
from backendmap.parallel.tensor.bound_plan import BoundTPPlan, TPBlock


def add_survey(traces: list[Trace]) -> list[Trace]:
    """Return traces of which the first has all layers, and the others skip only true repeats.

    Whatever the model raises propagates.
    """
    if not any(trace.skipped for trace in traces):
        return traces
    first = survey = traces[0]
    if first.skipped:
        survey = run_trace(first.proxy, first.inputs, training=first.training, keeps_values=False)
    keys = {} if expert_lists.find_expert_lists(survey) else _layer_keys(survey, set(first.groups))
    groups = {name: (first.groups[name], key) for name, key in keys.items()}

    def confirm(trace: Trace) -> Trace:
        if not all(keys.get(name, -1) == keys.get(other) for name, other in trace.skipped.items()):
            trace = run_trace(trace.proxy, trace.inputs, training=trace.training, groups=groups)
        return trace.in_full if _uses_skipped_layers(trace) else trace

    if survey is not first:
        survey.with_values = confirm(first)
    return [survey, *map(confirm, traces[1:])]


def _layer_keys(survey: Trace, layers: set[str]) -> dict[str, int]:
    """Number the residual layers of a chain, alike if they run the same operations."""
    calls = sorted((c for c in survey.calls if c.name in layers), key=lambda c: c.ops.start)
    numbers: dict[object, int] = {}
    # To the rest of the model, only such a layer looks like its absence: it passes its input on.
    return {
        call.name: numbers.setdefault(_operations(survey, call), len(numbers))
        for call in calls
        if len(survey.calls_of[call.name]) == 1 and _is_residual(call)
    }


def _is_residual(call: ModuleCall) -> bool:
    first = next(iter(call.nodes), None)
    return first is not None and first in upstream(call.results, call.nodes)


def _operations(trace: Trace, call: ModuleCall) -> object:
    """Return a call's operations, without the names and addresses of its layer."""
    numbers: dict[int, int] = {}
    log = trace.log

    def renumber(view: View) -> tuple[int, tuple[object, ...], bool]:
        return numbers.setdefault(view.storage, len(numbers)), view[1:], view.storage in log.kept

    return tuple(
        (
            op.func,
            op.args[0].removeprefix(call.name) if op.func is Event.LAYER else op.args,
            op.kwargs,
            op.is_branch,
            *map(renumber, (*op.inputs, *op.outputs)),
        )
        for op in log.ops[call.ops.start : call.ops.stop]
    )


def _uses_skipped_layers(trace: Trace) -> bool:
    """Whether other code calls a part of a layer that the trace skips, or reads its tensors."""
    used = [
        name
        for name, storage in trace.storages.items()
        if trace.log.readers.get(storage) or trace.reaches.get(name)
    ]
    parents = map(fqn.parent_name, (*used, *trace.calls_of))
    return any(fqn.find_parent(name, trace.skipped) for name in parents)


def check_block(trace: Trace, block: TPBlock, check: Callable[[Trace, TPBlock], None]) -> None:
    """Check a block on a trace, by its stand-in if the trace skips its layer."""
    layers = {fqn.find_parent(name, trace.skipped) for name in block.layers if trace.skipped}
    if not any(layers):
        check(trace, block)
        return
    if (layer := fqn.find_parent(block.owner, trace.skipped)) is not None:
        row = join_name(trace.skipped[layer], fqn.relative_name(block.row, layer))
        # An error is to name the block itself.
        with suppress(PlanError):
            check(trace, replace(block, row=row))
            return
    check(trace.in_full, block)


def shards_alike(trace: Trace, bound_plan: BoundTPPlan) -> bool:
    """Whether the plan shards each layer that the trace skips as it shards the stand-in."""
    styles: dict[str | None, dict[str, object]] = defaultdict(dict)
    layers = {*trace.skipped, *trace.skipped.values()}
    for name, style in bound_plan.styles():
        if (layer := fqn.find_parent(name, layers)) is not None:
            styles[layer][fqn.relative_name(name, layer)] = style
    are_inside = all(
        fqn.find_parent(name, layers) is None
        for block in bound_plan.blocks
        if fqn.find_parent(block.owner, layers) is None
        for name in block.layers
    )
    return are_inside and all(styles[name] == styles[to] for name, to in trace.skipped.items())
