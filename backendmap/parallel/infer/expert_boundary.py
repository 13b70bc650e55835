"""Finding all ways by which values and gradients enter and leave the call of a layer of experts."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.model.traversal import join_name
from backendmap.parallel.expert.block import Boundary
from backendmap.parallel.infer import user_code
from backendmap.parallel.infer.graph import INPUT, upstream
from backendmap.parallel.infer.op_log import Event
from backendmap.parallel.infer.tracer import ModuleCall, Trace
from backendmap.parallel.tensor.bound_plan import TPBlock


def find_boundary(
    traces: list[Trace], owner: str, sharded: Collection[str], blocks: Collection[TPBlock] = ()
) -> Boundary:
    """Return the boundary of a module's call, or raise a ``PlanError`` if a gradient would leak.

    Args:
        sharded: the full names of the experts' fused tensors, or of their linears.
        blocks: the model's tensor-parallel blocks.
    """
    model_info = traces[0].model_info
    if "forward" in vars(model_info.modules[owner]):
        raise PlanError(owner, "its forward pass was replaced, as accelerate's hooks do")
    called = {name for trace in traces for name in trace.calls_of}
    holders = {holder for name in sharded for holder in fqn.with_parents(name)}
    submodules = list(_submodules(traces[0], owner, holders, called))
    columns = _columns_in_own_code(owner, submodules, sharded, blocks)
    readers: dict[str, str] = {}
    calls = [(trace, call) for trace in traces for call in trace.calls_of.get(owner, ())]
    for relative, _ in model_info.modules[owner].named_parameters():
        name = join_name(owner, relative)
        holder = fqn.parent_name(name)
        inner = next((each for each in submodules if fqn.is_within(name, each)), holder)
        if len(model_info.ties[name]) > 1 and name in sharded:
            raise PlanError(owner, f"{relative} is tied to another tensor")
        if holder in sharded:
            continue
        if any(_is_read_outside(trace, call, name, inner) for trace, call in calls):
            readers[relative] = ""
        elif inner not in submodules:
            is_own = holder != owner and (holder in called or name not in sharded)
            readers[relative] = fqn.relative_name(holder, owner) if is_own else ""
    is_closed, writes_arguments = not submodules, False
    leaves = {*sharded, *columns, *(join_name(owner, name) for name in readers)}
    replicated = [name for name in submodules if name not in columns]
    for trace, call in calls:
        _check_gradients(trace, call, replicated, leaves)
        written = {v.storage for position in call.ops for v in trace.log.ops[position].outputs}
        results = {view.storage for view in call.outputs}
        is_closed &= len(call.outputs) == 1 and not (written - results) & trace.log.kept
        writes_arguments |= _writes_arguments(trace, call, written)
        places = (p for each in results for p in trace.kept.views.get(each, {}).values())
        attributes = (place for place in places if not place.startswith("the model's "))
        if kept := [place for place in attributes if fqn.parent_name(place) == owner]:
            raise PlanError(owner, f"one rank's part of its output would be kept in {kept[0]}")
    relatives = tuple(fqn.relative_name(name, owner) for name in replicated)
    return Boundary(relatives, readers, is_closed, writes_arguments)


def _submodules(trace: Trace, name: str, holders: set[str], called: set[str]) -> Iterator[str]:
    """Yield the outermost modules below ``name`` that run by themselves and have no expert."""
    model_info = trace.model_info
    for own, module in model_info.modules[name].named_children():
        path = join_name(name, own)
        if next(module.parameters(), None) is None:
            continue
        if path not in model_info.modules:
            raise PlanError(path, f"it is {model_info.aliases[path]} too")
        if path not in holders and (path in called or path in model_info.layers):
            yield path
        else:
            yield from _submodules(trace, path, holders, called)


def _columns_in_own_code(
    owner: str, submodules: list[str], sharded: Collection[str], blocks: Collection[TPBlock]
) -> set[str]:
    """Return the columns of other blocks that the module runs itself, as of a shared expert."""
    columns = set()
    for block in blocks:
        is_inside = fqn.is_within(block.row, owner) and block.row not in sharded
        if is_inside and not any(fqn.is_within(block.owner, name) for name in submodules):
            if not (block.is_plain and set(block.layers) <= set(submodules)):
                raise PlanError(owner, f"its own code also runs the block of {block.row}")
            columns.update(block.columns)
    return columns


def _is_read_outside(trace: Trace, call: ModuleCall, parameter: str, module: str) -> bool:
    storage, calls = trace.storages.get(parameter, 0), trace.calls_of.get(module, ())
    spans = [each.ops for each in calls if all(view.storage != storage for view in each.inputs)]
    positions = trace.log.readers.get(storage, ())
    return any(at in call.ops and not any(at in span for span in spans) for at in positions)


def _check_gradients(
    trace: Trace, call: ModuleCall, replicated: list[str], leaves: set[str]
) -> None:
    """Raise unless each gradient passes an argument, a parameter or a submodule's output."""
    if call.values is None:
        raise PlanError(call.name, "it takes or returns an object that may hold tensors")
    inner = [
        each
        for name in replicated
        for each in trace.calls_of.get(name, ())
        if each.ops.start in call.ops
    ]
    for position in call.ops:
        op = trace.log.ops[position]
        if op.func is Event.BACKWARD and not any(position in each.ops for each in inner):
            raise PlanError(call.name, f"{op.args[0]} would get one rank's part of a gradient")
    stops = {*call.nodes, *(node for each in inner for node in each.results)}
    ends = [*call.results, *(node for each in inner for node in each.nodes)]
    ends += [each.input.grad_fn for each in trace.within[call] if each.name in leaves]
    for node in upstream(ends, stops):
        if node not in stops and (leaf := trace.graph.leaf(node)) and leaf not in leaves:
            source = "a value" if leaf == INPUT else leaf
            raise PlanError(call.name, f"it depends on {source} other than through an argument")


def _writes_arguments(trace: Trace, call: ModuleCall, written: set[int]) -> bool:
    changed = written & {view.storage for view in call.inputs}
    if any(at >= call.ops.stop for storage in changed for at in trace.log.readers[storage]):
        raise PlanError(call.name, "it changes an argument in place, which its caller then reads")
    return bool(changed)


def check_no_checkpoint(trace: Trace, owner: str) -> None:
    """Raise if the module's code may run a part of itself again, when its weights are not local."""
    codes = user_code.user_code_objects(trace.model_info.modules[owner].modules())
    if any("checkpoint" in code.co_names for code in codes):
        raise PlanError(owner, "it checkpoints a part of its own forward pass")
