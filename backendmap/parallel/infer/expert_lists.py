"""Finding the lists of modules that are experts, and sharding them with one all-reduce."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum
from itertools import pairwise

from torch import nn

from backendmap._compat.pytree import tree_leaves
from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.parallel.context.op_rules import op_name
from backendmap.parallel.expert.block import ExpertBlock
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.infer import expert_shapes, partial_sums, user_code
from backendmap.parallel.infer.expert_boundary import find_boundary
from backendmap.parallel.infer.op_log import Event
from backendmap.parallel.infer.tracer import ModuleCall, Trace
from backendmap.parallel.tensor.bound_plan import TPBlock
from backendmap.parallel.tensor.model_info import tensor_attributes

_CHOICES = {"topk", "sort", "argmax", "max", "nonzero", "multinomial"}
_SCORES = {"_softmax", "sigmoid"}
_SETTINGS = {bool, int, float, str, type(None), range, set, frozenset}


def find_expert_lists(trace: Trace) -> list[ExpertLayer]:
    """Return the lists whose members run side by side, and are chosen or weighted by a router."""
    layers = []
    for name, members in expert_shapes.find_lists(trace.model_info).items():
        calls = [call for member in members for call in trace.calls_of.get(member, ())]
        owner = find_owner(trace, name, [call.ops.start for call in calls])
        if owner is None:
            continue
        outer = trace.calls_of[owner][0]
        inside = sorted((c for c in calls if c.ops.start in outer.ops), key=lambda c: c.ops.start)
        if _are_side_by_side(trace, inside) and _has_router(trace, outer, inside, len(members)):
            relatives = tuple(fqn.relative_name(member, owner) for member in members)
            layers.append(ExpertLayer(owner, len(members), members=relatives))
    return layers


def find_owner(trace: Trace, name: str, positions: list[int]) -> str | None:
    """Return the innermost of a module and its next parents whose calls hold these operations."""
    for owner in (fqn.parent_name(name, up) for up in range(3) if positions):
        spans = [call.ops for call in trace.calls_of.get(owner, ())]
        if all(any(at in span for span in spans) for at in positions):
            return owner
    return None


def _are_side_by_side(trace: Trace, calls: list[ModuleCall]) -> bool:
    """Whether no call reads what an earlier one has computed, as a stack of layers would."""
    computed: set[int] = set()
    for call, following in pairwise(calls):
        ops = trace.log.ops
        computed.update(view.storage for at in call.ops for view in ops[at].outputs)
        for at in range(call.ops.stop, following.ops.stop):
            is_shape = not isinstance(ops[at].func, Event) and "_like" in op_name(ops[at].func)
            if not is_shape and any(view.storage in computed for view in ops[at].inputs):
                if at in following.ops:
                    return False
                computed.update(view.storage for view in ops[at].outputs)
    return bool(calls)


def _has_router(trace: Trace, outer: ModuleCall, calls: list[ModuleCall], count: int) -> bool:
    shapes = (shape for shape in outer.arguments.values() if shape and len(shape) > 1)
    # A module that takes the routing as arguments has the router before it.
    if outer.name and outer.values and len(list(shapes)) > 1:
        parents = trace.calls_of.get(fqn.parent_name(outer.name), ())
        outer = next((call for call in parents if outer.ops.start in call.ops), outer)
    inside = {at for call in calls for at in call.ops}
    for op in (trace.log.ops[at] for at in outer.ops if at not in inside):
        name = "" if isinstance(op.func, Event) else op_name(op.func)
        if name in _CHOICES or (name in _SCORES and op.outputs[0].shape[-1:] == (count,)):
            return True
    return False


def blocks_of_idle_members(trace: Trace, members: set[str], blocks: list[TPBlock]) -> list[TPBlock]:
    """Return for each member that got no token the blocks of one that is like it."""
    modules = trace.model_info.modules
    own: dict[str, list[TPBlock]] = {member: [] for member in sorted(members)}
    for block in blocks:
        if (member := fqn.find_parent(block.owner, own)) is not None:
            own[member].append(block)
    idle = [member for member in own if not own[member] and not _has_tokens(trace, member)]
    sharded = {describe_structure(modules[m]): m for m in own if idle and own[m]}
    return [
        replace(block, row=f"{member}.{fqn.relative_name(block.row, like)}")
        for member in idle
        if (like := sharded.get(describe_structure(modules[member]))) is not None
        for block in own[like]
    ]


def _has_tokens(trace: Trace, member: str) -> bool:
    calls = (each for call in trace.calls_of.get(member, ()) for each in trace.within[call])
    return any(each.input.numel() for each in calls)


def describe_structure(module: nn.Module) -> str:
    """Return what decides the operations of a module: classes, shapes, settings and hooks.

    Its index among the layers or the experts is left out, unless the user's code reads that.
    """
    modules = [
        (
            name,
            type(each),
            [(own, p.shape, p.dtype) for own, p in each.named_parameters(recurse=False)],
            [
                (own, b.shape, b.dtype, b.numel() == 1 and b.tolist())
                for own, b in (*each.named_buffers(recurse=False), *tensor_attributes(each))
            ],
            [
                (own, value)
                for own, value in vars(each).items()
                if (type(value) in _SETTINGS or callable(value)) and not is_index(own, value)
            ],
            user_code.user_functions(each),
        )
        for name, each in module.named_modules()
    ]
    named = tree_leaves(list(user_code.find_named_values(module)))
    return repr([modules, [v for v in named if type(v) in _SETTINGS or isinstance(v, Enum)]])


def is_index(name: str, value: object) -> bool:
    """Whether an attribute looks like a module's position in a list."""
    return type(value) is int and ("layer" in name or name.endswith(("idx", "id")))


def join_members(
    traces: list[Trace], owner: str, members: list[TPBlock], blocks: list[TPBlock]
) -> ExpertBlock:
    """Return the block that runs these members with one all-reduce, or raise the reason."""
    linears, rows = {name for block in members for name in block.layers}, {b.row for b in members}
    boundary = replace(find_boundary(traces, owner, linears, blocks), is_closed=False)
    outputs = set()
    for trace in traces:
        calls = trace.calls_of.get(owner, [])
        starts = {each.position for row in rows for each in trace.linears.get(row, ())}
        if not all(any(at in call.ops for call in calls) for at in starts):
            raise PlanError(owner, "its experts also run outside it")
        for call in calls:
            partial = partial_sums.follow_partial_sums(trace, call, starts)
            partial_sums.check_stay_inside(trace, call, partial, boundary.replicated)
            outputs.add(tuple(view.storage in partial for view in call.outputs))
    # Where the outputs differ between calls, all are averaged.
    differs = outputs.pop() if len(outputs) == 1 else ()
    width = traces[0].model_info.layers[members[0].row].shape[0]
    relatives = tuple(fqn.relative_name(block.row, owner) for block in members)
    return ExpertBlock(owner, "mean", boundary, differs, width, rows=relatives)
