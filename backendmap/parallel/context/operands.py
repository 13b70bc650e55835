"""Arguments that were written for the full sequence: translated to this rank's tokens, or refused.

Call this module only with the ``__torch_function__`` of ``SeqShardedTensor`` disabled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from math import prod
from operator import index as as_index
from typing import Any

import torch
from torch import Tensor

from backendmap.parallel.context import op_rules, seq_collectives
from backendmap.parallel.context.attention.masks import LazyMask
from backendmap.parallel.context.lengths import FullLength, global_shape
from backendmap.parallel.context.seq_dim import (
    PICKS_ERROR,
    REGROUPS_ERROR,
    SeqDim,
    get_tag,
    read_seq_dim,
    set_seq_dim,
)
from backendmap.parallel.context.state import ContextParallelError

# Besides the pointwise operations of ATen.
_BROADCASTS = """
    and cosine_similarity divide floordiv gather lt mod multiply or pairwise_distance scatter
    scatter_add subtract take_along_dim truediv xor
"""
_JOINS = ("cat", "concat", "concatenate", "stack")

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def shard_operands(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Shard each operand that covers the full sequence, such as a table of rotary angles."""
    if name in _JOINS and args:
        dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
        shard, seq_dim = first_shard(args[0])
        if seq_dim and (name == "stack" or dim % shard.dim() != seq_dim.dim):
            args = [split_if_full(value, shard, seq_dim) for value in args[0]], *args[1:]
    elif name == "__setitem__":
        shard, seq_dim = first_shard([args[0]])
        if seq_dim and isinstance(args[2], Tensor) and _is_basic(args[1]):
            shard, seq_dim = first_shard([shard[args[1]]])
            args = *args[:2], split_if_full(args[2], shard, seq_dim) if seq_dim else args[2]
    elif _broadcasts(name):
        shard, seq_dim = first_shard((*args, *kwargs.values()))
        if seq_dim:
            # A copy of what is written to would leave the caller's tensor as it was.
            args = tuple(
                value if not at and is_inplace(name) else split_if_full(value, shard, seq_dim)
                for at, value in enumerate(args)
            )
            kwargs = {
                key: value if key == "out" else split_if_full(value, shard, seq_dim)
                for key, value in kwargs.items()
            }
    return args, kwargs


def split_if_full(value: Any, shard: Tensor, seq_dim: SeqDim) -> Any:
    """Return this rank's tokens of a tensor that broadcasts with the full form of ``shard``."""
    if not _covers_sequence(value, shard, seq_dim):
        return value
    dim = seq_dim.dim + value.dim() - shard.dim()
    if isinstance(value, LazyMask) and not value.dense and dim == 2 and seq_dim.is_unmerged(shard):
        layout = seq_dim.layout
        return set_seq_dim(
            value.read_rows(layout.held[layout.cp_state.group.rank]), SeqDim(2, layout)
        )
    return seq_collectives.split_sequence(value, seq_dim._replace(dim=dim))


def writes_to_full(name: str, args: tuple[Any, ...]) -> bool:
    """Whether a call writes sharded values into a replicated tensor of the full length."""
    if not is_inplace(name) or not isinstance(args[0], Tensor) or get_tag(args[0]):
        return False
    shard, seq_dim = first_shard(args[1:])
    if name == "__setitem__":
        return bool(seq_dim) and (
            not _is_basic(args[1]) or _covers_sequence(args[0].detach()[args[1]], shard, seq_dim)
        )
    return _broadcasts(name) and bool(seq_dim) and _covers_sequence(args[0], shard, seq_dim)


def moves_tokens(name: str, args: tuple[Any, ...]) -> bool:
    """Whether a call scatters values along the sequence of a sharded tensor."""
    if name not in ("scatter_add", "scatter_add_") or len(args) < 2:
        return False
    seq_dim = read_seq_dim(args[0])
    return seq_dim is not None and args[1] % args[0].dim() == seq_dim.dim


@cache
def is_inplace(name: str) -> bool:
    """Whether the torch function of this name writes to its first argument."""
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and _broadcasts(f"__{name[3:]}"))
    return name.endswith("_")


