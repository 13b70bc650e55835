"""The last step of ``convert`` and ``parallelize``, which makes the converted model trainable."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from torch import nn

from backendmap._compat.nn import APPLY_METHOD
from backendmap.model import module_state, param_state, sharded_param, traversal
from backendmap.model.integration import get_integrations
from backendmap.model.module_state import CONVERSION
from backendmap.model.param_state import ParamState
from backendmap.model.shard_info import Marked, keep_marks
from backendmap.model.storage import ParamRef
from backendmap.optim import expert_grads, grad_hooks, grad_sync, user_optimizers
from backendmap.optim.sharded_copy import ModelCopier
from backendmap.optim.sharded_model import ShardedModel

if TYPE_CHECKING:
    from backendmap.plugin import Runtime

Shard = Callable[[nn.Module], nn.Module]


def shard_model(
    runtime: Runtime, shard: Shard, recorded: dict[str, ParamState], model: nn.Module
) -> nn.Module:
    """Collective: put a native model on a backend, with all that the user had put on it.

    Args:
        shard: the backend's own conversion.
        recorded: the parameters as they were before any of them was replaced.
    """
    model = shard(model)
    refs = traversal.unique_refs(traversal.parameter_refs(model))
    known = [ref for ref in refs if ref.path in recorded]
    is_parallelized = module_state.get_dims(traversal.unwrap(model)) is not None
    for ref in known:
        if is_parallelized or recorded[ref.path].tensor() is not ref.raw:
            grad_sync.remove_marking_hooks(recorded[ref.path].hooks.after or {})
        param_state.restore_attributes(ref, recorded[ref.path])
    units = runtime._make_units(model)
    root = module_state.get_state(traversal.unwrap(model))
    if units and root is not None and root.handshake is not None:
        units = root.handshake.add_units(units)
    hooked = grad_hooks.restore_hooks(known, recorded, has_units=bool(units))
    expert_grads.install_reducer(model)
    if units or hooked:
        ShardedModel(model, units, hooked)
    if units:
        ModelCopier(model, units, partial(shard_model, runtime, shard, {}))
    sharded_param.mark_tp_shards(refs)
    for integration in get_integrations() if units and not is_parallelized else ():
        integration.after_convert(traversal.unwrap(model))
    if units or is_parallelized:
        user_optimizers.watch_steps()
        _keep_marks_in_casts(traversal.parameter_refs(model))
    is_moved = user_optimizers.move_optimizers(model, recorded, can_move=runtime._has_units)
    if is_moved or (units and is_parallelized):
        grad_sync.configure_grad_sync(model, [runtime])
    if root is not None and root.precision is not None:
        root.precision.wrap_calls()
    return model


def defer_added_hooks(model: nn.Module, refs: list[ParamRef]) -> None:
    """Collective: run the hooks of replicated parameters, added since, on their mean gradients."""
    sharded = ShardedModel.find(model)
    has_units = sharded is not None and bool(sharded.units)
    hooked = grad_hooks.restore_hooks(refs, param_state.record_params(model), has_units=has_units)
    if sharded is not None:
        sharded.add_hooked(hooked)
    elif hooked:
        ShardedModel(model, (), hooked)


def _keep_marks_in_casts(refs: list[ParamRef]) -> None:
    """Make each layer with shards mark the parameters that ``to`` or ``to_empty`` gives it."""
    for layer in dict.fromkeys(ref.layer for ref in refs if isinstance(ref.raw, Marked)):
        module_state.wrap_method(layer, APPLY_METHOD, partial(keep_marks, layer), CONVERSION)
