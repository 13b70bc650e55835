"""Turning each rank's gradients into those of the mean loss over the ranks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from backendmap._compat.autograd import graph_task_id, queue_callback, requiring_grad
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.dtensor import is_dtensor
from backendmap.distributed import state
from backendmap.distributed.consensus import CollectiveCall, compare_calls
from backendmap.distributed.device_mesh import world_control_group
from backendmap.distributed.parallel_dims import EXPERT_DP
from backendmap.distributed.process_group import Group
from backendmap.model import module_state, pp_shards, traversal
from backendmap.model.shard_info import Form, Marked, ShardInfo, get_info, unmark
from backendmap.model.sharded_grad import mark_grad
from backendmap.model.storage import ParamRef, to_local
from backendmap.optim.grad_buckets import Replicas, average_gradients, mark_averaged, weak_hook
from backendmap.optim.model_snapshot import ModelSnapshot

if TYPE_CHECKING:
    from backendmap.plugin import Runtime

_CONFIGURED = "_backendmap_grad_sync"
_CLIP_HINT = (
    "Clip on every rank. If a parameter has a gradient on only some of them, use "
    "backendmap.clip_grad_norm_."
)


@dataclass(frozen=True)
class SyncedParam:
    """A parameter, with the groups of its replicas that no framework keeps in sync."""

    ref: ParamRef
    parameter: torch.Tensor
    replica_groups: tuple[Group, ...]


@dataclass
class _Configured:
    """The last result of `configure_grad_sync`, and the model as it was then."""

    snapshot: ModelSnapshot | None = None
    params: list[SyncedParam] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Configured, ()


def configure_grad_sync(model: nn.Module, runtimes: list[Runtime]) -> list[SyncedParam]:
    """Prepare the model's backends for training, and list its parameters. Never communicates."""
    declared: dict[int, tuple[Group, ...]] = {}
    for runtime in runtimes:
        declared |= runtime.prepare(model)
    world = state.world_groups()
    refs = traversal.unique_refs(traversal.parameter_refs(model))
    return [
        SyncedParam(r, r.raw, _get_replica_groups(r, declared.get(id(r.raw)), world)) for r in refs
    ]


def _get_replica_groups(
    ref: ParamRef, declared: tuple[Group, ...] | None, world: tuple[Group, ...]
) -> tuple[Group, ...]:
    dims = module_state.get_dims(ref.layer)
    if dims is None:
        return world if declared is None else declared
    if ref._is_ep_sharded:
        is_whole = declared is None and dims.size(EXPERT_DP) > 1
        return (dims.group(EXPERT_DP),) if is_whole else ()
    # Along the tensor-parallel axis, the backward pass has left each gradient complete.
    groups = (dims.group("dp", "cp"),) if declared is None else declared
    others = (dims.group("tp"), dims.group("pp"))
    return tuple(group for group in groups if group not in others and group.size > 1)


def _configure_if_changed(model: nn.Module, runtimes: list[Runtime]) -> list[SyncedParam]:
    """As `configure_grad_sync`, for a model whose units need nothing from one step to the next."""
    if _CONFIGURED not in vars(model):
        module_state.patch_attr(model, _CONFIGURED, _Configured(), module_state.SHARDING)
    known: _Configured = vars(model)[_CONFIGURED]
    if known.snapshot is None or not known.snapshot.is_current():
        known.params, known.snapshot = configure_grad_sync(model, runtimes), ModelSnapshot(model)
    return known.params


def sync_gradients(model: nn.Module, runtimes: list[Runtime]) -> list[SyncedParam]:
    """Collective: leave in each ``.grad`` the gradient of the mean loss. Safe to repeat."""
    has_units = module_state.is_in_sharded_model(model) and all(r._has_units for r in runtimes)
    with nullcontext() if has_units else traversal.cached_traversal(model):
        params = (_configure_if_changed if has_units else configure_grad_sync)(model, runtimes)
        for runtime in runtimes:
            runtime.finish_backward(model)
            runtime.expose(model)
    with no_torch_function_subclass():
        grads = [param.parameter.grad for param in params]
    for param, grad in zip(params, grads, strict=True):
        if isinstance(grad, Marked) and (info := get_info(grad)).sync:
            unmark(grad)
            if param.ref.stored_piece() is not None:
                mark_grad(grad, replace(info, sync=None))
    by_groups: dict[tuple[Group, ...], list[SyncedParam]] = {}
    for param in params:
        if param.replica_groups:
            by_groups.setdefault(param.replica_groups, []).append(param)
    with torch.no_grad():
        for groups, alike in by_groups.items():
            replicas = Replicas.of(alike[0].ref.layer, groups)
            average_gradients([param.parameter for param in alike], replicas)
    return params


