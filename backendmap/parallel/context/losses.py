"""Means and losses over a sharded sequence, collective and exact. All tensors are local."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backendmap._compat import frames
from backendmap._compat.autograd import in_backward, in_custom_function
from backendmap.distributed import autograd
from backendmap.parallel.context import gradients, graph, operands, seq_collectives
from backendmap.parallel.context.lengths import global_shape
from backendmap.parallel.context.local_sum import LocalSum
from backendmap.parallel.context.seq_dim import SeqDim, read_seq_dim, set_seq_dim
from backendmap.parallel.context.state import GATHER_HINT, ContextParallelError

_ELEMENTWISE = """
    binary_cross_entropy binary_cross_entropy_with_logits gaussian_nll_loss hinge_embedding_loss
    huber_loss kl_div l1_loss margin_ranking_loss mse_loss poisson_nll_loss smooth_l1_loss
    soft_margin_loss
"""
_OVER_LAST_DIM = """
    cosine_embedding_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss
    triplet_margin_loss
"""
# For each loss, the dimension of its input that holds the classes or features, if any.
_CLASS_DIMS: dict[str, int | None] = {
    **dict.fromkeys(_ELEMENTWISE.split()),
    **dict.fromkeys(_OVER_LAST_DIM.split(), -1),
    **dict.fromkeys(("cross_entropy", "nll_loss"), 1),
}
_get_signature = cache(inspect.signature)


def _may_communicate(seq_dim: SeqDim) -> bool:
    """Whether to reduce across the ranks, and not to leave a partial gradient for a weight.

    Raises:
        ContextParallelError: the reduction is outside a call of the model, or hidden from autograd.
    """
    cp_state = seq_dim.layout.cp_state
    if in_backward():
        is_recomputed = torch.is_grad_enabled() or _call_site() in cp_state.no_grad_mean_sites
        return is_recomputed or not graph.sums_locally()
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


def _global_sum(values: Tensor, seq_dim: SeqDim, dims: Any = None, keepdim: bool = False) -> Tensor:
    layout, group = seq_dim.layout, seq_dim.layout.cp_state.group
    unflattened = values.unflatten(seq_dim.dim, (-1, layout.local_length, seq_dim.inner))
    owned = seq_collectives.owned_tokens(unflattened, seq_dim, seq_dim.dim + 1).flatten(
        seq_dim.dim, seq_dim.dim + 2
    )
    partial_sum = owned.sum(dims, keepdim, dtype=torch.promote_types(values.dtype, torch.float32))
    if not _may_communicate(seq_dim):
        return partial_sum.as_subclass(LocalSum)
    return gradients.count_once(autograd.all_reduce(partial_sum, group), group)


def mean(
    input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **rest: Any
) -> Tensor | None:
    """Collective: return the mean over the full sequence; None if it is not over the tokens."""
    seq_dim = read_seq_dim(input)
    dim, keepdim = rest.pop("axis", dim), rest.pop("keepdims", keepdim)
    named = [dim] if isinstance(dim, int) else dim or range(input.dim())
    dims = [each % input.dim() for each in named]
    if rest or seq_dim is None or seq_dim.dim not in dims:
        return None
    values, shape = input.to(dtype or input.dtype), global_shape(input, seq_dim)
    total = _global_sum(values, seq_dim, dims, keepdim)
    return _keep_local_sum((total / prod(shape[each] for each in dims)).to(values.dtype), total)


def _keep_local_sum(result: Tensor, total: Tensor) -> Tensor:
    """Keep the class of a ``LocalSum``, which operations here drop."""
    return result.as_subclass(LocalSum) if isinstance(total, LocalSum) else result


def _sharded_loss(name: str, *args: Any, **kwargs: Any) -> Tensor | None:
    """Collective: return a loss over the full sequence; None to leave it to torch.

    Any operand may be unsharded, so that a model shifts its targets as it does in one process.
    """
    loss = getattr(functional, name)
    arguments = _get_signature(loss).bind(*args, **kwargs).arguments
    reduction = _pop_reduction(arguments)
    tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
    dims = max(tensor.dim() for tensor in tensors.values())
    shard, seq_dim = operands.first_shard([t for t in tensors.values() if t.dim() == dims])
    if (class_dim := _CLASS_DIMS[name]) is not None:
        class_dim %= dims
    known = ("none", "sum", "mean", *["batchmean"] * (name == "kl_div"))
    if seq_dim is None or seq_dim.dim == class_dim or reduction not in known:
        return None
    is_after_classes = class_dim is not None and class_dim < seq_dim.dim
    loss_seq_dim = seq_dim._replace(dim=seq_dim.dim - is_after_classes)
    for key, tensor in tensors.items():
        # These lack the classes or features. All others broadcast from the last dimension.
        is_for_rows = tensor.dim() < dims and (key == "var" or (key == "target" and class_dim))
        dim = loss_seq_dim.dim if is_for_rows else seq_dim.dim + tensor.dim() - dims
        if dim >= 0 and not (key == "weight" and class_dim and tensor.dim() == 1):
            size = seq_dim.global_size(shard)
            arguments[key] = _shard_operand(key, tensor, seq_dim._replace(dim=dim), size)
    losses = loss(**arguments, reduction="none")
    if reduction == "none":
        return set_seq_dim(losses, loss_seq_dim)
    shape = global_shape(losses, loss_seq_dim)
    count: Any = {"sum": 1, "batchmean": shape[0], "mean": prod(shape)}[reduction]
    if reduction == "mean" and (weights := _mean_weights(name, arguments)) is not None:
        count = _global_sum(weights, loss_seq_dim)
    total = _global_sum(losses, loss_seq_dim)
    return _keep_local_sum((total / count).to(losses.dtype), total)


def _pop_reduction(arguments: dict[str, Any]) -> str:
    reduction = arguments.pop("reduction", "mean")
    size_average, reduce = (arguments.pop(key, None) for key in ("size_average", "reduce"))
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def _shard_operand(key: str, tensor: Tensor, seq_dim: SeqDim, global_size: int) -> Tensor:
    own = read_seq_dim(tensor)
    if own is None and tensor.shape[seq_dim.dim] == global_size:
        return seq_collectives.split_sequence(tensor, seq_dim)
    if own == seq_dim or (own is None and tensor.shape[seq_dim.dim] == 1):
        return tensor
    raise ContextParallelError(
        f"its {key} is neither full nor sharded as the other operands are. Pass that of the full "
        "sequence, or have the cp_plan split all alike."
    )


def _mean_weights(name: str, arguments: dict[str, Any]) -> Tensor | None:
    """Return the weights by whose sum a loss's mean divides; None if it divides by the count."""
    target, weight = arguments.get("target"), arguments.get("weight")
    if name in ("l1_loss", "mse_loss"):
        return weight
    if _CLASS_DIMS[name] != 1 or target is None or target.is_floating_point():
        return None
    is_counted = target != arguments.get("ignore_index", -100)
    return is_counted if weight is None else weight[target * is_counted] * is_counted


def add_dropped_arguments(func: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's keywords with those that torch does not pass to ``__torch_function__``."""
    return {"weight": frames.l1_loss_weight(), **kwargs} if func is functional.l1_loss else kwargs


OVERRIDES: dict[Any, Callable[..., Tensor | None]] = {
    **{getattr(functional, name): partial(_sharded_loss, name) for name in _CLASS_DIMS},
    torch.mean: mean,
    Tensor.mean: mean,
}
