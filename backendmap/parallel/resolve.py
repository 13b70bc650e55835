"""Turning a plan, or none, into a bound plan that is validated for one model and TP size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.infer import dataflow, example_inputs, fake_weights, infer, user_code
from backendmap.parallel.infer.block_finder import BlockFinder
from backendmap.parallel.infer.experts import ExpertFinder
from backendmap.parallel.infer.proxy_model import ProxyModel
from backendmap.parallel.infer.side_effects import restoring_shared_state
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.multihead.plan import add_attention, attention_outputs, find_attention
from backendmap.parallel.plan import ParallelPlan, get_tp_plan
from backendmap.parallel.tensor import bind, schema
from backendmap.parallel.tensor.bound_plan import BoundTPPlan, TPBlock, is_too_few
from backendmap.parallel.tensor.model_info import ModelInfo
from backendmap.parallel.tensor.schema import BlockSpec, StyleSpec
from backendmap.parallel.tensor.styles import GatheredColwiseParallel

LEFT_OUT = "the plan leaves it out"

_HINT = "Leave its block out of the plan, or let infer_plan() derive one."


@dataclass
class ResolvedPlan:
    """A bound plan, with what tracing showed about the model.

    Attributes:
        calls: how often each linear, embedding and block of experts ran, if the model did.
        examples: each trace's inputs, and whether it ran in training mode.
        spans: each call of a module in the first trace, as its name and its operations' positions.
        warnings: a sentence for each case that could not be validated.
    """

    bound_plan: BoundTPPlan
    proxy: ProxyModel
    calls: dict[str, int]
    examples: list[tuple[dict[str, Any], bool]]
    spans: list[tuple[str, range]]
    warnings: list[str]

    @property
    def model_info(self) -> ModelInfo:
        return self.proxy.model_info

    @property
    def inputs(self) -> dict[str, Any] | None:
        """The inputs of the trace that ran the most layers."""
        return self.examples[0][0] if self.examples else None

    def plan(self) -> ParallelPlan:
        """Return the bound plan as data, with layer names compressed to patterns."""
        names = self.model_info.aliases
        order = {name: index for index, name in enumerate(names)}
        styles = sorted(self.bound_plan.styles(), key=lambda pair: order[pair[0]])
        tp_plan = {n: s if isinstance(s, str) else schema.spec_to_json(s) for n, s in styles}
        return ParallelPlan(
            tp_plan=fqn.compress_to_patterns(tp_plan, names),
            replicated=fqn.compress_to_patterns(self.bound_plan.replicated, names),
        )


@fake_weights.deterministic_cpu()
def resolve_plan(
    model: nn.Module, plan: object, inputs: object, ranks: int | None, ep: int = 1
) -> ResolvedPlan:
    """Bind and validate the given or registered plan, or infer one. Never communicates.

    The model is not changed. A plan that would give wrong numbers raises a ``PlanError``. With
    ``ep`` above 1, the experts that it can place stay whole, and all are in the plan's ``experts``.
    """
    proxy = ProxyModel(model)
    with restoring_shared_state(proxy):
        return _resolve(proxy, plan, inputs, ranks, ep > 1)


@fake_weights.deterministic_cpu()
def find_experts(model: nn.Module, inputs: object) -> list[ExpertLayer]:
    """Return the model's layers of experts. It is not changed. Never communicates."""
    proxy = ProxyModel(model)
    with restoring_shared_state(proxy):
        return ExpertFinder(proxy, example_inputs.trace_examples(proxy, inputs, [])).layers()


def _resolve(
    proxy: ProxyModel, plan: object, inputs: object, ranks: int | None, has_ep: bool
) -> ResolvedPlan:
    model_info = proxy.model_info
    given = None if ranks is None else get_tp_plan(plan, type(proxy.template))
    try:
        specs = None if given is None else bind.bind_tp_plan(given.tp_plan, model_info)
    except ValueError as error:
        if plan is None and not isinstance(error, PlanError):
            raise ValueError(f"In the plan from TransformerRegistry: {error}") from None
        raise
    warnings: list[str] = []
    traces = example_inputs.trace_examples(proxy, inputs, warnings)
    notes = [f"{warning} Pass example_inputs on which the model trains." for warning in warnings]
    if given is None or specs is None or ranks is None:
        if not traces:
            raise ValueError(
                f"A plan for {type(proxy.template).__name__} is derived from a run. {warnings[0]} "
                "Pass example_inputs, a dict of keyword inputs."
            )
        bound_plan = infer.infer_tp_plan(traces, ranks, has_ep)
    else:
        bound_plan = _bind_given_plan(given, specs, proxy, traces, ranks, has_ep)
        notes += _warn_of_other_methods(model_info, bound_plan)
    ran: dict[str, list[Any]] = {}
    for trace in traces[:1]:
        ran = {**trace.linears, **trace.embedding_ids}
        owners = *(experts.owner for experts in bound_plan.expert_blocks), *bound_plan.attention
        ran |= {name: trace.calls_of.get(name, []) for name in owners}
    counts = {name: len(seen) for name, seen in ran.items()}
    examples = [(trace.inputs, trace.training) for trace in traces]
    spans = [(call.name, call.ops) for trace in traces[:1] for call in trace.calls]
    notes = notes if bound_plan.blocks or bound_plan.expert_blocks else []
    return ResolvedPlan(bound_plan, proxy, counts, examples, spans, notes)


