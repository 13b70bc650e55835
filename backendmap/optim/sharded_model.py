"""What runs around each forward and backward pass of a sharded model, on any backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import in_backward
from backendmap._compat.compile import dynamo_disable, dynamo_skip
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.nn import CALL_METHOD
from backendmap.distributed import exec_order, state
from backendmap.distributed.consensus import CollectiveCall, compare_calls, sample_checksum
from backendmap.distributed.device_mesh import get_group, world_control_group
from backendmap.distributed.exec_order import ShardedUnit
from backendmap.distributed.late_checks import LateChecks
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import Group
from backendmap.model import expert_shards, module_state, signature, traversal
from backendmap.model.module_state import CONVERSION, SHARDING
from backendmap.model.shard_info import Form, Marked, ShardInfo
from backendmap.model.sharded_grad import mark_grad
from backendmap.model.storage import ParamRef, to_local
from backendmap.optim import expert_grads, user_optimizers
from backendmap.optim.grad_buckets import GradBuckets, Replicas
from backendmap.optim.grad_hooks import HookedParam, HookedShard, HookedShards, MutedHooks
from backendmap.optim.model_snapshot import ModelSnapshot

_keys = count(1)
_SHARDED_MODEL = "_backendmap_sharded_model"


class ShardedModel:
    """Keeps the replicas of one model in step, and completes the gradients as each backward ends.

    Args:
        module: the model.
        units: what its backend shards over the data-parallel ranks, in the model's order.
        hooked: the parameters whose hooks run at that end.

    Attributes:
        key: a number for the model, which is the same on all ranks.
        later_hooks: without units, what runs the hooks that were registered after the sharding.
    """

    def __init__(
        self, module: nn.Module, units: Sequence[ShardedUnit], hooked: Sequence[HookedParam]
    ) -> None:
        self.module, self.units, self.key = module, units, next(_keys)
        root = module_state.get_state(traversal.unwrap(module)) or module_state.ModuleState()
        self.group = root.dims._stage_control_group() if root.dims else world_control_group()
        self.find_unused_parameters = root.find_unused_parameters
        groups = (root.dims.group("dp", "cp"),) if root.dims else state.world_groups()
        self._replicas = Replicas.of(traversal.unwrap(module), groups)
        self._copies = _get_copies_group(root.dims) if root.dims and units else None
        self._hooked, self._running_hooks = hooked, hooked
        self._muted = MutedHooks(self._join_backward)
        self.later_hooks: HookedShards | None = None
        self._is_running, self._calls = False, 0
        self._experts = expert_grads.find_reducer(module)
        if self._experts is not None:
            self._experts.attach(self, module)
        self._edits, self._buckets = LateChecks(), GradBuckets()
        self._replicated: list[ParamRef] = []
        self._snapshot: ModelSnapshot | None = None
        self._unmanaged_ids: list[int] = []
        self._owners: dict[nn.Module, ShardedUnit] = {}
        self._root_unit = next((unit for unit in units if unit.module is module), None)
        owner = SHARDING if units else CONVERSION
        module_state.track(traversal.unwrap(module), self, owner=owner)
        module_state.patch_attr(traversal.unwrap(module), _SHARDED_MODEL, self, owner)
        if units:
            self._wrap_calls()
        else:
            self._watch_hooked_params()
            handle = module.register_forward_pre_hook(self._watch_hooked_params)
            module_state.track(traversal.unwrap(module), handle, owner=CONVERSION)

    @staticmethod
    def find(module: nn.Module) -> ShardedModel | None:
        """Return the one that was made for a model, if any."""
        return vars(traversal.unwrap(module)).get(_SHARDED_MODEL)

    def add_hooked(self, hooked: Sequence[HookedParam]) -> None:
        """Run the hooks of further parameters as each backward pass ends."""
        self._hooked = [*self._hooked, *hooked]

    def _wrap_calls(self) -> None:
        owners = self._owners
        for index, unit in enumerate(self.units):
            unit.register(self, index)
            if unit.module is not None and unit is not self._root_unit:
                owners |= {m: unit for m in unit.module.modules() if m is not unit.module}
        # Any module may be the first that is called, as in model.model(ids).
        for _, chain in traversal.named_wrapper_chains(self.module):
            layer = chain[-1]
            for module in chain if next(layer.parameters(), None) is not None else ():
                call = partial(self._call, module, owners.get(module), False)
                module_state.wrap_method(module, CALL_METHOD, call, SHARDING)
            if signature.get_method(layer, "generate"):
                # Its replicas rightly end at different steps.
                call = partial(self._call, layer, owners.get(layer), True)
                module_state.wrap_method(layer, "generate", call, SHARDING)

    def _watch_hooked_params(self, *_: object) -> None:
        if not self.units:
            exec_order.abandon_failed_backward()
        for hooked in self._hooked:
            hooked.watch(self._join_backward)

    def remove(self) -> None:
        """Detach from the model, before it is converted."""
        exec_order.abandon_failed_backward()
        for each in (*self.units, *self._hooked, self._buckets, self._muted):
            each.remove()  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedModel:
        # As in torch, a copy has no gradient hooks. A `ModelCopier` gives it units of its own.
        inert = object.__new__(ShardedModel)
        inert.units = inert._hooked = ()
        inert._buckets, inert._muted = GradBuckets(), MutedHooks(inert._join_backward)
        return inert

    def _call(
        self,
        module: nn.Module,
        unit: ShardedUnit | None,
        may_differ: bool,
        method: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Collective: call a module's method, with the units around that module gathered."""
        if unit is not None and not unit.is_open():
            method = partial(unit.run, method)
        if self._is_running and not may_differ:
            return method(*args, **kwargs)
        return self._call_outermost(module, may_differ, method, args, kwargs)

    @dynamo_skip
    def _call_outermost(
        self,
        module: nn.Module,
        may_differ: bool,
        method: Callable[..., Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        root, was_running = self._root_unit, self._is_running
        is_inside_root = root is not None and module is not self.module
        if in_backward():  # An activation checkpoint is being recomputed.
            if root is not None and is_inside_root and not root.is_open():
                return root.run(method, *args, **kwargs)
            return method(*args, **kwargs)
        if root is not None and not was_running and (is_inside_root or may_differ):
            method = partial(root.run, method)
            if not may_differ and self._can_reuse(root, module):
                return self._call_alone(method, args, kwargs)
        units = () if was_running else self.units
        with exec_order.forward_pass(
            self.group, may_differ=may_differ or self.find_unused_parameters
        ):
            self._is_running, failed = True, True
            try:
                self._start_call(units)
                output, failed = method(*args, **kwargs), False
            finally:
                self._is_running = was_running
                self._finish_call(units, failed=failed)
        self._hook_outputs(output)
        return output

    @dynamo_disable
    def _can_reuse(self, root: ShardedUnit, module: nn.Module) -> bool:
        """Whether the module needs no gather, as a head that is called on chunks after the body."""
        return not any(each in self._owners for each in module.modules()) and root.is_fresh()

    def _call_alone(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._is_running = True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_running = False

    @dynamo_disable
    def _start_call(self, units: Sequence[ShardedUnit]) -> None:
        user_optimizers.finish_step()
        self._watch_hooked_params()
        if self._copies is not None and not self._calls:
            _check_copies(units, self._copies)
        is_due = self._experts is not None and units and not self._calls
        if is_due and (error := expert_shards.compare_copies(self.module)):
            exec_order.fail_pass(error)
        for unit in units:
            unit.checks_edits = self._calls & (self._calls + 1) == 0  # Ever more rarely.
            unit.start_call()

    @dynamo_disable
    def _finish_call(self, units: Sequence[ShardedUnit], *, failed: bool) -> None:
        for unit in units:
            unit.finish_call(failed=failed)
            unit.checks_edits = False
        if units:
            exec_order.check_edits(units, self._edits, wait=not self._calls)

    @dynamo_disable
    def _hook_outputs(self, output: Any) -> None:
        """A rank that used none of the units still has to join the others' backward pass."""
        self._calls += 1
        if not torch.is_grad_enabled():
            return
        with no_torch_function_subclass():
            self._muted.mute(param for _, param in self._find_averaged_params())
            for tensor in signature.tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._join_backward)

    def _find_averaged_params(self) -> list[tuple[ParamRef, torch.Tensor]]:
        """Return the parameters of the units, and those that are whole on each replica."""
        self._find_replicated_params()
        experts = self._experts.find_trained() if self._experts else ()
        return [*experts, *_iter_params(self.units), *((ref, ref.raw) for ref in self._replicated)]

    def _join_backward(self, *_: object) -> None:
        exec_order.join_backward(self)

    def start_backward(self) -> None:
        """Called before the first gradient of a backward pass reaches a parameter."""
        if self.later_hooks is not None:
            self.later_hooks.join_backward()
        self._muted.remove()
        with no_torch_function_subclass():
            on_shards = HookedShard.find_all(self._find_averaged_params())
        self._buckets.reset()
        if any(group.size > 1 for group in self._replicas.groups):
            trained = [ref.raw for ref in self._replicated if ref.raw.requires_grad]
            self._buckets.watch(trained, self._replicas)
        if self._experts is not None:
            exec_order.join_backward(self._experts)
        # They finish in reverse order, so the later hooks run last.
        self._running_hooks = [*on_shards, *self._hooked]
        for hooked in self._running_hooks:
            hooked.start_backward()

    def take_turn(self, turn: int) -> None:
        """Collective: called before each collective of the units in a backward pass."""
        self._buckets.take_turn(turn)
        if self._experts is not None:
            self._experts.take_turn(turn)

    def finish_backward(self) -> None:
        """Collective: average the gradients that no unit has, and run the user's hooks."""
        self._buckets.finish()
        for hooked in reversed(self._running_hooks):
            hooked.finish_backward()
        late = (each for each in self._running_hooks if isinstance(each, HookedShard))
        with no_torch_function_subclass():  # For another pass through the same calls.
            self._muted.mute([each.ref.piece().tensor for each in late])
        has_others = self._experts or any(ref.raw.requires_grad for ref in self._replicated)
        # torch cannot clip DTensors together with plain tensors, or with those of another mesh.
        for ref, param in _iter_params(self.units) if has_others else ():
            if is_dtensor(grad := param.grad) and not isinstance(grad, Marked):
                mark_grad(grad, ShardInfo(ref, Form.DTENSOR))

    def abandon_backward(self) -> None:
        """Forget a backward pass that has raised."""
        self._buckets.reset()
        for each in (*reversed(self.units), *self._running_hooks):
            each.abandon_backward()  # type: ignore[attr-defined]

    def _find_replicated_params(self) -> None:
        """List the parameters that are whole on each replica, such as adapters."""
        if not self.units or (self._snapshot is not None and self._snapshot.is_current()):
            return
        self._snapshot = ModelSnapshot(self.module)
        managed = {id(param) for unit in self.units for param in unit.parameters()}
        others = (
            [id(p) for p in self.module.parameters() if id(p) not in managed] if managed else []
        )
        if others != self._unmanaged_ids:
            refs = traversal.unique_refs(traversal.parameter_refs(self.module))
            self._replicated = [
                ref
                for ref in refs
                if not ref._is_ep_sharded and ref.backend_and_piece(tp_local=True)[1] is None
            ]
            self._unmanaged_ids = others


def _iter_params(units: Sequence[ShardedUnit]) -> Iterator[tuple[ParamRef, torch.Tensor]]:
    for unit in units:
        yield from zip(unit.refs, unit.parameters(), strict=True)


def _get_copies_group(dims: ParallelDims) -> Group | None:
    """Collective: return a CPU group of the ranks that ``dp_replicate`` gives the same shards."""
    if dims._dp_replicate == 1:
        return None
    stage = dims.ranks("dp", "cp", "tp")
    step = len(stage) // dims._dp_replicate
    return get_group(stage[dims.rank() % step :: step], torch.device("cpu"))


def _check_copies(units: Sequence[ShardedUnit], group: Group) -> None:
    """Collective: fail the pass if the full copies differ, as after each rank's own init."""
    with no_torch_function_subclass():
        # The experts may have fewer copies, on other ranks.
        shards = [to_local(p, p) for ref, p in _iter_params(units) if not ref._is_ep_sharded]
        detail = sample_checksum(shards)
    if not compare_calls([group], CollectiveCall("a sharded model"), "", detail=detail):
        exec_order.fail_pass(
            ValueError(
                "With dp_replicate, the copies of the weights differ. Set weights before "
                "parallelize(), or alike on all ranks, as with load_full_state_dict()."
            )
        )
