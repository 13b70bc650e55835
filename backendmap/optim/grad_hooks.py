"""Running a user's gradient hooks on a sharded parameter, as they would run in one process.

A hook that was written for the full parameter gets the full gradient of the mean loss, for one
backward pass. That exists only once the pass has ended, so the hook runs then.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch

from backendmap._compat.autograd import (
    clear_grad_hooks,
    get_grad_hooks,
    requiring_grad,
    set_grad_hooks,
)
from backendmap.distributed import state
from backendmap.distributed.consensus import all_reduce_max
from backendmap.model import full_tensor, module_state, param_state
from backendmap.model.param_state import GradHooks, ParamState
from backendmap.model.storage import ParamRef, to_local


class HookedParam:
    """One parameter whose hooks run at the end of each backward pass.

    Args:
        is_local: whether the hooks were put on the shard, and so take the gradient as it is stored.
    """

    def __init__(self, ref: ParamRef, hooks: GradHooks, *, is_local: bool = False) -> None:
        self.ref, self._hooks, self._is_local = ref, hooks, is_local
        self._earlier: torch.Tensor | None = None
        self._watched: tuple[torch.Tensor, Any] | None = None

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
        if self._is_local:  # Autograd would run them too, on the gradient of a penalty.
            set_grad_hooks(stored, (OrderedDict(), get_grad_hooks(stored)[1]))

    @torch.no_grad()
    def finish_backward(self) -> None:
        """Collective: run the hooks on this pass's gradient, and add the earlier ones to it."""
        piece = self.ref.piece()
        stored, earlier = piece.tensor, self._earlier
        self.abandon_backward()
        is_used = stored.grad is not None
        if not self._is_local:
            is_used = bool(all_reduce_max(list(piece.axes), [is_used])[0])
        if is_used:
            gradient = torch.zeros_like(stored) if stored.grad is None else stored.grad.to_dense()
            if not self._is_local:
                gradient = full_tensor.gather_full_tensor(full_tensor.piece_like(piece, gradient))
            for hook in list((self._hooks.before or {}).values()):
                gradient = gradient if (result := hook(gradient)) is None else result
            stored.grad = gradient if self._is_local else full_tensor.shard_like(piece, gradient)
        if earlier is not None and stored.grad is not None:
            to_local(stored, stored.grad).add_(to_local(stored, earlier))
        elif earlier is not None:
            stored.grad = earlier
        for hook in list((self._hooks.after or {}).values()) if is_used else ():
            hook(stored)

    def abandon_backward(self) -> None:
        """Undo what ``start_backward`` has done."""
        self._earlier = None
        if self._is_local:
            stored = self.ref.piece().tensor
            set_grad_hooks(stored, (self._hooks.before, get_grad_hooks(stored)[1]))


def _notify(on_grad: Callable[[], None], _: object) -> None:
    on_grad()


def find_hooks_on_shard(ref: ParamRef, param: torch.Tensor) -> HookedParam | None:
    """Return the hooks that the user has registered on a sharded parameter, if there are any."""
    table = get_grad_hooks(param)[0]
    if table and any(getattr(hook, "func", None) is not _notify for hook in table.values()):
        return HookedParam(ref, GradHooks(table), is_local=True)
    return None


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
        piece = ref.piece()
        is_averaged = has_units or (dims is not None and dims.size("dp", "cp") > 1)
        if is_averaged or piece.flat or any(group.size > 1 for group in piece.axes):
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
