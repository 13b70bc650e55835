"""Operations that torch's DTensor gets wrong without an error, or has no rule for."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch.nn import functional

from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.pytree import tree_leaves, tree_map, tree_map_only
from backendmap._compat.versions import release
from backendmap.layout.chunking import chunk_range
from backendmap.layout.placement import REPLICATED, Placement, from_torch_placement
from backendmap.layout.scope import as_mesh
from backendmap.layout.sharding_spec import replicated_spec
from backendmap.spmd import spec
from backendmap.spmd.autograd import TargetSpec, redistribute_from_spec, redistribute_to
from backendmap.spmd.dtensor_fixes import partial

# These give Python a value, and DTensor would give each rank that of its shard or partial sum.
_READS = {
    *("item", "tolist", "numpy", "is_nonzero", "__array__", "__format__", "__contains__"),
    *("__bool__", "__complex__", "__float__", "__index__", "__int__", "allclose", "equal"),
}
# On shards, these give wrong values, fail on some ranks only, or fail in the backward pass.
# `scripts/tox -e operations` finds them.
_NEED_FULL_TENSORS = re.compile(
    r"(adaptive_|fractional_)?(avg|max|lp)_(un)?pool\dd.*|conv(_transpose)?\dd|convolution|conv_tbc"
    r"|(native_)?group_norm|local_response_norm|interpolate|linear_cross_entropy|ctc_loss"
    r"|hard(swish|sigmoid|shrink|tanh)|log_?sigmoid|softshrink|relu6|prelu"
    r"|(multilabel_soft_margin|cosine_embedding)_loss|repeat_interleave|pixel_(un)?shuffle"
    r"|addmv|one_hot|cov|corrcoef|(nan)?quantile|cum(prod|max|min)|prod"
    r"|(diagonal|select|slice)_scatter|select|squeeze_copy|tensor_split|index_put|take|stft|ormqr"
    # Each rank would draw only for its shard, and the ranks' RNG states would diverge.
    r"|(feature_)?alpha_dropout|rrelu|bernoulli|multinomial|normal|poisson|gumbel_softmax"
    r"|rand(n|int)?_like|cauchy|exponential|geometric|log_normal|random|uniform|\w+_lowrank"
)
# Before torch 2.13, these also fail on some ranks, if a shard's length is at most this.
_LONGEST_FAILING_SHARD = {
    **dict.fromkeys(("index_add", "tensordot", "logsumexp"), inf),
    **{"squeeze": 1, "layer_norm": 0, "native_layer_norm": 0},
}
# These fail, or give NaN, on a rank whose shard is empty.
_NEED_ELEMENTS = re.compile(
    r"(a|arg)?(max|min)|aminmax|(linalg_(vector_|matrix_)?)?norm(alize)?|dist"
)
# On a tensor without elements, DTensor may search for their rule for ever.
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "unflatten"}
_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
# DTensor takes these for changes in place, by their last character, and returns the operand.
_SHIFTS = {"__lshift__": torch.bitwise_left_shift, "__rshift__": torch.bitwise_right_shift}
_NO_RULE = re.compile(
    "does not have a sharding strategy|Sharding propagation failed|not supported with DTensor"
    "|got mixed torch.Tensor and DTensor|in-place operations that require placement changes"
    "|redistribute from .* not supported yet"
)

Function = Callable[..., Any]


def call_op(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Collective where needed. Apply ``func`` to torch's DTensors, as to the full tensors."""
    name = getattr(func, "__name__", "")
    if needs_replicated(name, args, kwargs):
        return run_replicated(func, args, kwargs)
    if func in _DROPOUTS and kwargs["training"] and kwargs["p"]:
        return _dropout(func, args[0], kwargs)
    if kwargs.get("reduction") in ("mean", "sum") and getattr(functional, name, None) is func:
        return _reduce_loss(func, args, kwargs)
    if name in ("linear", "matmul", "__matmul__") and [a.ndim for a in args[:2]] == [1, 2]:
        # DTensor loses track of the shape when these squeeze their result in place.
        return call_op(func, (args[0].unsqueeze(0), *args[1:]), kwargs).squeeze(0)
    if name in _SHIFTS:
        return call_op(_SHIFTS[name], args, kwargs)
    if name == "__rmatmul__":
        return call_op(torch.matmul, args[::-1], kwargs)
    if partial.needs_reduction(func, args, kwargs):
        args, kwargs = tree_map(partial.reduce_partial, (args, kwargs))
    try:
        result = func(*args, **kwargs)
    except (NotImplementedError, RuntimeError) as error:
        if not lacks_sharding_rule(error):
            raise
    else:
        if partial.has_rounded_terms(result, args):
            return call_op(func, (partial.reduce_partial(args[0]), *args[1:]), kwargs)
        # A partial mean or maximum is no placement of ours, and later operations mishandle some.
        return spec.normalize_placements(result) if partial.is_partial(result) else result
    return run_replicated(func, args, kwargs)


