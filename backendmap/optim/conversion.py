"""The last step of ``convert`` and ``parallelize``, which makes the converted model trainable."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from torch import nn

from backendmap._compat.nn import APPLY_METHOD
from backendmap.model import module_state, param_state, shard_info, sharded_param, traversal
from backendmap.model.integration import get_integrations
from backendmap.model.param_state import ParamState
from backendmap.model.storage import ParamRef
from backendmap.optim import grad_hooks, grad_sync, user_optimizers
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
    for ref in known:
        param_state.restore_attributes(ref, recorded[ref.path])
    units = runtime._make_units(model)
    hooked = grad_hooks.restore_hooks(known, recorded, has_units=bool(units))
    if units or hooked:
        ShardedModel(model, units, hooked)
    if units:
        ModelCopier(model, units, partial(shard_model, runtime, shard, {}))
    sharded_param.mark_tp_shards(refs)
    is_parallelized = module_state.get_dims(traversal.unwrap(model)) is not None
    for integration in get_integrations() if units and not is_parallelized else ():
        integration.after_convert(traversal.unwrap(model))
    if units or is_parallelized:
        user_optimizers.watch_steps()
    is_moved = user_optimizers.move_optimizers(model, recorded, can_move=runtime._has_units)
    if is_moved or (units and is_parallelized):
        grad_sync.configure_grad_sync(model, [runtime])
    return model


def defer_added_hooks(model: nn.Module, refs: list[ParamRef]) -> None:
    """Collective: run the hooks of replicated parameters, added since, on their mean gradients."""
    logs = module_state.ensure_state(traversal.unwrap(model)).undo_log.values()
    sharded = next((each for log in logs for each in log if isinstance(each, ShardedModel)), None)
    has_units = sharded is not None and bool(sharded.units)
    hooked = grad_hooks.restore_hooks(refs, param_state.record_params(model), has_units=has_units)
    if sharded is not None:
        sharded._hooked = [*sharded._hooked, *hooked]
    elif hooked:
        ShardedModel(model, (), hooked)


def keep_marks_in_casts(model: nn.Module) -> None:
    """Make each layer of a tensor-parallel model mark the parameters that ``to`` gives it."""
    for _, layer in traversal.named_modules(model):
        if layer._parameters:
            module_state.wrap_method(layer, APPLY_METHOD, partial(shard_info.keep_marks, layer))
