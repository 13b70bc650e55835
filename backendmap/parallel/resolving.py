"""From a plan, or from none, to a scheme that is proven for one model and number of ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from backendmap.parallel import calls, metadata, patterns
from backendmap.parallel.infer import dataflow, examples, hollow, inference
from backendmap.parallel.infer.standin import StandIn
from backendmap.parallel.infer.trace import Trace
from backendmap.parallel.metadata import TransformerMetadata
from backendmap.parallel.patterns import PlanError
from backendmap.parallel.tensor import binding, styles
from backendmap.parallel.tensor.inventory import Inventory
from backendmap.parallel.tensor.scheme import Block, Scheme
from backendmap.parallel.tensor.styles import COLUMNS, Row, Style

LEFT_OUT = "the plan leaves it out"

_CURE = "Leave its block out of the plan, or let infer_plan() derive one."


@dataclass
class Resolved:
    """A scheme, with what was learnt of the model on the way.

    Attributes:
        calls: how often each linear and embedding ran, if the model did.
        inputs: those of the run that had the most layers.
        arguments: the names of the inputs that any run had.
        gaps: sentences on what the proof lacks.
    """

    scheme: Scheme
    inventory: Inventory
    calls: dict[str, int]
    inputs: dict[str, Any] | None
    arguments: set[str]
    gaps: list[str]

    def plan(self) -> TransformerMetadata:
        names = self.inventory.aliases
        order = {name: index for index, name in enumerate(names)}
        split = sorted(self.scheme.styles(), key=lambda pair: order[pair[0]])
        written = {n: s if isinstance(s, str) else styles.written(s) for n, s in split}
        return TransformerMetadata(
            tp_plan=patterns.compressed(written, names),
            replicated=patterns.compressed(self.scheme.whole, names),
        )


@hollow.isolated()
def resolve(model: nn.Module, plan: object, inputs: object, ranks: int | None) -> Resolved:
    """Never communicates, and leaves the model as it is. A wrong plan is a ``PlanError``."""
    standin = StandIn(model)
    inventory = standin.inventory
    stated = None if ranks is None else metadata.for_tensors(plan, type(standin.template))
    try:
        split = None if stated is None else binding.bound(stated.tp_plan, inventory)
    except ValueError as error:
        if plan is None and not isinstance(error, PlanError):
            raise ValueError(f"In the plan from TransformerRegistry: {error}") from None
        raise
    gaps: list[str] = []
    traces = examples.traces(standin, inputs, gaps)
    if stated is None or split is None or ranks is None:
        if not traces:
            raise ValueError(
                f"A plan for {type(model).__name__} is derived from a run. {gaps[0]} "
                "Pass example_inputs, a dict of keyword inputs."
            )
        scheme = inference.infer(traces, ranks)
    else:
        scheme = _completed(split, inventory, traces[0] if traces else None, ranks)
        if (fault := inference.fault_in(traces, scheme, ranks)) is not None:
            raise PlanError(fault.module, f"{fault.cause}. {_CURE}")
        planned = dict(scheme.styles())
        reasons = {
            n: r
            for p, r in stated.replicated.items()
            for n in patterns.matching(p, inventory.modules)
        }
        reasons |= inventory.odd | scheme.whole
        rest = (name for name in (*inventory.layers, *inventory.odd) if name not in planned)
        scheme.whole = {name: reasons.get(name, LEFT_OUT) for name in rest}
    ran: dict[str, list[Any]] = {**traces[0].linears, **traces[0].lookups} if traces else {}
    counts = {name: len(seen) for name, seen in ran.items()}
    passed = {name for trace in traces for name in calls.set_in(standin.template, trace.inputs)}
    first = traces[0].inputs if traces else None
    return Resolved(scheme, inventory, counts, first, passed, gaps if scheme.blocks else [])


def _completed(
    split: dict[str, Style], inventory: Inventory, trace: Trace | None, ranks: int
) -> Scheme:
    """Return the plan's scheme, with what a bare "row" leaves unsaid found from the run."""
    scheme = Scheme()
    finder = None if trace is None else inference.Finder(trace, None)
    for name, style in split.items():
        feeding = () if trace is None else trace.sources.get(name, ())
        if isinstance(style, Row) and style.columns:
            scheme.blocks.append(Block(name, inventory.layers[name].shape[1], style))
        elif isinstance(style, Row) and any(_is_column(split.get(other)) for other in feeding):
            assert finder is not None
            try:
                scheme.blocks.append(finder.block(dataflow.flow_to(finder.trace, name)))
            except PlanError as fault:
                raise PlanError(fault.module, f"{fault.cause}. {_CURE}") from None
        elif not _is_column(style):
            scheme.alone[name] = style.style

    claimed: dict[str, str] = {}
    for block in scheme.blocks:
        binding.check_block(block, split, inventory)
        for name in block.columns:
            if claimed.setdefault(name, block.row) != block.row:
                cause = f"it is a column of {claimed[name]} and of {block.row}"
                raise PlanError(name, f"{cause}. {_CURE}")
    for name, style in split.items():
        if _is_column(style) and name not in claimed:
            _check_is_last(name, trace)
            scheme.alone[name] = "head"
    scheme.leave_too_small(inventory, ranks)
    return scheme


def _is_column(style: Style | None) -> bool:
    return style is not None and style.style in COLUMNS


def _check_is_last(name: str, trace: Trace | None) -> None:
    """A column without a row must be a head, whose output is gathered."""
    if trace is None or name not in trace.linears:
        raise ValueError(
            f"{patterns.shown(name)} is a column, and its heads and its row layer are found by "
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
