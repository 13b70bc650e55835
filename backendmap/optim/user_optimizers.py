"""The optimizers that a user has built, before or after the model was sharded."""

from __future__ import annotations

import gc
import warnings
import weakref
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import nn, optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from backendmap._compat.autograd import clear_grad_hooks, in_backward
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.foreach import allow_masked_fill, allow_mixed_lists
from backendmap._compat.nn import hook_module, step_pre_hooks
from backendmap.core import dispatch
from backendmap.distributed import exec_order
from backendmap.model import full_tensor, pp_shards, shard_info, traversal
from backendmap.model.param_state import ParamState, get_copied_path
from backendmap.model.shard_info import Form, Marked, ShardInfo
from backendmap.model.sharded_param import ShardedTensor
from backendmap.model.storage import ParamRef
from backendmap.optim import optimizer as own
from backendmap.optim.owners import assign_owners, has_owners, keep_hooks_last
from backendmap.optim.per_parameter import is_per_parameter
from backendmap.optim.step_arguments import list_params

_NEED_FULL_TENSORS = ("Adafactor", "LBFGS", "Muon")
_step = ExitStack()
_checked: weakref.WeakSet[optim.Optimizer] = weakref.WeakSet()


class ReplacedParam(Marked):
    """Mixed into a parameter that a conversion has replaced, and that the user still holds.

    Its ``grad`` is the new parameter's, so a list of parameters still serves for clipping.
    """

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_torch_function_subclass():
            is_grad = getattr(func, "__self__", None) is torch.Tensor.grad
            if not is_grad or args[0].grad is not None:
                return func(*args, **(kwargs or {}))
        return func(shard_info.get_info(args[0]).ref.piece().tensor, *args[1:])


def move_optimizers(model: nn.Module, recorded: dict[str, ParamState], *, can_move: bool) -> bool:
    """Point the optimizers of a model's replaced parameters at the new ones, and shard their state.

    One that cannot be moved raises at its next step. Returns whether any was moved. State also
    follows a parameter to another device.
    """
    replaced: dict[int, tuple[torch.Tensor, ParamRef]] = {}
    old_devices: dict[int, torch.device] = {}
    for ref in traversal.unique_refs(traversal.parameter_refs(model)):
        old = recorded[ref.path].tensor() if ref.path in recorded else None
        if old is not None and old is not ref.raw:
            replaced[id(old)] = old, ref
        if old is not None and recorded[ref.path].device != ref.raw.device:
            old_devices[id(ref.raw)] = recorded[ref.path].device
    if replaced:
        watch_steps()
    can_move &= any(type(old) is nn.Parameter for old, _ in replaced.values())
    is_moved = False
    # A parameter has no link to its optimizers.
    objects = gc.get_objects() if can_move or old_devices else ()
    found = [each for each in objects if issubclass(type(each), optim.Optimizer)]
    # A wrapper has no groups of its own, and nor has one whose constructor has failed.
    for instance in (each for each in found if "param_groups" in vars(each)):
        held = [replaced[id(p)] for p in list_params(instance) if id(p) in replaced]
        if can_move and held and all(_can_move(instance, old, ref) for old, ref in held):
            _move(instance, replaced)
            own.update_runtimes(instance, model)
            is_moved = True
        _follow_devices(instance, old_devices)
    for old, ref in replaced.values():
        old.grad = None
        if old.requires_grad and type(old) is nn.Parameter:
            # In a table of its own: the user's has gone to the new parameter.
            clear_grad_hooks(old)
            old.register_hook(partial(_refuse_gradient, ref.path))
        shard_info.mark(old, ReplacedParam, ShardInfo(ref, Form.FULL))
    return is_moved


def _refuse_gradient(path: str, _: object) -> NoReturn:
    raise RuntimeError(
        f"The loss uses the tensor that {path} was before the model was sharded or converted, "
        "which no longer trains. Take the parameter from the model again, or detach() the old one."
    )


def _can_move(instance: optim.Optimizer, old: torch.Tensor, ref: ParamRef) -> bool:
    piece = ref.piece()
    is_full = type(old) is nn.Parameter and old.shape == piece.shape and not old.is_meta
    is_shard = piece.flat or ref.is_tp_sharded or pp_shards.is_staged(ref)
    if is_per_parameter(instance):
        # The state must still be complete here, since the owners would change.
        return is_full and piece._codec is None and not has_owners(instance)
    return is_full and piece._codec is None and (not is_shard or _is_elementwise(instance, ref.raw))


