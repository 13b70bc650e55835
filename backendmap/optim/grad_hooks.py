"""Running a user's gradient hooks on a sharded parameter, as they would run in one process.

A hook that was written for the full parameter gets the full gradient of the mean loss, for one
backward pass. That exists only once the pass has ended, so the hook runs then.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.hooks import RemovableHandle

from backendmap._compat.autograd import (
    clear_grad_hooks,
    get_grad_hooks,
    requiring_grad,
    set_grad_hooks,
)
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.graph import current_node, will_accumulate
from backendmap._compat.nn import hook_module
from backendmap.distributed import exec_order, state
from backendmap.distributed.consensus import all_reduce_max
from backendmap.distributed.process_group import Group
from backendmap.model import full_tensor, module_state, param_state
from backendmap.model.module_state import get_stage_placement
from backendmap.model.param_state import GradHooks, ParamState
from backendmap.model.piece import Piece
from backendmap.model.storage import ParamRef, to_local


class HookedParam:
    """One parameter whose hooks, written for the full tensor, run as each backward pass ends."""

    def __init__(self, ref: ParamRef, hooks: GradHooks) -> None:
        self.ref, self._hooks = ref, hooks
        self._earlier: torch.Tensor | None = None
        self._watched: tuple[torch.Tensor, Any] | None = None
        self._plans: dict[object, Any] = {}

    def watch(self, on_grad: Callable[[], None]) -> None:
        """Have autograd call ``on_grad`` before it accumulates a gradient in the parameter."""
        raw = self.ref.piece().tensor
        if self._watched is None or self._watched[0] is not raw:  # to_empty() replaces it.
            with requiring_grad(raw):
                self._watched = raw, raw.register_hook(partial(_notify, on_grad))

    def remove(self) -> None:
        if self._watched is not None:
            self._watched[1].remove()

    def start_backward(self) -> None:
        """Set aside what earlier passes have accumulated."""
        stored = self.ref.piece().tensor
        self._earlier = None if stored.grad is None else stored.grad.detach().clone()
        stored.grad = None

    @torch.no_grad()
    def finish_backward(self) -> None:
        """Collective: run the hooks on this pass's gradient, and add the earlier ones to it."""
        piece = self.ref._piece_in_stage()
        stored, earlier, self._earlier = piece.tensor, self._earlier, None
        is_used = self._transform_grad(piece)
        if earlier is not None and stored.grad is not None:
            to_local(stored, stored.grad).add_(to_local(stored, earlier))
        elif earlier is not None:
            stored.grad = earlier
        for hook in list((self._hooks.after or {}).values()) if is_used else ():
            hook(stored)

    def abandon_backward(self) -> None:
        """Forget a backward pass that has raised."""
        self._earlier = None

    def _transform_grad(self, piece: Piece) -> bool:
        """Collective: run the hooks of ``register_hook``. Returns whether there is a gradient."""
        stored = piece.tensor
        if not all_reduce_max(list(piece.axes), [stored.grad is not None])[0]:
            return False
        local = torch.zeros_like(stored) if stored.grad is None else stored.grad.to_dense()
        gather = full_tensor.Gather(full_tensor.piece_like(piece, local), local.dtype)
        [full] = full_tensor.gather_full_tensors([gather], plans=self._plans)
        stored.grad = full_tensor.shard_like(piece, self._run_hooks(full))
        return True

    def _run_hooks(self, gradient: torch.Tensor) -> torch.Tensor:
        for hook in list((self._hooks.before or {}).values()):
            gradient = gradient if (result := hook(gradient)) is None else result
        return gradient


class HookedShard(HookedParam):
    """Hooks that were registered after the sharding. They get this rank's part of the mean.

    They are out of autograd's tables during a pass, where they would get a replica's own gradient.
    """

    @classmethod
    def find_all(cls, params: Iterable[tuple[ParamRef, torch.Tensor]]) -> list[HookedShard]:
        """Return the user's hooks on each parameter that has any."""
        found = []
        for ref, param in params:
            if _has_user_hooks(param):
                tables = [table or {} for table in get_grad_hooks(param)]
                own = [{k: h for k, h in table.items() if not is_ours(h)} for table in tables]
                found.append(cls(ref, tables, own))
        return found

    def __init__(self, ref: ParamRef, tables: list[Any], own: list[dict[int, Any]]) -> None:
        super().__init__(ref, GradHooks(*own))
        self._tables = list(zip(tables, own, strict=True))

    def start_backward(self) -> None:
        super().start_backward()
        for table, own in self._tables:
            for key in own:
                del table[key]

    def finish_backward(self) -> None:
        self._put_hooks_back()
        super().finish_backward()

    def abandon_backward(self) -> None:
        self._put_hooks_back()
        super().abandon_backward()

    def _put_hooks_back(self) -> None:
        while self._tables:
            table, own = self._tables.pop()
            table.update(own)

    def _transform_grad(self, piece: Piece) -> bool:
        if (gradient := piece.tensor.grad) is not None and self._hooks.before:
            local = to_local(piece.tensor, gradient)
            local.copy_(self._run_hooks(local))
        return gradient is not None


class _Muted(NamedTuple):
    hook: Callable[..., Any]

    def __call__(self, gradient: torch.Tensor) -> Any:
        return None if _is_accumulating() else self.hook(gradient)


def _is_accumulating() -> bool:
    """In a parameter's hook: whether ``.grad`` gets the gradient, as not in ``autograd.grad``."""
    return will_accumulate(current_node())


