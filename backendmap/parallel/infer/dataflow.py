"""Whether a row layer and the linears that feed it are closed off from the rest of the model.

If they are, every gradient that leaves them does so at a known place, where it can be summed.
"""

from __future__ import annotations

from dataclasses import dataclass

from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.parallel.infer.graph import INPUT, upstream
from backendmap.parallel.infer.tracer import LayerCall, ModuleCall, Trace
from backendmap.parallel.tensor.bound_plan import TPBlock

READ_DIRECTLY = "its weight is used outside its own forward pass"


@dataclass
class BlockDataflow:
    """What reaches one row layer.

    Attributes:
        inner: the columns that other columns feed.
        parameters: those used between the columns and the row.
        norms: those that run there.
        arguments: the owner's that carry a gradient to there.
        passed_on: those of them that the owner returns as well.
        feeding: the owner's arguments that feed the columns.
    """

    row: str
    columns: list[str]
    inner: list[str]
    owner: str
    parameters: list[str]
    norms: list[str]
    arguments: list[str]
    passed_on: list[str]
    feeding: set[str]


class NotABlockError(PlanError):
    """The layers are no block at all, as is so for any two on either side of a residual sum."""


def trace_dataflow(trace: Trace, row: str) -> BlockDataflow:
    """Return what reaches ``row``, or raise an error that says what crosses the block's edge."""
    columns = list(trace.sources[row])
    if not columns:
        raise NotABlockError(row, "no other linear feeds it")
    inner = [c for c in columns if any(s in columns for s in trace.sources[c])]
    columns += [
        s for s in dict.fromkeys(s for c in inner for s in trace.sources[c]) if s not in columns
    ]
    for column in columns:
        stray = [sink for sink in trace.reaches[column] if sink != row and sink not in inner]
        if stray or column == row:
            raise NotABlockError(
                column, f"its output reaches {_sink(*stray[:1] or [row])} as well as {row}"
            )
    events = [event for name in (*columns, row) for event in trace.linears[name]]
    owner = _owner(events)
    flow = BlockDataflow(row, columns, inner, owner, [], [], [], [], set())
    by_call: dict[ModuleCall, list[LayerCall]] = {}
    for event in events:
        by_call.setdefault(event.call_of(owner), []).append(event)
    for call, within in by_call.items():
        _follow(trace, flow, call, within)
    for name in (*columns, row):
        if name in trace.reached_into:
            raise PlanError(name, READ_DIRECTLY)
        if tied := trace.inventory.tied_layers(name):
            raise PlanError(name, f"it is tied to {tied[0]}")

    return flow


def _sink(name: str | None) -> str:
    return "the model's output" if name is None else name


def _owner(events: list[LayerCall]) -> str:
    """Return the innermost module that holds all these layers, and runs around all their calls."""
    stacks = [{call.name for call in event.stack[:-1]} for event in events]
    names = [
        name
        for name in set.intersection(*stacks)
        if all(fqn.is_within(event.name, name) for event in events)
    ]
    return max(names, key=len, default="")


def _follow(trace: Trace, flow: BlockDataflow, call: ModuleCall, events: list[LayerCall]) -> None:
    """Add to the flow what one call of the owner shows."""
    ends = [e.fed.grad_fn for e in events if e.name == flow.row or e.name in flow.inner]
    nodes = upstream(ends, call.nodes)
    inside = set(nodes)
    for node in nodes:
        leaf = None if node in call.nodes else trace.graph.leaf(node)
        if leaf is None or leaf in flow.columns or leaf in flow.parameters:
            continue
        if leaf == INPUT or not fqn.is_within(leaf, flow.owner):
            source = "a value" if leaf == INPUT else leaf
            raise NotABlockError(flow.row, f"its input depends on {source} from outside its module")
        flow.parameters.append(leaf)
    flow.norms += [
        name
        for name, seen in trace.norms.items()
        if name not in flow.norms
        and fqn.is_within(name, flow.owner)
        and any(event.fed.grad_fn in inside for event in seen)
    ]

    others = (
        event.fed.grad_fn
        for event in trace.within[call]
        if event.name != flow.row and event.name not in flow.inner
    )
    flow.feeding |= {call.nodes[n] for n in upstream(others, call.nodes) if n in call.nodes}
    # A result that comes from the columns, such as attention weights, is known to go nowhere.
    results = (n for n in call.results if set(flow.columns).isdisjoint(trace.graph.origins([n])))
    returned = {call.nodes[n] for n in upstream(results, call.nodes) if n in call.nodes}
    for name in dict.fromkeys(call.nodes[node] for node in nodes if node in call.nodes):
        if name in flow.feeding:
            raise NotABlockError(
                flow.row, f"the argument {name!r} reaches it past the linears that feed it"
            )
        flow.arguments += [name] * (name not in flow.arguments)
        flow.passed_on += [name] * (name in returned)


def check_gradient_sums(trace: Trace, block: TPBlock) -> None:
    """Raise unless the block sums each gradient that needs it in this run, and no other."""
    if all(event.blind for event in trace.linears.get(block.row, ())):
        for name in block.layers:
            if name in trace.reached_into:
                raise PlanError(name, READ_DIRECTLY)
        return
    flow, spec = trace_dataflow(trace, block.row), block.spec
    ran = [name for name in block.columns if name in trace.linears]
    for name in flow.columns:
        if name not in ran:
            raise PlanError(name, f"it feeds {block.row}, but is not among that one's columns")
    for name in ran:
        if trace.reaches[name] and name not in flow.columns:
            raise PlanError(name, f"its output reaches {_sink(trace.reaches[name][0])}")
        if (name in flow.inner) != (fqn.relative_name(name, block.owner) in spec.inner):
            raise PlanError(name, 'a column is "inner" just if another column feeds it')
    if flow.owner != block.owner:
        raise PlanError(block.row, f'"up" must lead to {fqn.display_name(flow.owner)}')

    whole = [block.path(name) for name in spec.gathered]
    listed = [block.path(name) for name in (*spec.shared, *spec.tensors)]
    for name in flow.parameters:
        if (name in listed) == any(fqn.is_within(name, module) for module in whole):
            raise PlanError(name, 'it needs one entry among "shared", "tensors" and "gathered"')
    for name in map(block.path, spec.shared):
        stray = [s for s in trace.reaches[name] if s != block.row and s not in flow.inner]
        if stray or len(trace.inventory.ties[name]) > 1:
            raise PlanError(name, f"it is used on the heads of {block.row}, and elsewhere too")
    for name in flow.arguments:
        if name not in spec.arguments:
            raise PlanError(block.row, f'the argument {name!r} needs an entry in "arguments"')
    for name, (_, by) in spec.arguments.items():
        if name in flow.feeding or (by == "shared" and name in flow.passed_on):
            raise PlanError(block.row, f"the argument {name!r} is used on its heads, and elsewhere")
