"""Means and losses over a sharded sequence, collective and exact. All tensors are local."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from backendmap._compat.autograd import in_backward, in_custom_function
from backendmap.distributed import autograd
from backendmap.parallel.context import seq_collectives
from backendmap.parallel.context.seq_dim import SeqDim, read_seq_dim, set_seq_dim
from backendmap.parallel.context.state import GATHER_HINT, ContextParallelError


def may_communicate(seq_dim: SeqDim) -> bool:
    """Whether to reduce across the ranks. A hand-written backward pass reduces only local tokens.

    Raises:
        ContextParallelError: the reduction is outside a call of the model, or hidden from autograd.
    """
    cp_state = seq_dim.layout.cp_state
    if in_backward():
        return torch.is_grad_enabled() or _call_site() in cp_state.no_grad_mean_sites
    if cp_state.call is None:
        raise ContextParallelError(
            "it reduces a sharded sequence outside a call of the model. Call the model itself, and "
            "not its forward() or one of its submodules."
        )
    if not torch.is_grad_enabled():
        if in_custom_function() and cp_state.call.grad_enabled:
            raise ContextParallelError(
                "it reduces a sharded sequence where autograd cannot follow, in a custom Function "
                f"or an activation checkpoint with use_reentrant=True. {GATHER_HINT}"
            )
        cp_state.no_grad_mean_sites.add(_call_site())
    cp_state.mark_combined()
    return True


def _call_site() -> tuple[object, int]:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("torch.", "backendmap.")
    ):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def _global_sum(
    values: torch.Tensor, seq_dim: SeqDim, dims: list[int], keepdim: bool
) -> torch.Tensor:
    layout = seq_dim.layout
    unflattened = values.unflatten(seq_dim.dim, (-1, layout.local_length, seq_dim.inner))
    owned = seq_collectives.owned_tokens(unflattened, seq_dim, seq_dim.dim + 1).flatten(
        seq_dim.dim, seq_dim.dim + 2
    )
    partial_sum = owned.sum(dims, keepdim, dtype=torch.promote_types(values.dtype, torch.float32))
    return autograd.all_reduce(partial_sum, layout.cp_state.group)


def mean(
    input: torch.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **rest: Any
) -> torch.Tensor | None:
    """Collective: return the mean over the full sequence; None if it is not over the tokens."""
    seq_dim = read_seq_dim(input)
    dim, keepdim = rest.pop("axis", dim), rest.pop("keepdims", keepdim)
    named = [dim] if isinstance(dim, int) else dim or range(input.dim())
    dims = [each % input.dim() for each in named]
    if rest or seq_dim is None or seq_dim.dim not in dims or not may_communicate(seq_dim):
        return None
    values = input.to(dtype or input.dtype)
    total = _global_sum(values, seq_dim, dims, keepdim)
    count = (
        input.numel() // total.numel() // seq_dim.layout.local_length * seq_dim.layout.global_length
    )
    return (total / count).to(values.dtype)


def cross_entropy(input: torch.Tensor, target: torch.Tensor, **options: Any) -> torch.Tensor | None:
    """Collective: return the cross entropy over the full sequence; None to leave it to torch.

    The targets may be unsharded, so that a model shifts them as it does in one process.
    """
    seq_dim = read_seq_dim(input)
    is_soft = target.is_floating_point()
    is_unsupported = options["size_average"] is not None or options["reduce"] is not None
    is_unsupported |= options["reduction"] not in ("none", "sum", "mean")
    if seq_dim is None or input.dim() < 2 or seq_dim.dim == 1 or is_unsupported:
        return None
    loss_seq_dim = seq_dim._replace(dim=max(seq_dim.dim - 1, 0))
    target_seq_dim = seq_dim if is_soft else loss_seq_dim
    if not read_seq_dim(target) and target.shape[target_seq_dim.dim] == seq_dim.global_size(input):
        target = seq_collectives.split_sequence(target, target_seq_dim)
    if read_seq_dim(target) != target_seq_dim:
        raise ContextParallelError(
            "its targets are neither full nor sharded as its logits are. Pass the targets of the "
            "full sequence, or have the cp_plan split both alike."
        )
    reduction = options.pop("reduction")
    losses = functional.cross_entropy(input, target, reduction="none", **options)
    if reduction == "none":
        return set_seq_dim(losses, loss_seq_dim)
    if not may_communicate(seq_dim):
        return None
    global_sum = partial(
        _global_sum, seq_dim=loss_seq_dim, dims=list(range(losses.dim())), keepdim=False
    )
    if reduction == "sum":
        return global_sum(losses).to(losses.dtype)
    weights = torch.ones_like(losses) if is_soft else target != options["ignore_index"]
    if options["weight"] is not None and not is_soft:
        weights = options["weight"][target * weights] * weights
    return (global_sum(losses) / global_sum(weights)).to(losses.dtype)


def mse_loss(input: torch.Tensor, target: torch.Tensor, **options: Any) -> torch.Tensor | None:
    """Collective: return the MSE over the full sequence; None to leave it to torch."""
    seq_dim, reduction = read_seq_dim(input), options.pop("reduction")
    is_supported = all(option is None for option in options.values()) and reduction != "sum"
    if seq_dim is None or not is_supported or read_seq_dim(target) != seq_dim:
        return None
    losses = set_seq_dim(functional.mse_loss(input, target, reduction="none"), seq_dim)
    return losses if reduction == "none" else mean(losses)