def _bind_given_plan(
    given: ParallelPlan,
    specs: dict[str, StyleSpec],
    proxy: ProxyModel,
    traces: list[Trace],
    ranks: int,
    has_ep: bool,
) -> BoundTPPlan:
    model_info, experts = proxy.model_info, ExpertFinder(proxy, traces)
    layers = experts.layers() if has_ep else []
    placed = infer.placed_members(layers)
    owners = {name for name, style in specs.items() if style.is_experts}
    specs = {n: s for n, s in specs.items() if n not in owners and not fqn.find_parent(n, placed)}
    attention = [name for name, style in specs.items() if style.is_attention]
    specs = {name: style for name, style in specs.items() if not style.is_attention}
    owners -= {layer.name for layer in layers if layer.call}
    bound_plan = _complete_plan(specs, model_info, traces[0] if traces else None, ranks)
    if owners and (lists := [layer for layer in experts.lists if layer.name in owners]):
        members = {layer.path(name) for layer in lists for name in layer.members}
        rows = [n for n in traces[0].linears if n not in specs and fqn.find_parent(n, members)]
        infer.add_blocks(traces, bound_plan, rows, lists, ranks)
        bound_plan.replicate_too_small(model_info, ranks)
    try:
        infer.check_given_plan(traces, bound_plan, ranks)
    except PlanError as error:
        raise PlanError(error.module, f"{error.cause}. {_HINT}") from None
    bound_plan.experts = layers
    failed = experts.add_blocks(bound_plan, ranks, owners) if owners else {}
    for name, cause in add_attention(attention, model_info, traces, bound_plan, ranks).items():
        if not is_too_few(cause):
            raise PlanError(name, f"{cause}. Leave it out of the plan.")
        failed[name] = cause
    planned = {name for name, _ in bound_plan.styles()} | attention_outputs(bound_plan)
    # transformers' name for the style has always been accepted, with the experts left whole.
    if schema.has_style(given.tp_plan, schema.EXPERTS):
        for name in sorted(owners - planned):
            inside = (why for n, why in bound_plan.replicated.items() if fqn.is_within(n, name))
            cause = failed.get(name) or next(inside, "it runs no experts on the example inputs")
            if not is_too_few(cause):
                raise PlanError(name, f"{cause}. {_HINT}")
    reasons = {
        n: r for p, r in given.replicated.items() for n in fqn.match_pattern(p, model_info.modules)
    }
    reasons |= model_info.unsupported | bound_plan.replicated | failed
    split = {b.owner for b in bound_plan.expert_blocks if b.layout}
    split |= {layer.name for layer in layers if layer.call and layer.tensors}
    stacks = (n for n in experts.stacked_modules() if not fqn.find_parent(n, split))
    rest = (*model_info.layers, *model_info.unsupported, *stacks, *find_attention(model_info))
    bound_plan.replicated = {
        name: reasons.get(name, LEFT_OUT)
        for name in rest
        if name not in planned and not fqn.find_parent(name, placed)
    }
    return bound_plan


def _warn_of_other_methods(model_info: ModelInfo, bound_plan: BoundTPPlan) -> list[str]:
    """Return the first such warning. Whoever gives a plan may know that the method is not used."""
    try:
        for block in bound_plan.blocks:
            user_code.check_other_methods(model_info.modules, block)
    except PlanError as error:
        return [f"{error}. If you call it, leave its block out of the plan."]
    return []


def _complete_plan(
    specs: dict[str, StyleSpec], model_info: ModelInfo, trace: Trace | None, ranks: int
) -> BoundTPPlan:
    """Return the bound plan, with the block of each bare "row" style inferred from the trace."""
    bound_plan = BoundTPPlan()
    finder = None if trace is None else BlockFinder(trace, None)
    for name, style in specs.items():
        sources = () if trace is None else trace.sources.get(name, ())
        if isinstance(style, BlockSpec) and style.columns:
            bound_plan.blocks.append(TPBlock(name, model_info.layers[name].shape[1], style))
        elif isinstance(style, BlockSpec) and any(
            _is_column(specs.get(other)) for other in sources
        ):
            assert finder is not None
            try:
                bound_plan.blocks.append(finder.block(dataflow.trace_dataflow(finder.trace, name)))
            except PlanError as error:
                raise PlanError(error.module, f"{error.cause}. {_HINT}") from None
        elif not _is_column(style):
            bound_plan.standalone[name] = style.get_style()

    claimed: dict[str, str] = {}
    for block in bound_plan.blocks:
        bind.check_block(block, specs, model_info)
        for name in block.columns:
            if claimed.setdefault(name, block.row) != block.row:
                cause = f"it is a column of {claimed[name]} and of {block.row}"
                raise PlanError(name, f"{cause}. {_HINT}")
    for name, style in specs.items():
        if _is_column(style) and name not in claimed:
            _check_is_last(name, trace)
            bound_plan.standalone[name] = GatheredColwiseParallel
    bound_plan.replicate_too_small(model_info, ranks)
    return bound_plan


def _is_column(style: StyleSpec | None) -> bool:
    return style is not None and style.get_style()._is_column


def _check_is_last(name: str, trace: Trace | None) -> None:
    """Raise unless a column layer without a row layer is a head, whose output can be gathered."""
    if trace is None or name not in trace.linears:
        raise ValueError(
            f"{fqn.display_name(name)} is a column, and its heads and its row layer are found by "
            "running it. Pass example_inputs that run it, or a plan from infer_plan()."
        )
    if sinks := [sink for sink in trace.reaches[name] if sink is not None]:
        if len(sinks) > 1 or None in trace.reaches[name]:
            raise PlanError(
                name,
                "it is a column, but its output goes to several places, not to one row layer. "
                'If it ends a block, give it the style "row"; else "head", which gathers.',
            )
        raise PlanError(
            name,
            f"it is a column, but its output reaches {sinks[0]}, which is not its row layer. Give "
            'that the style "row", or this one the style "head", which gathers its output.',
        )
