"""Refuses a gradient that reaches a sharded weight from outside its layer.

Code that was written for the native layer, such as a fused loss, takes the shard for the weight.
Autograd makes a new tensor when it adds two gradients. So the layer's own uses hand it only one,
and a weight that then gets another tensor was also used elsewhere.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

# By backward pass, which may be nested in another: the sum of the layer's own gradients so far.
_OWN_GRADIENTS = "_own_gradients"


def watch(name: str, weight: nn.Parameter) -> None:
    """Make a backward pass raise if it reaches the weight by any way but `own_use`."""
    if _OWN_GRADIENTS not in vars(weight):
        own = vars(weight)[_OWN_GRADIENTS] = {}
        is_trained = weight.requires_grad
        weight.requires_grad_().register_hook(partial(_check_gradient, name, own))
        weight.requires_grad_(is_trained)


@contextmanager
def own_use(layer: Any) -> Iterator[None]:
    """A context in which a layer computes with its own weight."""
    weight = layer.weight
    own = vars(weight).get(_OWN_GRADIENTS)
    if own is not None and weight.requires_grad and torch.is_grad_enabled():
        if torch._C._current_graph_task_id() == -1:
            own.clear()  # A backward pass that raised may have left some.
        vars(layer)["weight"] = _OwnUse.apply(weight, own)
    try:
        yield
    finally:
        vars(layer).pop("weight", None)


class _OwnUse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, own: dict[int, torch.Tensor]) -> torch.Tensor:
        ctx.own = own
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, None]:
        total = ctx.own.setdefault(torch._C._current_graph_task_id(), gradient)
        if total is gradient:
            return gradient, None
        total.add_(gradient)
        return None, None


def _check_gradient(name: str, own: dict[int, torch.Tensor], gradient: torch.Tensor) -> None:
    if own.pop(torch._C._current_graph_task_id(), None) is not gradient:
        raise RuntimeError(
            f"{name}.weight is sharded by Megatron, and was used outside its layer, where this "
            f"rank's shard passed for all of it. Call the layer, or convert with skip=[{name!r}]. "
            "For a penalty, use the optimizer's weight_decay."
        )