class MutedHooks:
    """Holds back the hooks of `HookedShard` until a pass begins, and begins it if they are due.

    A gradient may reach a parameter before it reaches the model's output, as that of a penalty
    does. Autograd has read the tables by then, so it is too late to take a hook out.
    """

    def __init__(self, on_grad: Callable[[], None]) -> None:
        self._on_grad = on_grad
        self._muted: list[tuple[Any, RemovableHandle]] = []

    def mute(self, params: Iterable[torch.Tensor]) -> None:
        """Mute the user's hooks on these parameters, and on no others."""
        self.remove()
        for param in params:
            if _has_user_hooks(param) and param.requires_grad:
                handle = param.register_hook(self._begin_pass)
                table = get_grad_hooks(param)[0]
                table.update({k: _Muted(hook) for k, hook in table.items() if not is_ours(hook)})
                self._muted.append((table, handle))

    def __bool__(self) -> bool:
        return bool(self._muted)

    def _begin_pass(self, _: object) -> None:
        if _is_accumulating():
            self._on_grad()

    def remove(self) -> None:
        """Put the hooks back."""
        while self._muted:
            table, handle = self._muted.pop()
            handle.remove()
            table.update({k: each.hook for k, each in table.items() if isinstance(each, _Muted)})


class HookedShards:
    """Runs the hooks of `HookedShard` where no sharded model does, as under cp or ep without dp.

    It joins only a pass in which there are such hooks, and does not communicate.
    """

    key = sys.maxsize  # It finishes last, so it has to start before a model that has earlier hooks.
    units: Sequence[exec_order.ShardedUnit] = ()
    find_unused_parameters = False

    def __init__(self, group: Group) -> None:
        self.group, self._muted = group, MutedHooks(self.join_backward)
        self._params: list[tuple[ParamRef, torch.Tensor]] = []
        self._hooked: list[HookedShard] = []

    def watch(self, refs: Iterable[ParamRef]) -> None:
        """Call before each forward pass, with the parameters that its backward pass averages."""
        if self._hooked:
            exec_order.abandon_failed_backward()
        self._params = [(ref, ref.raw) for ref in refs]
        if not self._hooked:  # Otherwise an activation checkpoint is being recomputed.
            self._mute()

    def _mute(self) -> None:
        with no_torch_function_subclass():
            self._muted.mute(param for _, param in self._params)

    def join_backward(self) -> None:
        """Note that a backward pass has begun."""
        with no_torch_function_subclass():
            has_hooks = self._muted or any(_has_user_hooks(param) for _, param in self._params)
        if has_hooks:
            exec_order.join_backward(self)

    def start_backward(self) -> None:
        self._muted.remove()
        with no_torch_function_subclass():
            self._hooked = HookedShard.find_all(self._params)
        for hooked in self._hooked:
            hooked.start_backward()

    def take_turn(self, turn: int) -> None:
        """It has no collective."""

    def finish_backward(self) -> None:
        while self._hooked:
            self._hooked.pop().finish_backward()
        self._mute()  # For another pass through the same calls.

    def abandon_backward(self) -> None:
        while self._hooked:
            self._hooked.pop().abandon_backward()


def is_ours(hook: object) -> bool:
    """Whether backendmap defines a hook."""
    return hook_module(hook).startswith("backendmap.")


def _has_user_hooks(param: torch.Tensor) -> bool:
    return not all(all(map(is_ours, table.values())) for table in get_grad_hooks(param) if table)


def _notify(on_grad: Callable[[], None], _: object) -> None:
    on_grad()


def restore_hooks(
    refs: list[ParamRef], recorded: dict[str, ParamState], *, has_units: bool
) -> list[HookedParam]:
    """Collective if a weight is sharded: put the recorded hooks on the converted parameters.

    Returns:
        The parameters whose gradients are complete only when a backward pass has ended.
    """
    deferred = []
    for ref in refs:
        hooks, dims = recorded[ref.path].hooks, module_state.get_dims(ref.layer)
        piece, placement = ref._piece_in_stage(), get_stage_placement(ref.layer, ref.name)
        if hooks and placement and len(placement.ranks) > 1:
            warnings.warn(
                f"Several pipeline stages hold {ref.path}, and its gradient hooks get each stage's "
                "part of the gradient. Unless they are linear, as a mask is, change .grad after "
                "forward_backward() instead.",
                stacklevel=1,
            )
        is_averaged = has_units or (dims is not None and dims.size("dp", "cp") > 1)
        is_deferred = is_averaged or piece.flat or piece._is_sharded
        # Otherwise the later hooks stay in the parameter's own tables.
        if recorded[ref.path].tensor() is not ref.raw or (hooks and not is_deferred):
            hooks.extend(recorded[ref.path].later_hooks)
        if is_deferred:
            deferred.append((ref, hooks))
        elif hooks:
            param_state.set_moved_hooks(ref, None)
            set_grad_hooks(ref.raw, (hooks.before, hooks.after))
    if not deferred:
        return []
    # A hook on one rank alone, such as one that logs, needs the gradient from all of them.
    flags = all_reduce_max(list(state.world_groups()), [bool(hooks) for _, hooks in deferred])
    hooked = []
    for ref, hooks in (pair for pair, flag in zip(deferred, flags, strict=True) if flag):
        if recorded[ref.path].tensor() is ref.raw and not param_state.get_moved_hooks(ref):
            clear_grad_hooks(ref.raw)
        param_state.set_moved_hooks(ref, hooks)
        if ref.piece().flat and not has_units:
            with requiring_grad(ref.raw) as raw:
                raw.register_hook(partial(_refuse_hook, ref.path))
        else:
            hooked.append(HookedParam(ref, hooks))
    return hooked


def _refuse_hook(path: str, _: object) -> NoReturn:
    raise NotImplementedError(
        f"{path} had a gradient hook, which cannot run on this backend's flat shard of it. Remove "
        "the hook before the conversion."
    )
