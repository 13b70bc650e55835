"""The proof of a scheme: the stand-in, run as one rank, must feed each linear what it did whole."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
from backendmap.parallel.infer.proxy_model import prepare_inputs, remove_hooks_after
from backendmap.parallel.infer.tracer import LayerCall, StopTrace, Trace
from backendmap.parallel.tensor import apply
from backendmap.parallel.tensor.bound_plan import BoundTPPlan, TPBlock
from backendmap.parallel.tensor.tp_region import TPRegion

_TOLERANCE = 1e-4


class MismatchError(PlanError):
    """``block`` is the one that was running, if any was."""

    block: TPBlock | None = None


@dataclass(frozen=True)
class FakeGroup(Group):
    """One position among ranks that do not exist. A replay has nothing to tell them."""

    position: int
    count: int

    @property
    def rank(self) -> int:
        return self.position

    @property
    def size(self) -> int:
        return self.count

    def all_reduce(self, *_: Any, **__: Any) -> NoReturn:
        raise AssertionError("A replay does not communicate.")

    broadcast = all_reduce


class Replay:
    """Raises a ``Mismatch`` from ``run``, unless this rank's values are its part of the whole.

    Args:
        until: a block after whose first call to stop.
        learn: see ``Reshapes``.
    """

    def __init__(
        self,
        trace: Trace,
        scheme: BoundTPPlan,
        ranks: int,
        position: int,
        until: TPBlock | None = None,
        learn: Callable[[list[int]], int] | None = None,
    ) -> None:
        self._trace, self._scheme, self._until, self._learn = trace, scheme, until, learn
        self._dims = ParallelDims("", {"tp": ranks}, position, torch.device("cpu"))
        self._dims._add_groups({("tp",): FakeGroup(position, ranks)})
        self._rank = position
        self._regions: dict[TPBlock, TPRegion] = {}
        self._failed: TPBlock | None = None
        self._counts: Counter[str] = Counter()
        self._dropouts = iter(trace.dropouts)

    def run(self) -> None:
        with remove_hooks_after(self._trace.standin.fresh(training=self._trace.training)) as model:
            self._compare(model)

    def _compare(self, model: torch.nn.Module) -> None:
        trace = self._trace
        economy = fake_weights.FakeWeightMode(trace.standin.hollows, on_dropout=self._on_dropout)
        with fake_weights.deterministic_cpu(), torch.no_grad(), _unlogged():
            self._prepare(model)
            given = prepare_inputs(trace.inputs)
            try:
                with economy, self._finishing():
                    outputs = signature.output_values(model(**given))
            except StopTrace:
                return
            except MismatchError:
                raise
            except Exception as error:
                cause = f"on a part of the heads, the code raises {type(error).__name__}: {error}"
                raise self._mismatch("", cause[:300], self._failed) from None
        for name, events in trace.linears.items():
            if self._counts[name] != len(events):
                raise self._mismatch(name, "it is not called as often as in the whole model")
        if len(outputs) != len(trace.outputs) or not all(map(_same, outputs, trace.outputs)):
            raise self._mismatch("", "its output is not that of the whole model")
        for name, values in signature.state_values(model, trace.left).items():
            for found, expected in zip(values, trace.left[name], strict=False):
                # One of another shape is plainly a rank's own heads, as in a cache.
                if found.shape == expected.shape and not _same(found, expected):
                    raise self._mismatch(name, "one rank leaves another value there than the whole")

    @contextmanager
    def _finishing(self) -> Iterator[None]:
        try:
            yield
        finally:
            for region in self._regions.values():
                region.finish()

    def _prepare(self, model: torch.nn.Module) -> None:
        trace, scheme, dims = self._trace, self._scheme, self._dims
        modules = dict(model.named_modules())
        with fake_weights.FakeWeightMode(trace.standin.hollows):
            apply.shard_parameters(modules, scheme, trace.inventory, dims, _view)
        of_layers = apply.layer_partitions(scheme, trace.inventory, dims.size("tp"))
        forwards: dict[str, Any] = {
            name: partial(self._linear, name, None, None)
            for name, layer in trace.inventory.layers.items()
            if layer.kind == "linear"
        }
        for name, style in scheme.alone.items():
            if style.kind == "embedding":
                forwards[name] = trace.inventory.modules[name].forward
        fork = RNGTracker(self._rank)
        for block in scheme.blocks:
            owner = modules[block.owner]
            # Before the region's own hook, which closes it.
            owner.register_forward_hook(partial(self._leave, block), always_call=True)
            self._regions[block] = TPRegion(block, owner, dims, fork, self._learn)
            if block is self._until:
                owner.register_forward_hook(partial(self._stop, block))
            for name in block.layers:
                forwards[name] = partial(self._linear, name, block, of_layers[name][1])
            for relative, segments in block.spec.gathered.items():
                name, cut = block.path(relative), block.deal(dims.size("tp")).cut(tuple(segments))
                forwards[name] = partial(self._norm, name, cut)
        for name, forward in forwards.items():
            vars(modules[name])["forward"] = forward
        # As in the trace, hooks keep torch's layers off their fused kernels.
        for name in forwards:
            modules[name].register_forward_pre_hook(lambda *_: None)

    def _leave(self, block: TPBlock, *_: object) -> None:
        if self._regions[block].is_open:
            self._failed = self._failed or block

    def _stop(self, block: TPBlock, *_: object) -> None:
        if self._counts[block.row]:
            raise StopTrace

    def _mismatch(self, name: str, cause: str, block: TPBlock | None = None) -> MismatchError:
        running = (block for block, region in self._regions.items() if region.is_open)
        block = block or next(running, None)
        fault = MismatchError(name or (block.row if block else ""), cause)
        fault.block = block
        return fault

    def _event(self, name: str, events: list[LayerCall]) -> LayerCall:
        self._counts[name] += 1
        if self._counts[name] > len(events):
            raise self._mismatch(name, "it is called more often than in the whole model")
        return events[self._counts[name] - 1]

    def _linear(
        self, name: str, block: TPBlock | None, cut: DimPartition | None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        (x,) = (*args, *kwargs.values())
        event = self._event(name, self._trace.linears.get(name, []))
        if block is not None and name != block.row:
            self._regions[block].open(x.device)
        with no_dispatch():
            fed, part = event.fed, None
            if block is not None and cut is not None and name == block.row:
                fed = cut.select(fed, -1, self._rank)
                # The sum is several times as quick, and is finite only if all are.
                if not (fed.sum().isfinite() or fed.isfinite().all()):
                    raise self._mismatch(name, "its input is not finite on made-up weights")
            elif cut is not None:
                part = partial(cut.select, dim=-1, position=self._rank)
            gave = self._trace.standin.output_of(name, event.gave, part)
            if not _same(x, fed):
                raise self._mismatch(
                    name, "one rank feeds it other values than the whole model does"
                )
        if block is not None and name == block.row:
            self._regions[block].close()
        return gave

    def _norm(self, name: str, cut: DimPartition, x: torch.Tensor) -> torch.Tensor:
        event = self._event(name, self._trace.norms.get(name, []))
        if not _same(x, cut.select(event.fed, -1, self._rank)):
            raise self._mismatch(name, "one rank feeds it other values than the whole model does")
        return cut.select(event.gave, -1, self._rank).clone()

    def _on_dropout(self, shape: torch.Size) -> None:
        whole = next(self._dropouts, None)
        forked = any(region.is_open for region in self._regions.values())
        if forked and shape == whole:
            raise self._mismatch("", "dropout acts among its heads on a value that all ranks share")
        if not forked and shape != whole:
            raise self._mismatch("", "dropout acts on a rank's own heads after their row layer")


@contextmanager
def _unlogged() -> Iterator[None]:
    """The model has said in the trace what it has to say."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def _view(whole: torch.Tensor, dim: int, cut: DimPartition, position: int) -> torch.Tensor:
    return cut.select(whole, dim, position)


def _same(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if torch.equal(found, expected):
        return True
    found, expected = signature.as_real(found), signature.as_real(expected)
    if not expected.is_floating_point():
        return False
    typical = float(expected.detach().nan_to_num(0, 0, 0).abs().clamp(max=1e3).mean())
    return torch.allclose(found, expected, _TOLERANCE, _TOLERANCE * typical, equal_nan=True)


def validate_plan(trace: Trace, scheme: BoundTPPlan, ranks: int, **options: Any) -> None:
    """Replay each kind of position among ``ranks``."""
    positions = {p for block in scheme.blocks for p in block.deal(ranks).samples()}
    for position in sorted(positions or {ranks - 1}, reverse=True):
        Replay(trace, scheme, ranks, position, **options).run()
