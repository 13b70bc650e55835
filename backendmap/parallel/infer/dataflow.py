"""Whether a row layer and the linears that feed it are closed off from the rest of the model.

If they are, every gradient leaves them at a known place, where it can be all-reduced.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.parallel.infer.graph import INPUT, upstream
from backendmap.parallel.infer.tracer import LayerCall, ModuleCall, Trace
from backendmap.parallel.tensor.bound_plan import TPBlock

READ_DIRECTLY = "its weight is used outside its own forward pass"


@dataclass
class BlockDataflow:
    """The layers, parameters and arguments that reach one row-parallel layer.

    Attributes:
        inner: the columns that other columns feed.
        parameters: the parameters used between the columns and the row.
        norms: the norms that run between the columns and the row.
        arguments: the owner's arguments that are used there and carry a gradient.
        passed_on: the ``arguments`` that the owner also returns.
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
    """The layers do not form a block, as with any two on either side of a residual sum."""


def trace_dataflow(trace: Trace, row: str) -> BlockDataflow:
    """Return what reaches ``row``, or raise an error naming what crosses the block's boundary."""
    columns = list(trace.sources[row])
    if not columns:
        raise NotABlockError(row, "no other linear feeds it")
    direct = set(columns)
    inner = [c for c in columns if not direct.isdisjoint(trace.sources[c])]
    # These first: a residual stream brings all earlier rows, each with as many sources.
    _check_reach(trace, columns, row, inner)
    earlier = dict.fromkeys(s for c in inner for s in trace.sources[c] if s not in direct)
    _check_reach(trace, earlier, row, inner)
    columns += earlier
    layer_calls = [layer_call for name in (*columns, row) for layer_call in trace.linears[name]]
    owner = _find_owner(layer_calls)
    dataflow = BlockDataflow(row, columns, inner, owner, [], [], [], [], set())
    by_call: dict[ModuleCall, list[LayerCall]] = {}
    for layer_call in layer_calls:
        by_call.setdefault(layer_call.enclosing_call(owner), []).append(layer_call)
    for call, within in by_call.items():
        _add_owner_call(trace, dataflow, call, within)
    for name in (*columns, row):
        if name in trace.read_directly:
            raise PlanError(name, READ_DIRECTLY)
        if tied := trace.model_info.tied_layers(name):
            raise PlanError(name, f"it is tied to {tied[0]}")

    return dataflow


def _check_reach(trace: Trace, columns: Iterable[str], row: str, inner: list[str]) -> None:
    allowed = {row, *inner}
    for column in columns:
        stray = [sink for sink in trace.reaches[column] if sink not in allowed]
        if stray or column == row:
            raise NotABlockError(
                column, f"its output reaches {_describe_sink(*stray[:1] or [row])} as well as {row}"
            )


def _describe_sink(name: str | None) -> str:
    return "the model's output" if name is None else name


def _find_owner(layer_calls: list[LayerCall]) -> str:
    """Return the innermost module that holds all these layers, and runs around all their calls."""
    stacks = [{call.name for call in layer_call.stack[:-1]} for layer_call in layer_calls]
    names = [
        name
        for name in set.intersection(*stacks)
        if all(fqn.is_within(layer_call.name, name) for layer_call in layer_calls)
    ]
    return max(names, key=len, default="")


def _add_owner_call(
    trace: Trace, dataflow: BlockDataflow, call: ModuleCall, layer_calls: list[LayerCall]
) -> None:
    """Add to the dataflow what one call of the owner shows."""
    ends = [
        e.input.grad_fn for e in layer_calls if e.name == dataflow.row or e.name in dataflow.inner
    ]
    nodes = upstream(ends, call.nodes)
    inside = set(nodes)
    for node in nodes:
        leaf = None if node in call.nodes else trace.graph.leaf(node)
        if leaf is None or leaf in dataflow.columns or leaf in dataflow.parameters:
            continue
        if leaf == INPUT or not fqn.is_within(leaf, dataflow.owner):
            source = "a value" if leaf == INPUT else leaf
            raise NotABlockError(
                dataflow.row, f"its input depends on {source} from outside its module"
            )
        dataflow.parameters.append(leaf)
    dataflow.norms += [
        name
        for name, seen in trace.norms.items()
        if name not in dataflow.norms
        and fqn.is_within(name, dataflow.owner)
        and any(layer_call.input.grad_fn in inside for layer_call in seen)
    ]

    others = (
        layer_call.input.grad_fn
        for layer_call in trace.within[call]
        if layer_call.name != dataflow.row and layer_call.name not in dataflow.inner
    )
    dataflow.feeding |= {call.nodes[n] for n in upstream(others, call.nodes) if n in call.nodes}
    # A result that comes from the columns, such as attention weights, is known to go nowhere.
    results = (
        n for n in call.results if set(dataflow.columns).isdisjoint(trace.graph.origins([n]))
    )
    returned = {call.nodes[n] for n in upstream(results, call.nodes) if n in call.nodes}
    for name in dict.fromkeys(call.nodes[node] for node in nodes if node in call.nodes):
        if name in dataflow.feeding:
            raise NotABlockError(
                dataflow.row, f"the argument {name!r} reaches it past the linears that feed it"
            )
        dataflow.arguments += [name] * (name not in dataflow.arguments)
        dataflow.passed_on += [name] * (name in returned)


def check_gradient_sums(trace: Trace, block: TPBlock) -> None:
    """Raise unless the block all-reduces exactly the gradients that need it in this trace."""
    if all(layer_call.no_grad for layer_call in trace.linears.get(block.row, ())):
        for name in block.layers:
            if name in trace.read_directly:
                raise PlanError(name, READ_DIRECTLY)
        return
    dataflow, spec = trace_dataflow(trace, block.row), block.spec
    ran = [name for name in block.columns if name in trace.linears]
    for name in dataflow.columns:
        if name not in ran:
            raise PlanError(name, f"it feeds {block.row}, but is not among that one's columns")
    for name in ran:
        if trace.reaches[name] and name not in dataflow.columns:
            raise PlanError(name, f"its output reaches {_describe_sink(trace.reaches[name][0])}")
        if (name in dataflow.inner) != (fqn.relative_name(name, block.owner) in spec.inner):
            raise PlanError(name, 'a column is "inner" just if another column feeds it')
    if dataflow.owner != block.owner:
        raise PlanError(block.row, f'"up" must lead to {fqn.display_name(dataflow.owner)}')

    gathered = [block.path(name) for name in spec.gathered]
    listed = [block.path(name) for name in (*spec.shared, *spec.tensors)]
    for name in dataflow.parameters:
        if (name in listed) == any(fqn.is_within(name, module) for module in gathered):
            raise PlanError(name, 'it needs one entry among "shared", "tensors" and "gathered"')
    for name in map(block.path, spec.shared):
        stray = [s for s in trace.reaches[name] if s != block.row and s not in dataflow.inner]
        if stray or len(trace.model_info.ties[name]) > 1:
            raise PlanError(name, f"it is used on the heads of {block.row}, and elsewhere too")
    for name in dataflow.arguments:
        if name not in spec.arguments:
            raise PlanError(block.row, f'the argument {name!r} needs an entry in "arguments"')
    for name, (_, by) in spec.arguments.items():
        if name in dataflow.feeding or (by == "shared" and name in dataflow.passed_on):
            raise PlanError(block.row, f"the argument {name!r} is used on its heads, and elsewhere")