def _move(instance: optim.Optimizer, replaced: dict[int, tuple[torch.Tensor, ParamRef]]) -> None:
    keeps_full_state = is_per_parameter(instance)
    for params in (group["params"] for group in instance.param_groups):
        for index, old in enumerate(params):
            if id(old) not in replaced:
                continue
            piece = replaced[id(old)][1].piece()
            params[index] = piece.tensor
            for key, value in instance.state.pop(old, {}).items():
                is_like = key != "step" and getattr(value, "shape", None) == old.shape
                is_like &= not keeps_full_state
                shard = full_tensor.shard_like(piece, value) if is_like else value
                instance.state[piece.tensor][key] = shard
    if (owners := assign_owners(instance)) is not None:
        owners.drop_foreign_state(instance)


def _follow_devices(instance: optim.Optimizer, old_devices: dict[int, torch.device]) -> None:
    """Move the state that was on a parameter's old device, by the id of the parameter."""
    for group in instance.param_groups:
        for param in (p for p in group["params"] if id(p) in old_devices):
            state = instance.state.get(param, {})
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and value.device == old_devices[id(param)]:
                    state[key] = value.to(own.get_state_device(key, param, group))


def _is_elementwise(instance: optim.Optimizer, param: torch.Tensor) -> bool:
    backend = dispatch.backend_of(param)
    runtime = backend and dispatch.get_component(backend, "runtime")
    return own.is_elementwise(instance, [runtime] if runtime else [])


@cache
def watch_steps() -> None:
    """Register the hooks that run around the step of every optimizer."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(finish_step)
    keep_hooks_last()  # torch takes no new global hook while it runs them.


def finish_step(*_: object) -> None:
    """Undo what was done for a step. A model's call does this too, in case the step has raised."""
    _step.close()


def _before_step(instance: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
    finish_step()
    if not in_backward():
        exec_order.abandon_failed_backward()
        exec_order.drop_copies()
    params = list_params(instance)
    for param in params:
        if isinstance(param, ReplacedParam) and _is_trained(shard_info.get_info(param).ref):
            _refuse_replaced(instance, shard_info.get_info(param).ref.path)
    marked: list[Any] = [param for param in params if isinstance(param, ShardedTensor)]
    owners = assign_owners(instance) if marked else None
    if instance not in _checked:
        _check_no_copies(instance, params)
        for shard in [p for p in marked if owners is None or owners.rank_of(p) is None][:1]:
            _check_elementwise(instance, shard)
        allow_mixed_lists(params)
        allow_masked_fill(params if isinstance(instance, optim.Rprop) else ())
        _checked.add(instance)
    if any(callable(each) for each in (*args[1:], *kwargs.values())):
        return  # A closure runs the model.
    # torch's own step is local, and is faster on plain tensors. Another may clip the gradients.
    hooks = (hook_module(hook) for hook in step_pre_hooks(instance))
    if all(
        m.startswith(("torch.optim.", "backendmap."))
        for m in (*hooks, hook_module(type(instance).step))
    ):
        _step.enter_context(shard_info.unmarked(marked))
        _step.enter_context(shard_info.unmarked(param.grad for param in marked))
    if any(map(is_dtensor, marked)) and not all(map(is_dtensor, params)):
        from torch.distributed.tensor.experimental import implicit_replication

        # For the operators of a user's own optimizer that `allow_mixed_lists` leaves to torch.
        _step.enter_context(implicit_replication())


def _check_no_copies(instance: optim.Optimizer, params: list[torch.Tensor]) -> None:
    for path in filter(None, map(get_copied_path, params)):
        raise ValueError(
            f"This {type(instance).__name__} holds a gathered copy of {path}, which the attribute "
            "gives after a call of the model. Take it from named_parameters() instead."
        )


def _is_trained(ref: ParamRef) -> bool:
    return ref.is_parameter and ref.raw.requires_grad


def _refuse_replaced(instance: optim.Optimizer, path: str) -> None:
    raise ValueError(
        f"This {type(instance).__name__} holds the tensor that {path} was before the model was "
        "sharded or converted, so its step would not change the model. Make the optimizer "
        "afterwards, with backendmap.optimizer()."
    )


def _check_elementwise(instance: optim.Optimizer, shard: torch.Tensor) -> None:
    if _is_elementwise(instance, shard) or shard_info.get_info(shard).form is Form.DTENSOR:
        return
    message = own.describe_shard_error(
        instance, f"a shard of {shard_info.get_info(shard).ref.path}"
    )
    if any(name in cls.__name__ for cls in type(instance).__mro__ for name in _NEED_FULL_TENSORS):
        raise ValueError(message)
    warnings.warn(message, stacklevel=4)
