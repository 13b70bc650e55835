"""Leaving this rank's share of each mean gradient in ``.grad``, where ``zero_grad`` finds it."""

from functools import partial
from typing import Any

import torch
from deepspeed.runtime.comm.coalesced_collectives import reduce_scatter_coalesced


def watch(parameter: Any) -> list[Any]:
    """Return the handles of the hooks that do so for one parameter."""
    return [
        parameter.register_hook(partial(_set_aside, parameter)),
        parameter.register_post_accumulate_grad_hook(_keep_share),
    ]


def _set_aside(parameter: Any, gradient: torch.Tensor) -> None:
    """Autograd could not add a whole gradient to a share."""
    if parameter.grad is not None:
        parameter.ds_earlier_grad, parameter.grad = parameter.grad, None
        # torch.autograd.grad() comes here, but accumulates nothing.
        torch.autograd.Variable._execution_engine.queue_callback(partial(_put_back, parameter))


def _put_back(parameter: Any) -> None:
    if (earlier := vars(parameter).pop("ds_earlier_grad", None)) is not None:
        parameter.grad = torch.empty_like(parameter)
        parameter.grad.data = earlier


def _keep_share(parameter: Any) -> None:
    """Collective: replace a whole gradient by this rank's share of the mean."""
    whole = parameter.grad.to_dense().contiguous()
    (share,) = reduce_scatter_coalesced([whole], parameter.ds_process_group)
    earlier = vars(parameter).pop("ds_earlier_grad", None)
    parameter.grad.data = share.clone() if earlier is None else share + earlier
