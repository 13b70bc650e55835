"""From a plan, or from none, to a scheme that is proven for one model and number of ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.model import signature
from backendmap.parallel.infer import dataflow, example_inputs, fake_weights, infer
from backendmap.parallel.infer.proxy_model import ProxyModel
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.plan import TransformerMetadata, get_tp_plan
from backendmap.parallel.tensor import bind, schema
from backendmap.parallel.tensor.bound_plan import BoundTPPlan, TPBlock
from backendmap.parallel.tensor.model_info import ModelInfo
from backendmap.parallel.tensor.schema import BlockSpec, StyleSpec
from backendmap.parallel.tensor.styles import GatheredColwiseParallel

LEFT_OUT = "the plan leaves it out"

_HINT = "Leave its block out of the plan, or let infer_plan() derive one."


@dataclass
class ResolvedPlan:
    """A scheme, with what was learnt of the model on the way.

    Attributes:
        calls: how often each linear and embedding ran, if the model did.
        inputs: those of the run that had the most layers.
        arguments: the names of the inputs that any run had.
        gaps: sentences on what the proof lacks.
    """

    scheme: BoundTPPlan
    inventory: ModelInfo
    calls: dict[str, int]
    inputs: dict[str, Any] | None
    arguments: set[str]
    gaps: list[str]

    def plan(self) -> TransformerMetadata:
        names = self.inventory.aliases
        order = {name: index for index, name in enumerate(names)}
        split = sorted(self.scheme.styles(), key=lambda pair: order[pair[0]])
        written = {n: s if isinstance(s, str) else schema.spec_to_json(s) for n, s in split}
        return TransformerMetadata(
            tp_plan=fqn.compress_to_patterns(written, names),
            replicated=fqn.compress_to_patterns(self.scheme.whole, names),
        )


@fake_weights.deterministic_cpu()
def resolve_plan(model: nn.Module, plan: object, inputs: object, ranks: int | None) -> ResolvedPlan:
    """Never communicates, and leaves the model as it is. A wrong plan is a ``PlanError``."""
    standin = ProxyModel(model)
    inventory = standin.inventory
    stated = None if ranks is None else get_tp_plan(plan, type(standin.template))
    try:
        split = None if stated is None else bind.bind_tp_plan(stated.tp_plan, inventory)
    except ValueError as error:
        if plan is None and not isinstance(error, PlanError):
            raise ValueError(f"In the plan from TransformerRegistry: {error}") from None
        raise
    gaps: list[str] = []
    traces = example_inputs.trace_examples(standin, inputs, gaps)
    if stated is None or split is None or ranks is None:
        if not traces:
            raise ValueError(
                f"A plan for {type(model).__name__} is derived from a run. {gaps[0]} "
                "Pass example_inputs, a dict of keyword inputs."
            )
        scheme = infer.infer_tp_plan(traces, ranks)
    else:
        scheme = _completed(split, inventory, traces[0] if traces else None, ranks)
        if (fault := infer.first_error(traces, scheme, ranks)) is not None:
            raise PlanError(fault.module, f"{fault.cause}. {_HINT}")
        planned = dict(scheme.styles())
        reasons = {
            n: r
            for p, r in stated.replicated.items()
            for n in fqn.match_pattern(p, inventory.modules)
        }
        reasons |= inventory.odd | scheme.whole
        rest = (name for name in (*inventory.layers, *inventory.odd) if name not in planned)
        scheme.whole = {name: reasons.get(name, LEFT_OUT) for name in rest}
    ran: dict[str, list[Any]] = {**traces[0].linears, **traces[0].lookups} if traces else {}
    counts = {name: len(seen) for name, seen in ran.items()}
    passed = {
        name
        for trace in traces
        for name in signature.enabled_optional_args(standin.template, trace.inputs)
    }
    first = traces[0].inputs if traces else None
    return ResolvedPlan(scheme, inventory, counts, first, passed, gaps if scheme.blocks else [])


def _completed(
    split: dict[str, StyleSpec], inventory: ModelInfo, trace: Trace | None, ranks: int
) -> BoundTPPlan:
    """Return the plan's scheme, with what a bare "row" leaves unsaid found from the run."""
    scheme = BoundTPPlan()
    finder = None if trace is None else infer.BlockFinder(trace, None)
    for name, style in split.items():
        feeding = () if trace is None else trace.sources.get(name, ())
        if isinstance(style, BlockSpec) and style.columns:
            scheme.blocks.append(TPBlock(name, inventory.layers[name].shape[1], style))
        elif isinstance(style, BlockSpec) and any(
            _is_column(split.get(other)) for other in feeding
        ):
            assert finder is not None
            try:
                scheme.blocks.append(finder.block(dataflow.trace_dataflow(finder.trace, name)))
            except PlanError as fault:
                raise PlanError(fault.module, f"{fault.cause}. {_HINT}") from None
        elif not _is_column(style):
            scheme.alone[name] = style.get_style()

    claimed: dict[str, str] = {}
    for block in scheme.blocks:
        bind.check_block(block, split, inventory)
        for name in block.columns:
            if claimed.setdefault(name, block.row) != block.row:
                cause = f"it is a column of {claimed[name]} and of {block.row}"
                raise PlanError(name, f"{cause}. {_HINT}")
    for name, style in split.items():
        if _is_column(style) and name not in claimed:
            _check_is_last(name, trace)
            scheme.alone[name] = GatheredColwiseParallel
    scheme.leave_too_small(inventory, ranks)
    return scheme


def _is_column(style: StyleSpec | None) -> bool:
    return style is not None and style.get_style()._is_column


def _check_is_last(name: str, trace: Trace | None) -> None:
    """A column without a row must be a head, whose output is gathered."""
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