def lacks_sharding_rule(error: Exception) -> bool:
    """Such an error comes from the shapes and placements alone, so every rank gets it."""
    return _NO_RULE.search(str(error)) is not None


def needs_replicated(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in _READS or _NEED_FULL_TENSORS.fullmatch(name) or kwargs.get("dropout_p"):
        return True
    if name in _LONGEST_FAILING_SHARD and release(torch.__version__) < (2, 13):
        leaves = tree_leaves((args, kwargs))
        return any(_has_short_shard(leaf, _LONGEST_FAILING_SHARD[name]) for leaf in leaves)
    if name in _RESHAPES:
        return bool(args) and not args[0].numel()
    if not _NEED_ELEMENTS.fullmatch(name):
        return False
    # The gradient of a maximum over all dimensions is NaN, or fails.
    if name in ("max", "min") and len(args) == 1 and not kwargs and args[0].requires_grad:
        return True
    options = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) in (int, float)]
    over_all = not options if name in ("amax", "amin") else inf in map(abs, options)
    return over_all or any(map(_has_short_shard, tree_leaves(args)))


def _has_short_shard(value: Any, longest: float = 0) -> bool:
    """Whether a rank's shard is empty, or at most this long in a sharded dimension."""
    if not is_dtensor(value):
        return False
    chunks: list[list[tuple[int, int]]] = [[] for _ in value.shape]
    for count, placement in zip(value.device_mesh.shape, value.placements, strict=True):
        if isinstance(dim := from_torch_placement(placement), int):
            chunks[dim].append((count, count - 1))
    # The last rank's shard is the smallest.
    return any(
        chunk_range(size, last)[1] <= (longest if last else 0)
        for size, last in zip(value.shape, chunks, strict=True)
    )


def _dropout(func: Function, tensor: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """Draw the full mask on every rank, as one process would. Nothing is sent."""
    mask = func(torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device), **kwargs)
    return tensor * _distribute_like(mask, tensor)


def _distribute_like(tensor: torch.Tensor, like: Any) -> torch.Tensor:
    """Return a full tensor on the mesh of ``like``, and sharded like it if it has its shape."""
    source = replicated_spec(tuple(tensor.shape), as_mesh(like.device_mesh))
    placement = source.placement
    if tensor.shape == like.shape:
        entries = map(from_torch_placement, like.placements)
        placement = Placement(entry if isinstance(entry, int) else REPLICATED for entry in entries)
    return redistribute_to(tensor, source, TargetSpec(placement, like.device_mesh, may_alias=False))


def _reduce_loss(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """DTensor takes the mean of the ranks' means, however many elements each one counted."""
    given: Any = inspect.signature(func).bind(*args, **kwargs).arguments
    if given.get("size_average") is not None or given.get("reduce") is not None:
        return run_replicated(func, args, kwargs)
    losses = call_op(func, args, {**kwargs, "reduction": "none"})
    total, target, weight = losses.sum(), given.get("target"), given.get("weight")
    if kwargs["reduction"] == "sum":
        return total
    if func in (functional.cross_entropy, functional.nll_loss) and not target.is_floating_point():
        counted = target != given.get("ignore_index", -100)
        return total / (counted if weight is None else weight[target * counted] * counted).sum()
    if func in (functional.l1_loss, functional.mse_loss) and weight is not None:
        return total / weight.sum()
    return total / losses.numel()


def run_replicated(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Gather the operands, and have each rank compute all of the result."""
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if is_dtensor(leaf)]
    replicated = Placement([REPLICATED] * operands[0].device_mesh.ndim)

    def gather(leaf: Any) -> Any:
        if not is_dtensor(leaf):
            return leaf
        return redistribute_from_spec(
            spec.normalize_placements(leaf), None, replicated, may_alias=False
        )

    full_args, full_kwargs = tree_map(gather, (args, kwargs))
    result = func(*full_args, **full_kwargs)
    if func.__name__ in _READS:
        return result
    if any(p.is_shard() for operand in operands for p in operand.placements):
        warnings.warn(
            f"torch's DTensor cannot run {func.__name__} on these shards, so each rank gathered "
            "the full tensors. To avoid that, write this step with call_local_view().",
            stacklevel=2,
        )
    return tree_map_only(torch.Tensor, lambda full: _distribute_like(full, operands[0]), result)
