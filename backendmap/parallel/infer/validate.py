"""Validating a bound plan by replaying the proxy model as one rank.

Each linear must get the same input as in the unsharded trace, or this rank's shard of it.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch

from backendmap._compat.dispatch import no_dispatch
from backendmap.core.fqn import PlanError
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.partition import DimPartition
from backendmap.distributed.process_group import Group
from backendmap.distributed.rng import RNGTracker
from backendmap.model import signature
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.infer.excerpt import Excerpt, copy_arguments
from backendmap.parallel.infer.proxy_model import prepare_inputs, remove_hooks_after
from backendmap.parallel.infer.repeats import LayerSkipper
from backendmap.parallel.infer.tracer import LayerCall, StopTrace, Trace
from backendmap.parallel.tensor import apply
from backendmap.parallel.tensor.bound_plan import BoundTPPlan, TPBlock
from backendmap.parallel.tensor.tp_region import TPRegion

_TOLERANCE = 1e-4
_OTHER_INPUT = "one rank feeds it other values than the unsharded model does"


class MismatchError(PlanError):
    """A replay differs from the trace. ``block`` is the block that was running, if any was."""

    block: TPBlock | None = None


@dataclass(frozen=True)
class FakeGroup(Group):
    """One rank of a group whose other ranks do not exist. A replay never communicates."""

    group_rank: int
    count: int

    @property
    def rank(self) -> int:
        return self.group_rank

    @property
    def size(self) -> int:
        return self.count

    def all_reduce(self, *_: Any, **__: Any) -> NoReturn:
        raise AssertionError("A replay does not communicate.")

    broadcast = all_reduce


class Replay:
    """The proxy model run as one rank, and compared with the unsharded trace.

    Args:
        until: a block after whose first call to stop.
        learn: see ``ReshapeMode``.
        excerpt: a call to run in place of the model. The plan shards nothing outside it.
    """

    def __init__(
        self,
        trace: Trace,
        bound_plan: BoundTPPlan,
        ranks: int,
        group_rank: int,
        until: TPBlock | None = None,
        learn: Callable[[list[int]], int] | None = None,
        excerpt: Excerpt | None = None,
    ) -> None:
        self._trace, self._until, self._learn, self._excerpt = trace, until, learn, excerpt
        self._root = "" if excerpt is None else excerpt.module
        # Fused experts are validated by themselves. They and attention give the full output.
        self._bound_plan = replace(bound_plan, expert_blocks=[], attention=[])
        self._dims = ParallelDims("", {"tp": ranks}, group_rank, torch.device("cpu"))
        self._dims._add_groups({("tp",): FakeGroup(group_rank, ranks)})
        self._rank = group_rank
        self._regions: dict[TPBlock, TPRegion] = {}
        self._failed: TPBlock | None = None
        self._counts: Counter[str] = Counter()
        self._draws = iter(trace.draws)
        self._local_constants: tuple[Any, ...] | None = None

    def run(self) -> None:
        """Raise a ``MismatchError`` unless this rank's values are its shards of the traced ones."""
        with remove_hooks_after(self._clone()) as model:
            self._compare(model)

    def record_excerpts(self, cls: type[torch.nn.Module]) -> dict[str, Excerpt]:
        """Run, and return the first call of each module of a class, up to any mismatch."""
        found: dict[str, Excerpt] = {}

        def record(name: str, _: torch.nn.Module, *arguments: Any) -> None:
            if name not in found:
                found[name] = Excerpt(name, copy_arguments(arguments))

        with remove_hooks_after(self._clone()) as model, suppress(MismatchError):
            for name, module in model.named_modules():
                if type(module) is cls:
                    hook = partial(record, name)
                    module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
            self._compare(model)
        return found

    def _clone(self) -> torch.nn.Module:
        return self._trace.proxy.clone_template(training=self._trace.training, module=self._root)

    def _compare(self, model: torch.nn.Module) -> None:
        trace = self._trace
        fake_mode = fake_weights.FakeWeightMode(trace.proxy.fake_weights, self._on_op)
        with fake_weights.deterministic_cpu(), torch.no_grad(), suppress_logging():
            self._prepare(model)
            if self._excerpt is None:
                args, kwargs = (), prepare_inputs(trace.inputs)
            else:
                args, kwargs = copy_arguments(self._excerpt.arguments)
            try:
                with fake_mode, self._finish_regions():
                    outputs = signature.output_values(model(*args, **kwargs))
            except StopTrace:
                return
            except MismatchError:
                raise
            except Exception as error:
                cause = f"on a rank's local heads, the code raises {type(error).__name__}: {error}"
                raise self._mismatch("", cause[:300], self._failed) from None
        if self._excerpt is not None:
            return
        for name, layer_calls in trace.linears.items():
            if self._counts[name] != len(layer_calls):
                raise self._mismatch(name, "it is not called as often as in the unsharded model")
        if len(outputs) != len(trace.outputs) or not all(map(_is_close, outputs, trace.outputs)):
            raise self._mismatch("", "its output is not that of the unsharded model")

    @contextmanager
    def _finish_regions(self) -> Iterator[None]:
        try:
            yield
        finally:
            for region in self._regions.values():
                region.finish()

    def _prepare(self, model: torch.nn.Module) -> None:
        trace, bound_plan, dims = self._trace, self._bound_plan, self._dims
        modules = dict(model.named_modules(prefix=self._root))
        with fake_weights.FakeWeightMode(trace.proxy.fake_weights):
            apply.shard_parameters(modules, bound_plan, trace.model_info, dims, _select_view)
        partitions = apply.layer_partitions(bound_plan, trace.model_info, dims.size("tp"))
        forwards: dict[str, Any] = {
            name: partial(self._linear, name, None, None)
            for name in modules
            if trace.model_info.is_a(name, "linear")
        }
        for name, style in bound_plan.standalone.items():
            if style.kind == "embedding":
                forwards[name] = trace.model_info.modules[name].forward
        rng_tracker = RNGTracker(self._rank)
        for block in bound_plan.blocks:
            owner = modules[block.owner]
            # Before the region's own hook, which closes it.
            owner.register_forward_hook(partial(self._leave, block), always_call=True)
            self._regions[block] = TPRegion(block, owner, dims, rng_tracker, self._learn)
            if block is self._until:
                owner.register_forward_hook(partial(self._stop, block))
            for name in block.layers:
                forwards[name] = partial(self._linear, name, block, partitions[name][1])
            for relative, segments in block.spec.gathered.items():
                name = block.path(relative)
                partition = block.partition_heads(dims.size("tp")).partition_dim(tuple(segments))
                forwards[name] = partial(self._norm, name, partition)
        for name, forward in forwards.items():
            vars(modules[name])["forward"] = forward
        # As in the trace, hooks keep torch's layers off their fused kernels.
        for name in forwards:
            modules[name].register_forward_pre_hook(_do_nothing)
        if self._excerpt is None:
            LayerSkipper(modules, trace.skipped | {name: name for name in trace.skipped.values()})

    def _leave(self, block: TPBlock, *_: object) -> None:
        if self._regions[block].is_open:
            self._failed = self._failed or block

    def _stop(self, block: TPBlock, *_: object) -> None:
        if self._counts[block.row]:
            raise StopTrace

    def _mismatch(self, name: str, cause: str, block: TPBlock | None = None) -> MismatchError:
        running = (block for block, region in self._regions.items() if region.is_open)
        block = block or next(running, None)
        error = MismatchError(name or (block.row if block else ""), cause)
        error.block = block
        return error

    def _next_call(self, name: str, layer_calls: list[LayerCall]) -> LayerCall:
        self._counts[name] += 1
        if self._counts[name] > len(layer_calls):
            raise self._mismatch(name, "it is called more often than in the unsharded model")
        return layer_calls[self._counts[name] - 1]

    def _linear(
        self,
        name: str,
        block: TPBlock | None,
        partition: DimPartition | None,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        (x,) = (*args, *kwargs.values())
        layer_call = self._next_call(name, self._trace.linears.get(name, []))
        if block is not None and name != block.row:
            self._regions[block].open(x.device)
        with no_dispatch():
            expected, select = layer_call.input, None
            if block is not None and partition is not None and name == block.row:
                expected = partition.select(expected, -1, self._rank)
                # The sum is several times as quick, and is finite only if all are.
                if not (expected.sum().isfinite() or expected.isfinite().all()):
                    raise self._mismatch(name, "its input is not finite on fake weights")
            elif partition is not None:
                select = partial(partition.select, dim=-1, position=self._rank)
            output = self._trace.proxy.make_output(name, layer_call.output, select)
            if not _is_close(x, expected):
                raise self._mismatch(name, _OTHER_INPUT)
        if block is not None and name == block.row:
            if self._local_constants is not None:
                cause = "gets a number that depends on how many features a rank holds"
                raise self._mismatch(name, f"in its block, {self._local_constants[0]}() {cause}")
            self._regions[block].close()
        return output

    def _norm(self, name: str, partition: DimPartition, x: torch.Tensor) -> torch.Tensor:
        layer_call = self._next_call(name, self._trace.norms.get(name, []))
        if not _is_close(x, partition.select(layer_call.input, -1, self._rank)):
            raise self._mismatch(name, _OTHER_INPUT)
        return partition.select(layer_call.output, -1, self._rank).clone()

    def _on_op(self, func: Any, args: Any, kwargs: Any, tensors: Any, result: Any) -> None:
        constants = fake_weights.python_constants(func, args, result)
        if constants is not None and constants not in self._trace.constants:
            self._local_constants = constants
        if not fake_weights.is_random(func):
            return
        is_shared = signature.tensors_in(result)[0].shape == next(self._draws, None)
        forked = any(region.is_open for region in self._regions.values())
        if forked and is_shared and self._trace.training:
            raise self._mismatch("", "among its heads, a value that all ranks share is random")
        if not forked and not is_shared:
            raise self._mismatch("", "a rank's own heads get random numbers after their row layer")


def _do_nothing(*_: object) -> None:
    pass


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Silence warnings in logs, which the model has already written during the trace.

    The outermost use visits every logger, so one around all replays saves time.
    """
    if (before := logging.root.manager.disable) >= logging.WARNING:
        yield
        return
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _select_view(
    full: torch.Tensor, dim: int, partition: DimPartition, group_rank: int
) -> torch.Tensor:
    return partition.select(full, dim, group_rank)


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if torch.equal(found, expected):
        return True
    found, expected = signature.as_real(found), signature.as_real(expected)
    if not expected.is_floating_point():
        return False
    typical = float(expected.detach().nan_to_num(0, 0, 0).abs().clamp(max=1e3).mean())
    return torch.allclose(found, expected, _TOLERANCE, _TOLERANCE * typical, equal_nan=True)


def validate_plan(trace: Trace, bound_plan: BoundTPPlan, ranks: int, **options: Any) -> None:
    """Replay the trace as each representative rank of ``ranks``, and raise on a mismatch."""
    group_ranks = {
        p
        for block in bound_plan.blocks
        for p in block.partition_heads(ranks).representative_ranks()
    }
    for group_rank in sorted(group_ranks or {ranks - 1}, reverse=True):
        Replay(trace, bound_plan, ranks, group_rank, **options).run()