def _covers_sequence(value: Any, shard: Tensor, seq_dim: Any) -> bool:
    if not isinstance(value, Tensor) or value is shard:
        return False
    dim = seq_dim.dim + value.dim() - shard.dim()
    return dim >= 0 and value.shape[dim] == seq_dim.global_size(shard) and not read_seq_dim(value)


def first_shard(values: Sequence[Any]) -> tuple[Any, SeqDim | None]:
    """Return the first sharded tensor among some values, with its sequence dimension."""
    tensors = (value for value in values if isinstance(value, Tensor))
    return next(((t, seq_dim) for t in tensors if (seq_dim := read_seq_dim(t))), (None, None))


def _is_basic(index: Any) -> bool:
    steps = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(step, Tensor | list) for step in steps)


@cache
def _broadcasts(name: str) -> bool:
    bare = name.strip("_")
    forms = {bare, bare.removeprefix("r"), bare.removeprefix("i")} if "__" in name else {bare}
    return not forms.isdisjoint(_BROADCASTS.split()) or any(map(op_rules.is_pointwise, forms))


def localize_call(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Return a call whose sizes and positions are those of this rank's tokens.

    Raises:
        ContextParallelError: they regroup the tokens, or pick some of a sharded segment.
    """
    if name == "broadcast_tensors":
        return _broadcast_tensors, args, kwargs
    if name in ("view_as", "reshape_as", "expand_as"):
        other = (*args, *kwargs.values())[1]
        name = name.removesuffix("_as")
        func, args, kwargs = getattr(Tensor, name), (args[0], _global_shape(other)), {}
    if name in _LOCALIZERS and args and (seq_dim := first_shard(args[:1])[1]):
        return _LOCALIZERS[name](func, seq_dim, *args, **kwargs) or (func, args, kwargs)
    return func, args, kwargs


def _global_shape(tensor: Tensor) -> list[int]:
    return global_shape(tensor, read_seq_dim(tensor))


def _broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = torch.broadcast_shapes(*map(_global_shape, tensors))
    calls = (localize_call(Tensor.expand, "expand", (tensor, shape), {}) for tensor in tensors)
    return tuple(func(*args) for func, args, _ in calls)


def _get_sizes(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the sizes of a call that takes them one by one, as a sequence or by keyword."""
    args = args or [kwargs.pop("size", None) or kwargs.pop("shape", ())]
    return list(args[0] if isinstance(args[0], tuple | list) else args)


def _localize_view(func: Any, seq_dim: SeqDim, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    sizes, layout = _get_sizes(args, kwargs), seq_dim.layout
    if not sizes or isinstance(sizes[0], torch.dtype):
        return None
    sizes = list(map(as_index, sizes))
    stride = total = tensor.numel() // layout.local_length * layout.global_length
    if -1 in sizes and (known := -prod(sizes)) > 0:
        sizes[sizes.index(-1)] = total // known
    if prod(sizes) != total:
        return None
    token = seq_dim.inner * prod(tensor.shape[seq_dim.dim + 1 :])
    for dim, size in enumerate(sizes):
        extent, stride = stride, stride // size
        if not token % stride and not extent % (token * layout.global_length):
            sizes[dim] = size // layout.global_length * layout.local_length
            return func, (tensor, sizes), {}
    if layout.cp_state.is_running:
        raise ContextParallelError(REGROUPS_ERROR)
    return None


def _localize_unflatten(func: Any, seq_dim: SeqDim, tensor: Tensor, dim: int, sizes: Any) -> Any:
    if dim % tensor.dim() != seq_dim.dim:
        return None
    shape = *tensor.shape[: seq_dim.dim], *sizes, *tensor.shape[seq_dim.dim + 1 :]
    return _localize_view(Tensor.view, seq_dim, tensor, shape)


def _localize_expand(func: Any, seq_dim: SeqDim, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    sizes, dim = _get_sizes(args, kwargs), seq_dim.dim - tensor.dim()
    if len(sizes) < tensor.dim() or sizes[dim] != seq_dim.global_size(tensor):
        return None
    sizes[dim] = -1
    return func, (tensor, sizes), kwargs


def _localize_new(func: Any, seq_dim: SeqDim, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Shard a buffer that is made for the tokens."""
    sizes = _get_sizes(args, kwargs)
    found = [(dim, size) for dim, size in enumerate(sizes) if isinstance(size, FullLength)]
    if len(found) != 1:
        return None
    dim, length = found[0]
    sizes[dim] = length.local
    return (
        lambda: set_seq_dim(func(tensor, sizes, **kwargs), length.seq_dim._replace(dim=dim)),
        (),
        {},
    )


def _local_bound(seq_dim: SeqDim, bound: int) -> int:
    """Return where a bound of a slice of the full dimension lies in this rank's."""
    layout = seq_dim.layout
    tokens, within = divmod(bound, seq_dim.inner)
    rows, position = divmod(tokens, layout.global_length)
    offset = layout.local_offset(position)
    if offset is None:
        raise ContextParallelError(PICKS_ERROR)
    return (rows * layout.local_length + offset) * seq_dim.inner + within


def _local_step(seq_dim: SeqDim, tensor: Tensor, step: Any) -> Any:
    size = seq_dim.global_size(tensor)
    if isinstance(step, slice):
        start, stop, stride = step.indices(size)
        return slice(_local_bound(seq_dim, start), _local_bound(seq_dim, stop), stride)
    if isinstance(step, int) and -size <= step < size:
        _local_bound(seq_dim, step % size + 1)
        return _local_bound(seq_dim, step % size)
    return step


def _localize_index(func: Any, seq_dim: SeqDim, tensor: Tensor, index: Any, *value: Any) -> Any:
    steps = list(index) if isinstance(index, tuple) else [index]
    widths = list(map(_dims_indexed, steps))
    dim = 0
    for at, (step, width) in enumerate(zip(steps, widths, strict=True)):
        if dim == seq_dim.dim and width and isinstance(step, slice | int):
            steps[at] = _local_step(seq_dim, tensor, step)
            return func, (tensor, tuple(steps), *value), {}
        dim += tensor.dim() - sum(widths) if step is ... else width
    return None


def _dims_indexed(step: object) -> int:
    """Return how many dimensions one entry of an index takes."""
    if isinstance(step, Tensor) and step.dtype == torch.bool:
        return step.dim()
    return 0 if step is None or step is ... or isinstance(step, bool) else 1


def _localize_select(func: Any, seq_dim: SeqDim, tensor: Tensor, dim: int, index: int) -> Any:
    if dim % tensor.dim() != seq_dim.dim:
        return None
    return func, (tensor, dim, _local_step(seq_dim, tensor, index)), {}


def _localize_narrow(
    func: Any, seq_dim: SeqDim, tensor: Tensor, dim: int, start: int, length: int
) -> Any:
    if dim % tensor.dim() != seq_dim.dim:
        return None
    first = int(start) + (seq_dim.global_size(tensor) if start < 0 else 0)
    first, last = _local_bound(seq_dim, first), _local_bound(seq_dim, first + length)
    return func, (tensor, dim, first, last - first), {}


def _localize_split(func: Any, seq_dim: SeqDim, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    dim = kwargs.pop("dim", args[1] if len(args) > 1 else 0)
    if dim % tensor.dim() != seq_dim.dim:
        return None
    pieces = func(torch.empty(seq_dim.global_size(tensor), 0), *args[:1], **kwargs)
    bounds = (_local_bound(seq_dim, bound) for bound in accumulate(map(len, pieces), initial=0))
    return Tensor.split_with_sizes, (tensor, [b - a for a, b in pairwise(bounds)], dim), {}


# Each returns another call, or None to leave the call as it is.
_LOCALIZERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("view", "reshape"), _localize_view),
    **dict.fromkeys(("expand", "broadcast_to"), _localize_expand),
    **dict.fromkeys(("new_empty", "new_zeros"), _localize_new),
    **dict.fromkeys(("__getitem__", "__setitem__"), _localize_index),
    **dict.fromkeys(("chunk", "split", "split_with_sizes", "tensor_split"), _localize_split),
    "unflatten": _localize_unflatten,
    "select": _localize_select,
    "narrow": _localize_narrow,
}
