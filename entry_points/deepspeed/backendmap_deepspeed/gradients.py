"""Keeps the local shard of each mean gradient in ``.grad``, where ``zero_grad`` finds it."""

from functools import partial
from typing import Any

import torch
from deepspeed.runtime.comm.coalesced_collectives import reduce_scatter_coalesced

from backendmap_deepspeed import call_order


def register_grad_hooks(name: str, parameter: Any) -> list[Any]:
    """Register the hooks that reduce-scatter a parameter's gradient, and return their handles."""
    return [
        parameter.register_hook(partial(_stash_grad, parameter)),
        parameter.register_post_accumulate_grad_hook(partial(_reduce_scatter_grad, name)),
    ]


def _stash_grad(parameter: Any, gradient: torch.Tensor) -> None:
    """Set the accumulated shard aside, because autograd cannot add a full gradient to it."""
    if parameter.grad is not None:
        parameter.ds_earlier_grad, parameter.grad = parameter.grad, None
        # torch.autograd.grad() comes here, but accumulates nothing.
        torch.autograd.Variable._execution_engine.queue_callback(partial(_restore_grad, parameter))


def _restore_grad(parameter: Any) -> None:
    if (stashed := vars(parameter).pop("ds_earlier_grad", None)) is not None:
        parameter.grad = torch.empty_like(parameter)
        parameter.grad.data = stashed


def _reduce_scatter_grad(name: str, parameter: Any) -> None:
    """Collective: replace a full gradient by this rank's shard of the mean."""
    call_order.check_in_backward(f"the gradient of {name}")
    full = parameter.grad.to_dense().contiguous()
    (shard,) = reduce_scatter_coalesced([full], parameter.ds_process_group)
    stashed = vars(parameter).pop("ds_earlier_grad", None)
    parameter.grad.data = shard.clone() if stashed is None else shard + stashed
