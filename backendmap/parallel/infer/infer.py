"""Inferring a bound plan from traces of the proxy model, and validating all of it."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod

from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.infer import survey, user_code, validate, vocabulary
from backendmap.parallel.infer.block_finder import BlockFinder
from backendmap.parallel.infer.dataflow import (
    READ_DIRECTLY,
    BlockDataflow,
    NotABlockError,
    check_gradient_sums,
    trace_dataflow,
)
from backendmap.parallel.infer.expert_lists import blocks_of_idle_members
from backendmap.parallel.infer.experts import ExpertFinder
from backendmap.parallel.infer.soundness import SoundnessCheck
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.multihead.plan import add_attention, attention_outputs, find_attention
from backendmap.parallel.tensor.bound_plan import BoundTPPlan, TPBlock
from backendmap.parallel.tensor.styles import GatheredColwiseParallel


@validate.suppress_logging()
def infer_tp_plan(traces: list[Trace], ranks: int | None, has_ep: bool = False) -> BoundTPPlan:
    """Return all sharding that is valid for ``ranks``; with None, for a few numbers of ranks.

    Args:
        has_ep: whether to leave the experts whole that expert parallelism can place.
    """
    trace, bound_plan = traces[0], BoundTPPlan()
    model_info, experts = trace.model_info, ExpertFinder(trace.proxy, traces)
    layers = experts.layers() if has_ep else []
    placed = placed_members(layers)
    vocabulary.add_vocab_layers(trace, bound_plan)
    vocabulary.add_expert_tables(trace, bound_plan)
    rows = [row for row in trace.linears if not fqn.find_parent(row, placed)]
    add_blocks(traces, bound_plan, rows, experts.lists, ranks)
    taken = {name for name, _ in bound_plan.styles()} | placed | trace.read_directly
    for name in (layer.path(member) for layer in experts.lists for member in layer.members):
        # An expert that is one linear has no features inside it.
        if model_info.is_a(name, "linear") and not (name in taken or model_info.tied_layers(name)):
            bound_plan.standalone[name] = GatheredColwiseParallel

    bound_plan.replicate_too_small(model_info, ranks or 2)
    while (found := first_error(traces, bound_plan, ranks or 2)) is not None:
        bound_plan = _drop_failing_blocks(traces, bound_plan, found, ranks or 2)
    bound_plan.experts = layers
    reasons = experts.add_blocks(bound_plan, ranks or 2)
    reasons |= add_attention(find_attention(model_info), model_info, traces, bound_plan, ranks or 2)
    sharded = {name for name, _ in bound_plan.styles()} | attention_outputs(bound_plan)
    sharded |= {fqn.parent_name(b.path(name)) for b in bound_plan.blocks for name in b.spec.tensors}
    known = bound_plan.replicated | model_info.unsupported | reasons
    bound_plan.replicated = {
        name: known.get(name) or _replicated_reason(trace, name)
        for name in model_info.modules
        if name not in sharded and (name in model_info.layers or name in known)
        if not fqn.find_parent(name, placed)
    }
    return bound_plan


def placed_members(layers: list[ExpertLayer]) -> set[str]:
    """Return the members of the lists whose experts expert parallelism places."""
    return {layer.path(name) for layer in layers if layer.call for name in layer.members}


def add_blocks(
    traces: list[Trace],
    bound_plan: BoundTPPlan,
    rows: list[str],
    lists: list[ExpertLayer],
    ranks: int | None,
) -> None:
    """Add the sound blocks that end in these linears, also for those experts that got no token."""
    trace, model_info, dataflows = traces[0], traces[0].model_info, []
    members = {layer.path(name) for layer in lists for name in layer.members}
    if traces[-1].training and not trace.training:
        # A list may have a path for inference under no_grad, which leaves no graph to follow.
        unseen = [
            row
            for row in rows
            if all(call.no_grad for call in trace.linears[row])
            if row in traces[-1].linears and fqn.find_parent(row, members)
        ]
        if unseen:
            add_blocks(traces[::-1], bound_plan, unseen, lists, ranks)
    for row in rows:
        try:
            dataflows.append(trace_dataflow(trace, row))
        except NotABlockError:
            continue
        except PlanError as error:
            _record_reason(bound_plan, [*trace.sources[row], row], error)

    def priority(dataflow: BlockDataflow) -> tuple[int, int, int]:
        weights = sum(
            prod(model_info.layers[name].shape) for name in (*dataflow.columns, dataflow.row)
        )
        # The search is made once for all experts, and sees most in the one with most tokens.
        is_member = fqn.find_parent(dataflow.row, members) is not None
        tokens = trace.linears[dataflow.row][0].input.numel() * is_member
        return -len(dataflow.owner.split(".")) * bool(dataflow.owner), -weights, -tokens

    finder, taken = BlockFinder(trace, ranks), {name for name, _ in bound_plan.styles()}
    soundness = SoundnessCheck(traces, ranks or 2)

    def add(layers: list[str], find_block: Callable[[], TPBlock]) -> None:
        if taken.isdisjoint(layers):
            try:
                soundness.check(block := find_block())
                user_code.check_other_methods(model_info.modules, block)
                bound_plan.blocks.append(block)
                taken.update(layers)
            except PlanError as error:
                _record_reason(bound_plan, layers, error)

    for dataflow in sorted(dataflows, key=priority):
        add([*dataflow.columns, dataflow.row], partial(finder.block, dataflow))
    for block in blocks_of_idle_members(trace, members, bound_plan.blocks):
        add(block.layers, partial(replace, block))
    order = {name: index for index, name in enumerate(model_info.modules)}
    bound_plan.blocks.sort(key=lambda block: order[block.row])


@validate.suppress_logging()
def check_given_plan(traces: list[Trace], bound_plan: BoundTPPlan, ranks: int) -> None:
    """Raise a ``PlanError`` for a plan that ``infer_tp_plan`` would not have accepted."""
    if (error := first_error(traces, bound_plan, ranks)) is not None:
        raise error
    soundness = SoundnessCheck(traces, ranks)
    for block in bound_plan.blocks:
        soundness.check(block)
    if traces and bound_plan.expert_blocks:
        ExpertFinder(traces[0].proxy, traces).check_again(bound_plan, ranks)


def first_error(traces: list[Trace], bound_plan: BoundTPPlan, ranks: int) -> PlanError | None:
    """Validate the complete plan on each trace, and return the first error or None."""
    for trace in traces:
        for name in bound_plan.standalone:
            if name in trace.read_directly:
                return PlanError(name, READ_DIRECTLY)
        for block in bound_plan.blocks:
            try:
                survey.check_block(trace, block, check_gradient_sums)
            except PlanError as error:
                mismatch = validate.MismatchError(error.module, error.cause)
                mismatch.block = block
                return mismatch
        try:
            if bound_plan.blocks or bound_plan.standalone:
                _replay(trace, bound_plan, ranks)
        except PlanError as error:
            return error
    return None


def _replay(trace: Trace, bound_plan: BoundTPPlan, ranks: int) -> None:
    """Validate a plan on the distinct layers. Only a replay of all layers can refuse it."""
    if trace.with_values.skipped and survey.shards_alike(trace.with_values, bound_plan):
        with suppress(PlanError):
            validate.validate_plan(trace.with_values, bound_plan, ranks)
            return
    validate.validate_plan(trace.in_full, bound_plan, ranks)


def _drop_failing_blocks(
    traces: list[Trace], bound_plan: BoundTPPlan, error: PlanError, ranks: int
) -> BoundTPPlan:
    """Drop the blocks like the one that failed; if that is unknown, whichever fixes the error."""

    def without(like: TPBlock | None, *, standalone: bool = False) -> BoundTPPlan:
        dropped = [b for b in bound_plan.blocks if like is not None and b.spec is like.spec]
        kept = [block for block in bound_plan.blocks if block not in dropped]
        smaller = BoundTPPlan(
            kept, {} if standalone else bound_plan.standalone, dict(bound_plan.replicated)
        )
        layers = [name for block in dropped for name in block.layers]
        layers += bound_plan.standalone if standalone else ()
        _record_reason(smaller, layers, error, overwrite=True)
        return smaller

    if isinstance(error, validate.MismatchError) and error.block is not None:
        return without(error.block)
    kinds = list({id(block.spec): block for block in bound_plan.blocks}.values())
    options = [without(None, standalone=True)] if bound_plan.standalone else []
    options += map(without, kinds)
    valid = (option for option in options if first_error(traces, option, ranks) is None)
    return next(valid, options[0])


def _record_reason(
    bound_plan: BoundTPPlan, layers: list[str], error: PlanError, *, overwrite: bool = False
) -> None:
    # Without indices, the reason reads the same for each layer, and the plan gives it once.
    reason = re.sub(r"(?<=\w\.)\d+(?=\.[^\d\s])", "*", str(error))
    for name in layers:
        if overwrite or name not in bound_plan.replicated:
            bound_plan.replicated[name] = reason


def _replicated_reason(trace: Trace, name: str) -> str:
    if name in trace.read_directly:
        return READ_DIRECTLY
    if trace.model_info.is_a(name, "embedding"):
        return "it is not the vocabulary's table"
    if name not in trace.linears:
        return "the example inputs do not run it"
    sinks = trace.reaches[name]
    if None in sinks:
        return "its output reaches the model's output, and no column layers alone feed it"
    if all(layer_call.no_grad for layer_call in trace.linears[name]):
        return "it runs with autograd off, as under no_grad or a reentrant activation checkpoint"
    if not sinks:
        return "no gradient flows from its output to another linear"
    if len(sinks) > 1:
        return "its output reaches several linears, and no column layers alone feed it"
    sink = fqn.wildcard_indices(sinks[0] or "")
    return f"its output reaches {sink}, which cannot be its row layer"