def mark_local_grads(model: nn.Module, runtimes: list[Runtime]) -> list[RemovableHandle]:
    """Have autograd mark each gradient that torch's clipping would take for the model's.

    Those are the gradients that are averaged only at the step, and those of a plugin's shards.
    """
    params, handles = configure_grad_sync(model, runtimes), []
    # The garbage collector cannot see through ``.grad``, so a cycle would keep the model for ever.
    sync = partial(_sync_for_clipping, weakref.ref(model), runtimes)
    for param in params:
        raw, piece = param.parameter, param.ref.piece()
        is_local = param.replica_groups or piece._is_sharded
        is_known = module_state.is_in_sharded_model(param.ref.layer)
        # A pipeline's parameters mark their gradients themselves, under one name on all stages.
        is_known |= pp_shards.is_staged(param.ref)
        if is_local and not (is_known or piece.flat or is_dtensor(raw)) and raw.is_floating_point():
            info = ShardInfo(param.ref, Form.UNKNOWN, sync=sync)
            with requiring_grad(raw):
                handles.append(raw.register_post_accumulate_grad_hook(partial(_mark_grad, info)))
    # Beside plain gradients, torch would take the norm of a DTensor's shard for that of the whole.
    for param in params if handles else ():
        if is_dtensor(raw := param.parameter) and module_state.is_in_sharded_model(param.ref.layer):
            hook = partial(_mark_grad, ShardInfo(param.ref, Form.DTENSOR))
            with requiring_grad(raw):
                handles.append(raw.register_post_accumulate_grad_hook(hook))
    return handles


def _sync_for_clipping(weak_model: weakref.ref[nn.Module], runtimes: list[Runtime]) -> None:
    if (model := weak_model()) is None:
        raise RuntimeError(
            "A gradient is not averaged over the ranks yet, and its model has been freed. Keep the "
            "model for as long as you clip or unscale its gradients."
        )
    # torch has listed the gradients already, and would miss one that the averaging adds.
    refs = traversal.unique_refs(traversal.parameter_refs(model))
    call = CollectiveCall("torch's clipping", [ref.raw.grad is None for ref in refs])
    compare_calls([world_control_group()], call, _CLIP_HINT, order_hint=_CLIP_HINT)
    sync_gradients(model, runtimes)


def remove_marking_hooks(table: dict[int, Any]) -> None:
    """Take the hooks of `mark_local_grads` out of a parameter's table of hooks."""
    for key in [key for key, hook in table.items() if getattr(hook, "func", None) is _mark_grad]:
        del table[key]


def _mark_grad(info: ShardInfo, parameter: torch.Tensor) -> None:
    if parameter.grad is not None:
        mark_grad(parameter.grad, info)


def scale_gradient(parameter: torch.Tensor, factor: torch.Tensor) -> None:
    """Multiply an averaged gradient by a factor that is the same on all ranks."""
    assert parameter.grad is not None
    gradient = to_local(parameter, parameter.grad)
    gradient.mul_(factor.to(gradient.device))
    mark_averaged(parameter)


class GradReducer:
    """Averages gradients over the data-parallel ranks as each backward pass ends, as DDP does.

    Use it for replicated parameters that a backend does not reduce itself, so that any optimizer
    can train them. `optimizer` and `clip_grad_norm_` average such a gradient again only if it has
    changed since, on any rank.

    Args:
        module: a module of the model. After `parallelize`, the mean is over its axes "dp" and
            "cp"; otherwise it is over all ranks.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, dims = module, module_state.get_dims(module)
        self._groups = (dims.group("dp", "cp"),) if dims else state.world_groups()
        self._hooked: list[tuple[torch.Tensor, RemovableHandle]] = []
        self._queued_in = -1

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Average these parameters' gradients from now on, and no others.

        Args:
            parameters: the same ones, in the same order, on every rank. Frozen ones are skipped
                until they are unfrozen. A backward pass must reach one of them on all ranks or
                on none.
        """
        self._watch(parameters, self._queue)

    def _watch_while_alive(self, parameters: Iterable[torch.Tensor]) -> None:
        """As `watch`, for a reducer that the model holds, and that must not hold it for ever."""
        self._watch(parameters, weak_hook(self._queue))

    def _watch(self, parameters: Iterable[torch.Tensor], hook: Callable[..., None]) -> None:
        weights = list(parameters) if self._groups else []
        if list(map(id, weights)) != [id(weight) for weight, _ in self._hooked]:
            self.remove()
            for weight in weights:
                with requiring_grad(weight):
                    handle = weight.register_post_accumulate_grad_hook(hook)
                self._hooked.append((weight, handle))

    def remove(self) -> None:
        """Remove the reducer's hooks from all parameters."""
        while self._hooked:
            self._hooked.pop()[1].remove()

    def _queue(self, _: torch.Tensor) -> None:
        is_needed = not module_state.is_in_sharded_model(self._module)
        if is_needed and self._queued_in != (task := graph_task_id()):
            self._queued_in = task
            queue_callback(self._average)

    def _average(self) -> None:
        trained = [weight for weight, _ in self._hooked if weight.requires_grad]
        with torch.no_grad():
            average_gradients(trained, Replicas.of(self._module, self._groups))
