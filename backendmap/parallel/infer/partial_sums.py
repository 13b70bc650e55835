"""Checking by a module's operations, not by their values, that one all-reduce after it is enough.

A rank's own features may meet only in a product that sums over them. From there on each rank has
a partial sum, and all that is done with it until the module returns must be linear.
"""

from __future__ import annotations

from collections.abc import Collection

import torch

from backendmap.core.fqn import PlanError
from backendmap.model.traversal import join_name
from backendmap.parallel.context.op_rules import is_pointwise, op_name
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.infer.op_log import Event, Op
from backendmap.parallel.infer.tracer import ModuleCall, Trace

_SUMS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addbmm", "_grouped_mm", "sum"}
# Linear in all their floating-point operands together.
_LINEAR = {
    *("add", "sub", "rsub", "neg", "sum", "mean", "clone", "copy", "_to_copy", "native_dropout"),
    *("cat", "stack", "repeat", "constant_pad_nd", "slice_scatter", "select_scatter", "where"),
    *("index", "_unsafe_index", "index_select", "gather", "embedding", "masked_fill"),
    *("index_put", "_index_put_impl", "index_add", "index_copy", "scatter", "scatter_add"),
    *("masked_select", "masked_scatter"),
}
# Linear in each of their last two operands, if the other is the same on every rank.
_PRODUCTS = {"mul", "addcmul", *_SUMS} - {"sum"}


def follow_features(
    trace: Trace, narrower: Trace, tensors: Collection[str]
) -> tuple[set[int], set[int]]:
    """Return the storages that hold features, and the positions of the sums over them.

    Args:
        narrower: the same run with fewer features in ``tensors``, which shows what their size is.
    """
    ops, others = trace.log.ops, narrower.log.ops
    if [op.func for op in ops] != [op.func for op in others]:
        raise PlanError("", "its code takes another path for another number of features")
    sharded, sums = {trace.storages[name] for name in tensors}, set()
    if unused := [name for name in tensors if not trace.log.readers.get(trace.storages[name])]:
        raise PlanError("", f"the example inputs do not use its {unused[0]}")
    for position, (op, other) in enumerate(zip(ops, others, strict=True)):
        pairs = zip(op.inputs, other.inputs, strict=True)
        # For each operand that is sharded, whether it has all of a rank's features.
        is_whole = [view.shape != its.shape for view, its in pairs if view.storage in sharded]
        has_features = [v.shape for v in op.outputs] != [v.shape for v in other.outputs]
        if isinstance(op.func, Event):
            if is_whole:
                raise PlanError("", f"a rank's own features reach {op.args[0]}")
            continue
        name = op_name(op.func)
        is_local = name in _SUMS | _LINEAR | {"glu"} or is_pointwise(name)
        is_local = (is_local and name not in ("max", "min")) or fake_weights.is_random(op.func)
        if is_whole and not (all(is_whole) and (is_local if has_features else name in _SUMS)):
            raise PlanError("", f"{name}() may mix features that different ranks would hold")
        if has_features:
            sharded.update(view.storage for view in op.outputs)
        elif is_whole:
            sums.add(position)
    return sharded, sums


def follow_partial_sums(
    trace: Trace,
    call: ModuleCall,
    starts: Collection[int],
    sharded: Collection[int] = (),
    biases: Collection[int] = (),
) -> set[int]:
    """Return the storages that hold partial sums, which the operations at ``starts`` begin.

    Args:
        sharded: the storages that hold a rank's own features.
        biases: the storages of the parameters of which each rank takes an equal part.
    """
    partial = set(biases)
    for position in call.ops:
        op = trace.log.ops[position]
        is_partial = [view.storage in partial for view in op.inputs]
        name = op.args[0] if isinstance(op.func, Event) else f"{op_name(op.func)}()"
        if name.endswith("_like()"):
            continue
        if any(is_partial) and (
            not _is_linear(op, is_partial) or any(v.storage in sharded for v in op.outputs)
        ):
            raise PlanError(call.name, f"{name} needs the experts' full output, not a rank's part")
        if any(is_partial) or position in starts:
            partial.update(view.storage for view in op.outputs)
    return partial


def adds_replicated(trace: Trace, call: ModuleCall, partial: Collection[int]) -> bool:
    """Whether a partial sum gets a term from arguments or buffers, which each rank would add."""
    given = {view.storage for view in call.inputs} | set(trace.storages.values())
    for op in (trace.log.ops[position] for position in call.ops):
        name = "" if isinstance(op.func, Event) else op_name(op.func)
        if name.endswith("_like"):
            continue
        # The trace's floats have 4 bytes, and its indices and masks have not.
        is_given = [view.storage in given and view.itemsize == 4 for view in op.inputs]
        if not any(view.storage in partial for view in op.outputs):
            if any(is_given):
                given.update(view.storage for view in op.outputs)
            continue
        terms = len(op.inputs) - 2 if name in _PRODUCTS | {"div"} else len(op.inputs)
        pairs = zip(op.inputs[: max(terms, 0)], is_given, strict=False)
        if any(is_term and view.storage not in partial for view, is_term in pairs):
            return True
    return False


def _is_linear(op: Op, is_partial: list[bool]) -> bool:
    if isinstance(op.func, Event):
        return False
    name, options = op_name(op.func), dict(op.kwargs)
    dtype = options.get("dtype") or torch.float32
    if options.get("rounding_mode") or options.get("reduce") or not dtype.is_floating_point:
        return False
    if name == "div":
        return not any(is_partial[1:])
    return name in _LINEAR or (name in _PRODUCTS and sum(is_partial[-2:]) < 2)


def check_stay_inside(
    trace: Trace, call: ModuleCall, storages: Collection[int], replicated: Collection[str]
) -> None:
    """Raise if values that differ between the ranks leave the call other than as its results."""
    names = {join_name(call.name, name) for name in replicated}
    for inner in (each for each in trace.calls if each.name in names):
        ops = (trace.log.ops[position] for position in inner.ops)
        if any(view.storage in storages for op in ops for view in op.inputs):
            raise PlanError(call.name, f"{inner.name} would get one rank's part of the experts")
    written = {view.storage for position in call.ops for view in trace.log.ops[position].outputs}
    others = {view.storage for view in call.inputs} | trace.log.kept | set(trace.storages.values())
    others -= {view.storage for view in call.outputs} - {view.storage for view in call.inputs}
    if others & written & set(storages):
        raise PlanError(call.name, "it keeps one rank's part of the experts, or writes it in place")
