"""The means over a split sequence, which are collective and exact. All tensors are plain."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from backendmap._compat.autograd import in_backward, in_custom_function
from backendmap.distributed import autograd
from backendmap.parallel.context import seq_collectives, seq_dim
from backendmap.parallel.context.seq_dim import SeqDim
from backendmap.parallel.context.state import GATHER_HINT, ContextParallelError


def may_communicate(axis: SeqDim) -> bool:
    """False in a hand-written backward pass, which means this rank's own tokens."""
    cp_state = axis.tokens.cp_state
    if in_backward():
        return torch.is_grad_enabled() or _caller() in cp_state.means
    if cp_state.call is None:
        raise ContextParallelError(
            "it reduces a split sequence outside a call of the model. Call the model itself, and "
            "not its forward() or one of its parts."
        )
    if not torch.is_grad_enabled():
        if in_custom_function() and cp_state.call.records:
            raise ContextParallelError(
                "it reduces a split sequence where autograd cannot follow, in a custom Function or "
                f"a checkpoint with use_reentrant=True. {GATHER_HINT}"
            )
        cp_state.means.add(_caller())
    cp_state.note_joined()
    return True


def _caller() -> tuple[object, int]:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("torch.", "backendmap.")
    ):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def _total(values: torch.Tensor, axis: SeqDim, dims: list[int], keepdim: bool) -> torch.Tensor:
    tokens = axis.tokens
    apart = values.unflatten(axis.dim, (-1, tokens.local, axis.inner))
    mine = seq_collectives.owned_tokens(apart, axis, axis.dim + 1).flatten(axis.dim, axis.dim + 2)
    term = mine.sum(dims, keepdim, dtype=torch.promote_types(values.dtype, torch.float32))
    return autograd.all_reduce(term, tokens.cp_state.group)


def mean(
    input: torch.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **rest: Any
) -> torch.Tensor | None:
    """Return None if the mean is not over the tokens."""
    axis = seq_dim.read_seq_dim(input)
    dim, keepdim = rest.pop("axis", dim), rest.pop("keepdims", keepdim)
    named = [dim] if isinstance(dim, int) else dim or range(input.dim())
    dims = [each % input.dim() for each in named]
    if rest or axis is None or axis.dim not in dims or not may_communicate(axis):
        return None
    values = input.to(dtype or input.dtype)
    total = _total(values, axis, dims, keepdim)
    count = input.numel() // total.numel() // axis.tokens.local * axis.tokens.total
    return (total / count).to(values.dtype)


def cross_entropy(input: torch.Tensor, target: torch.Tensor, **options: Any) -> torch.Tensor | None:
    """The targets may be whole, so that a model shifts them as it does in one process."""
    axis = seq_dim.read_seq_dim(input)
    is_soft = target.is_floating_point()
    is_odd = options["size_average"] is not None or options["reduce"] is not None
    is_odd |= options["reduction"] not in ("none", "sum", "mean")
    if axis is None or input.dim() < 2 or axis.dim == 1 or is_odd:
        return None
    of_losses = axis._replace(dim=max(axis.dim - 1, 0))
    of_target = axis if is_soft else of_losses
    if not seq_dim.read_seq_dim(target) and target.shape[of_target.dim] == axis.whole_size(input):
        target = seq_collectives.split_sequence(target, of_target)
    if seq_dim.read_seq_dim(target) != of_target:
        raise ContextParallelError(
            "its targets are neither whole nor split as its logits are. Pass the targets of the "
            "whole sequence, or have the cp_plan split both alike."
        )
    reduction = options.pop("reduction")
    losses = functional.cross_entropy(input, target, reduction="none", **options)
    if reduction == "none":
        return seq_dim.set_seq_dim(losses, of_losses)
    if not may_communicate(axis):
        return None
    total = partial(_total, axis=of_losses, dims=list(range(losses.dim())), keepdim=False)
    if reduction == "sum":
        return total(losses).to(losses.dtype)
    counted = torch.ones_like(losses) if is_soft else target != options["ignore_index"]
    if options["weight"] is not None and not is_soft:
        counted = options["weight"][target * counted] * counted
    return (total(losses) / total(counted)).to(losses.dtype)


def mse_loss(input: torch.Tensor, target: torch.Tensor, **options: Any) -> torch.Tensor | None:
    axis, reduction = seq_dim.read_seq_dim(input), options.pop("reduction")
    is_plain = all(option is None for option in options.values()) and reduction != "sum"
    if axis is None or not is_plain or seq_dim.read_seq_dim(target) != axis:
        return None
    losses = seq_dim.set_seq_dim(functional.mse_loss(input, target, reduction="none"), axis)
    return losses if reduction == "none" else mean(losses)
