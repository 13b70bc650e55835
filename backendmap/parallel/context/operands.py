"""Arguments that were written for the full sequence: sharded to match this rank, or refused.

Call this module only with the ``__torch_function__`` of ``SeqShardedTensor`` disabled.
"""

from __future__ import annotations

from functools import cache
from math import prod
from typing import Any

import torch

from backendmap._compat.autograd import in_backward
from backendmap.parallel.context import seq_collectives
from backendmap.parallel.context.seq_dim import SeqDim, read_seq_dim
from backendmap.parallel.context.state import GATHER_HINT, ContextParallelError

_BROADCASTS = """
    add addcdiv addcmul and clamp div eq gather ge gt le lerp logical_and logical_or lt masked_fill
    max maximum min minimum mse_loss mul multiply ne or pow sub take_along_dim true_divide truediv
    where
"""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def shard_operands(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Return the arguments of the torch function ``name``, adapted to this rank's tokens.

    Raises:
        ContextParallelError: an index or a size refers to positions of the full sequence.
    """
    if _broadcasts(name):
        return _shard_broadcast_operands(name, args, kwargs)
    seq_dim = _seq_dim_or_none(args[0]) if args and name in _BOUNDS_BY_OP else None
    if seq_dim is None:
        return args, kwargs
    if name in ("view", "reshape"):
        return _localize_view(seq_dim, *args), kwargs
    size, global_size = args[0].shape[seq_dim.dim], seq_dim.global_size(args[0])
    bounds = () if in_backward() else _BOUNDS_BY_OP[name](seq_dim.dim, *args, **kwargs)
    # torch clamps a bound to this rank's length, so the result would pass for all tokens.
    if any(size <= abs(bound) < global_size for bound in bounds):
        raise ContextParallelError(
            f"it picks positions of a sharded sequence by number. {GATHER_HINT}"
        )
    return args, kwargs


def _seq_dim_or_none(value: object) -> SeqDim | None:
    return read_seq_dim(value) if isinstance(value, torch.Tensor) else None


@cache
def _broadcasts(name: str) -> bool:
    bare = name.strip("_")
    forms = {bare, bare.removeprefix("r"), bare.removeprefix("i")}
    return not forms.isdisjoint(_BROADCASTS.split())


def _shard_broadcast_operands(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """Shard each operand that covers the full sequence, such as a table of rotary angles."""
    found = next(
        ((v, seq_dim) for v in (*args, *kwargs.values()) if (seq_dim := _seq_dim_or_none(v))), None
    )
    if found is None:
        return args, kwargs
    shard, seq_dim = found

    def split_if_full(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value is shard:
            return value
        dim = seq_dim.dim + value.dim() - shard.dim()
        if dim < 0 or value.shape[dim] != seq_dim.global_size(shard) or read_seq_dim(value):
            return value
        return seq_collectives.split_sequence(value, seq_dim._replace(dim=dim))

    # A copy of what is written to would leave the caller's tensor as it was.
    is_inplace = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    args = tuple(
        value if is_inplace and not at else split_if_full(value) for at, value in enumerate(args)
    )
    return args, {
        key: value if key == "out" else split_if_full(value) for key, value in kwargs.items()
    }


def _localize_view(seq_dim: SeqDim, tensor: torch.Tensor, *shape_args: Any) -> tuple[Any, ...]:
    """Replace a view's global shape, which GPT-2 asks for, with the local shape."""
    sizes = shape_args[0] if shape_args and isinstance(shape_args[0], tuple | list) else shape_args
    global_shape = seq_collectives.replace_sizes(
        tensor.shape, {seq_dim.dim: seq_dim.global_size(tensor)}
    )
    same = [asked in (own, -1) for asked, own in zip(sizes, global_shape, strict=False)]
    if len(sizes) <= seq_dim.dim or sizes[seq_dim.dim] == -1 or not all(same[: seq_dim.dim + 1]):
        return tensor, *shape_args
    if len(sizes) == len(global_shape) and all(same):
        return tensor, tensor.shape
    # Flattened with a batch, the local length may equal the global one by chance.
    if in_backward() or prod(sizes) == tensor.numel():
        return tensor, *shape_args
    raise ContextParallelError(
        f"it asks for all {global_shape[seq_dim.dim]} tokens of a sharded sequence. Take the "
        "length from the tensor itself, or have the cp_plan split the sequence before the length "
        "is read."
    )


def _index_bounds(dim: int, tensor: torch.Tensor, index: Any, *_: object) -> list[int]:
    steps = index if isinstance(index, tuple) else (index,)
    widths = [_dims_indexed(step) for step in steps]
    at = 0
    for step, width in zip(steps, widths, strict=True):
        if at == dim and isinstance(step, slice):
            start, stop = (None if end is None else int(end) for end in (step.start, step.stop))
            # The last segment of a concatenated sequence may end at this rank's length.
            is_last = bool(start) and stop == tensor.shape[dim]
            return [end for end in (start, None if is_last else stop) if end is not None]
        at += tensor.dim() - sum(widths) if step is ... else width
    return []


def _dims_indexed(step: object) -> int:
    """Return how many dimensions one entry of an index takes."""
    if isinstance(step, torch.Tensor) and step.dtype == torch.bool:
        return step.dim()
    return 0 if step is None or step is ... or isinstance(step, bool) else 1


def _narrow_bounds(
    sharded_dim: int, tensor: torch.Tensor, dim: int, start: int, length: int
) -> list[int]:
    return [length] if dim % tensor.dim() == sharded_dim else []


def _split_bounds(sharded_dim: int, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> list[int]:
    dim = kwargs.pop("dim", args[1] if len(args) > 1 else 0)
    sizes = (*args, *kwargs.values())[0]
    sizes = sizes if isinstance(sizes, tuple | list) else [sizes]
    return list(sizes) if dim % tensor.dim() == sharded_dim else []


_BOUNDS_BY_OP: dict[str, Any] = {
    **dict.fromkeys(("view", "reshape")),
    **dict.fromkeys(("__getitem__", "__setitem__"), _index_bounds),
    "narrow": _narrow_bounds,
    "split": _split_bounds,
}
