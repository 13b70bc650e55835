"""Hooks on a model's outermost call, and beside the user's: both give out whole tensors."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from backendmap._compat import nn as compat
from backendmap._compat.autograd import in_backward
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.core import fqn
from backendmap.model import containers, signature, traversal
from backendmap.model.integration import get_integrations
from backendmap.parallel.sequence.grad_sync import agree
from backendmap.parallel.sequence.state import SPState
from backendmap.parallel.sequence.tensor import (
    TokenShardedTensor,
    full_tensor,
    gather_gradient,
    materialize,
    with_whole_gradient,
)

_SUSPENDED = (
    "A backward hook or a global hook would see sharded activations, so sequence_parallel is off "
    "while the model has one. Use forward hooks on modules, and register_hook on their tensors."
)


class RootHook:
    """Starts and ends the calls in which activations are sharded.

    Args:
        warns: whether to say, once, that the model's code leaves little to save.
    """

    def __init__(self, state: SPState, *, warns: bool) -> None:
        self._state, self._warns = state, warns
        self._handles: list[RemovableHandle] = []

    def remove(self) -> None:
        """Remove the hooks that stand beside the user's."""
        while self._handles:
            self._handles.pop().remove()

    @dynamo_disable
    def before(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Collective: the forward pre-hook of the model, and of a library's models inside it."""
        state, outer = self._state, self._state.running
        # By name and not by depth, which a KeyboardInterrupt would leave too high for good.
        if in_backward() or (outer is not None and name != outer and fqn.is_within(name, outer)):
            return None
        self._follow_user_hooks(module)
        state.running, state.calls = name, state.calls + 1
        for each in (state.open_regions, state.entries, state.causes):
            each.clear()
        return containers.map_tensors(with_whole_gradient, (args, kwargs))

    @dynamo_disable
    def after(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        """Collective: the forward hook, which gathers the outputs of the outermost call."""
        state = self._state
        if state.running != name or in_backward():
            return None
        try:
            if output is not None and torch.is_grad_enabled() and self._warns:
                self._warn_if_gathered()
            with no_torch_function_subclass():
                for tensor in signature.tensors_in(output):
                    if isinstance(tensor, TokenShardedTensor):
                        _gather_with_gradient(tensor, "the model's output")
                    if tensor.grad_fn is not None:
                        tensor.register_hook(state.grad_reducer.join)
            # With a gradient it keeps its place in the graph, as for retain_grad().
            return containers.map_tensors(
                lambda t: t if t.requires_grad else full_tensor(t), output, TokenShardedTensor
            )
        finally:
            state.running = state.gathered = None

    def _follow_user_hooks(self, root: nn.Module) -> None:
        """Collective: gather at each module that has a user's hook, on any rank."""
        self.remove()
        modules = [module for _, module in traversal.named_modules(root)]
        unfollowed = [
            *compat.global_hooks(),
            *(h for m in modules for h in compat.backward_hooks(m)),
        ]
        is_suspended, *flags = agree(
            [
                _has_user_hook(unfollowed),
                *(_has_user_hook(compat.forward_hooks(m)) for m in modules),
            ],
            self._state.control,
        )
        self._state.is_suspended = is_suspended
        if is_suspended:
            warnings.warn(_SUSPENDED, stacklevel=1)
        for module in (module for module, flag in zip(modules, flags, strict=True) if flag):
            self._handles += (
                module.register_forward_pre_hook(_gather_for_hook, with_kwargs=True, prepend=True),
                module.register_forward_hook(_gather_for_hook, prepend=True),
            )

    def _warn_if_gathered(self) -> None:
        state, self._warns = self._state, False
        if state.causes and state.entries[False] > max(state.entries[True], 1):
            ((cause, _),) = state.causes.most_common(1)
            warnings.warn(
                f"sequence_parallel saves little memory in this model: {state.entries[False]} of "
                f"{state.entries.total()} inputs of its blocks were whole on each rank, mostly "
                f"because {cause} needs all tokens. Consider leaving the option out.",
                stacklevel=1,
            )


def _has_user_hook(hooks: list[Any]) -> bool:
    """Libraries' hooks do the same on all ranks, so their operations may gather by themselves."""
    packages = {compat.hook_module(hook).partition(".")[0] for hook in hooks}
    return bool(packages) and not packages <= {
        *("torch", "backendmap", "bmtrain"),
        *(each.package for each in get_integrations()),
    }


@dynamo_disable
def _gather_for_hook(module: nn.Module, args: Any, more: Any) -> None:
    with no_torch_function_subclass():
        for tensor in signature.tensors_in((args, more)):
            _gather_with_gradient(tensor, f"a hook on a {type(module).__name__}")


def _gather_with_gradient(tensor: torch.Tensor, cause: str) -> None:
    """Collective: let one rank alone read a tensor, and later its gradient."""
    materialize(tensor, cause)
    if tensor.grad_fn is not None:
        tensor.register_hook(gather_gradient)
