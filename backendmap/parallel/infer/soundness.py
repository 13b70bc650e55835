"""Checking by a block's operations, not by their values, that a rank needs only its own heads.

Each element in the block belongs to a range of heads: one head, the heads of one KV head, or all.
A rank has it if it has one of those. A result belongs to the heads that all its operands belong to.
If that leaves none, no rank could compute it, and the operation mixes the heads.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product, takewhile
from typing import Any

import torch

from backendmap.core.fqn import PlanError
from backendmap.parallel.infer import survey
from backendmap.parallel.infer.kept_values import label_all_but_keys_and_values
from backendmap.parallel.infer.op_log import Event, Op, View
from backendmap.parallel.infer.propagation import Labels
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.infer.user_code import check_node_hooks
from backendmap.parallel.tensor.bound_plan import TPBlock
from backendmap.parallel.tensor.head_partition import get_segments

# The numbers of heads before and after each element's range. Both are 0 if all ranks hold it.
Bounds = tuple[Labels, Labels]


class SoundnessCheck:
    """Checks blocks on each trace. Those that run the very same operations are checked once."""

    def __init__(self, traces: list[Trace], ranks: int) -> None:
        self._traces, self._ranks = traces, ranks
        self._sound: set[object] = set()

    def check(self, block: TPBlock) -> None:
        """Raise a ``PlanError`` if the block mixes its heads, or lets their values leave it."""
        if self._traces and self._traces[0].proxy.functions:
            check_node_hooks(self._traces[0].model_info.modules, block)
        for trace in self._traces:
            survey.check_block(trace, block, self._check_on)

    def _check_on(self, trace: Trace, block: TPBlock) -> None:
        if (checked := (trace, block.row, repr(block.spec))) in self._sound:
            return
        run = _BlockRun(trace, block, self._ranks)
        if (key := run.key()) not in self._sound:
            run.check()
            self._sound.add(key)
        _check_branches(trace, block)
        self._sound.add(checked)


def _check_branches(trace: Trace, block: TPBlock) -> None:
    """Raise if other weights could take the block down a path that the trace did not."""
    layers = set(block.layers)

    def is_own(op: Op) -> bool:
        return op.func is not Event.LAYER or op.args[0] in layers or op.args[0] in trace.norms

    for layer_call in trace.linears.get(block.row, ()):
        owner_call = layer_call.enclosing_call(block.owner)
        call, ops = owner_call.ops, trace.log.ops
        flags = {name for name, shape in owner_call.arguments.items() if shape is None}
        passed = trace.log.schedule_reads if flags & trace.proxy.conditions.keys() else ()
        earlier = (ops[position] for position in passed if position < call.start)
        before, after = ops[call.start : layer_call.position], ops[layer_call.position : call.stop]
        # The block's features outlast its row. A float that is read there is taken for a metric.
        tests = (
            op for op in takewhile(is_own, after) if op.is_branch and op.inputs[0].itemsize == 1
        )
        for op in (*earlier, *takewhile(is_own, reversed(before)), *tests):
            if op.is_branch:
                raise PlanError(
                    block.row,
                    f"a value that depends on weights, buffers or features reaches {op.args[0]}, "
                    "so its block may take a branch that no example shows",
                )


class _BlockRun:
    """The operations of one trace that depend on a block's columns, or on its other tensors."""

    def __init__(self, trace: Trace, block: TPBlock, ranks: int) -> None:
        self._trace, self._block, self._log = trace, block, trace.log
        self._partition = block.partition_heads(ranks)
        spec = block.spec
        self._columns = {block.path(name): by for name, by in spec.columns.items()}
        self._norms = {block.path(name): by for name, by in spec.gathered.items()}
        self._tensors = {
            view: sharding
            for name, sharding in (spec.tensors | dict.fromkeys(spec.shared, (0, "shared"))).items()
            if (view := trace.tensors.get(block.path(name))) is not None
        }
        columns = [e.position for name in self._columns for e in trace.linears.get(name, ())]
        features = self._follow(columns)
        if backwards := [p for p, op in features.items() if op.func is Event.BACKWARD]:
            for position in sorted(backwards):
                self._log.run_backward(position)
            features = self._follow(columns)
        # Outside the block's module, these tensors may go on to another block's arguments.
        calls = {e.enclosing_call(block.owner).ops for e in trace.linears.get(block.row, ())}
        readers = [p for view in self._tensors for p in self._log.readers[view.storage]]
        ops = features | self._follow(readers, calls)
        self._ops = [ops[position] for position in sorted(ops)]
        self._features = [features[position] for position in sorted(features)]
        # A sharded parameter may be changed in place, if not by the features.
        own = {view.storage for view in self._tensors} - _written(self._features)
        self._kept = (_written(self._ops) & self._log.kept) - own - trace.kept.in_library_cache
        self._kept_views = {
            view: place for s in self._kept for view, place in trace.kept.views.get(s, {}).items()
        }

    def _follow(self, starts: list[int], within: set[range] | None = None) -> dict[int, Op]:
        """Return by position these operations, and all that read their results up to a linear."""
        found: dict[int, Op] = {}
        pending, seen = list(starts), set[int]()
        while pending:
            op = self._log.ops[position := pending.pop()]
            if op.norm in self._norms or not (within is None or any(position in r for r in within)):
                continue
            if (
                op.func is Event.LAYER
                and op.args[0] in self._trace.norms
                and not self._sharding(op)
            ):
                continue
            found[position] = op
            if op.func is not Event.LAYER or self._sharding(op) is not None:
                for storage in {view.storage for view in op.outputs} - seen:
                    seen.add(storage)
                    pending += self._log.readers[storage]
        return found

    def _sharding(self, layer_op: Op) -> Any:
        """Return how a layer's output is sharded; None if the layer is no column or norm here."""
        return self._columns.get(layer_op.args[0]) or self._norms.get(layer_op.args[0])

    def key(self) -> object:
        """Return all that ``check`` depends on, without the names and addresses of this block."""
        numbers: dict[int, int] = {}

        def renumber(views: Iterable[View]) -> tuple[Any, ...]:
            return tuple((numbers.setdefault(v.storage, len(numbers)), v[1:]) for v in views)

        layers = {name: index for index, name in enumerate([*self._block.layers, *self._norms])}
        ops = tuple(
            (
                op.func,
                layers.get(op.args[0]) if op.func is Event.LAYER else op.args,
                op.kwargs,
                renumber([*op.inputs, *op.outputs]),
                tuple(i and (i.values.numpy().tobytes(), i.is_constant) for i in op.indices),
            )
            for op in self._ops
        )
        kept = frozenset(
            (numbers[storage], renumber(self._trace.kept.views.get(storage, ())))
            for storage in self._kept
        )
        return repr(self._block.spec), ops, renumber(self._tensors), kept

    def check(self) -> None:
        views = [view for op in self._ops for view in (*op.inputs, *op.outputs)]
        views += [*self._tensors, *self._kept_views]
        bounds = Labels(views), Labels(views)
        for view, (dim, by) in self._tensors.items():
            self._label(bounds, view, dim, by)
        last_use = {view.storage: op for op in self._ops for view in (*op.inputs, *op.outputs)}
        for op in self._ops:
            if op.func is Event.LAYER:
                self._check_layer(bounds, op)
            elif op.func is Event.ESCAPE:
                if any(_is_sharded(bounds, view) for view in op.inputs):
                    raise self._error(f"a rank's own features reach {op.args[0]}")
            elif op.func is Event.BACKWARD:
                self._check_gradients_are_complete(bounds, op)
            elif (bounds[0].propagate(op) + bounds[1].propagate(op) >= self._block.heads).any():
                name = op.func.overloadpacket.__name__
                raise self._error(f"{name}() may mix features that different ranks would hold")
            for labels, view in product(bounds, (*op.inputs, *op.outputs)):
                if last_use[view.storage] is op and view.storage not in self._kept:
                    labels.free(view.storage)
        self._check_kept(bounds, views)

    def _error(self, cause: str) -> PlanError:
        return PlanError(self._block.row, f"in its block, {cause}")

    def _bounds(self, view: View, dim: int, by: Any) -> Iterator[torch.Tensor]:
        """Yield both bounds for a tensor that is sharded along ``dim``."""
        heads, before, after = self._block.heads, [], []
        shape = view.shape or (1,)
        for size, unit in get_segments(by, shape[dim]):
            count = self._partition.count(unit)
            before.append(torch.arange(size) * count // size * (heads // count))
            after.append(heads - heads // count - before[-1])
        for parts in (before, after):
            yield torch.cat(parts).float().view(-1, *[1] * (len(shape) - 1 - dim % len(shape)))

    def _label(self, bounds: Bounds, view: View, dim: int, by: Any) -> None:
        for labels, values in zip(bounds, self._bounds(view, dim, by), strict=True):
            labels.write(view, values)

    def _check_layer(self, bounds: Bounds, op: Op) -> None:
        name = op.args[0]
        by = "heads" if name == self._block.row else self._norms.get(name, "shared")
        for view in op.inputs:
            expected = zip(bounds, self._bounds(view, -1, by), strict=True)
            if any((labels.read(view) > most).any() for labels, most in expected):
                raise self._error(f"{name} needs features that another rank would hold")
        if (sharding := self._sharding(op)) is not None:
            self._label(bounds, op.outputs[0], -1, sharding)

    def _check_gradients_are_complete(self, bounds: Bounds, op: Op) -> None:
        """Raise if several ranks hold a value, so that each has only a part of its gradient."""
        heads, kv_heads = self._block.heads, self._partition.kv_heads
        on_one_rank = heads // kv_heads if self._partition.ranks <= kv_heads else 1
        for view in op.inputs:
            if (heads - bounds[0].read(view) - bounds[1].read(view) > on_one_rank).any():
                raise self._error(f"{op.args[0]} would get one rank's part of a gradient")

    def _check_kept(self, bounds: Bounds, views: list[View]) -> None:
        """Raise if the model keeps a rank's own features, other than its keys and values."""
        sharded = [s for s in self._kept if any(labels.has_any(s) for labels in bounds)]
        if not sharded:
            return
        if any(storage not in self._trace.kept.views for storage in sharded):
            raise self._error("a rank's own features are kept, as by a closure or a global")
        others = label_all_but_keys_and_values(self._features, views)
        places = [
            place
            for view, place in self._kept_views.items()
            if _is_sharded(bounds, view) and others.read(view).any()
        ]
        if places:
            raise self._error(f"a rank's own features are kept in {min(places)}")


def _written(ops: Iterable[Op]) -> set[int]:
    return {view.storage for op in ops for view in op.outputs}


def _is_sharded(bounds: Bounds, view: View) -> bool:
    return any(labels.read(view).any() for labels in bounds)
