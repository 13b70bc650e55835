"""Arguments that were written for the whole sequence: fitted to this rank's tokens, or refused.

Nothing here may be seen as a call on a ``Part``.
"""

from __future__ import annotations

from functools import cache
from math import prod
from typing import Any

import torch

from backendmap._compat.autograd import in_backward
from backendmap.parallel.context import seq_collectives, seq_dim
from backendmap.parallel.context.seq_dim import SeqDim
from backendmap.parallel.context.state import GATHER_HINT, ContextParallelError

_BROADCASTS = """
    add addcdiv addcmul and clamp div eq gather ge gt le lerp logical_and logical_or lt masked_fill
    max maximum min minimum mse_loss mul multiply ne or pow sub take_along_dim true_divide truediv
    where
"""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def shard_operands(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    if _broadcasts(name):
        return _operands(name, args, kwargs)
    axis = _axis(args[0]) if args and name in _SIZED else None
    if axis is None:
        return args, kwargs
    if name in ("view", "reshape"):
        return _viewed(axis, *args), kwargs
    size, whole = args[0].shape[axis.dim], axis.whole_size(args[0])
    bounds = () if in_backward() else _SIZED[name](axis.dim, *args, **kwargs)
    # torch cuts a bound back to this rank's length, so the result would pass for all tokens.
    if any(size <= abs(bound) < whole for bound in bounds):
        raise ContextParallelError(
            f"it picks positions of a split sequence by number. {GATHER_HINT}"
        )
    return args, kwargs


def _axis(value: object) -> SeqDim | None:
    return seq_dim.read_seq_dim(value) if isinstance(value, torch.Tensor) else None


@cache
def _broadcasts(name: str) -> bool:
    bare = name.strip("_")
    forms = {bare, bare.removeprefix("r"), bare.removeprefix("i")}
    return not forms.isdisjoint(_BROADCASTS.split())


def _operands(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Split each operand that covers the whole sequence, such as a table of rotary angles."""
    found = next(((v, axis) for v in (*args, *kwargs.values()) if (axis := _axis(v))), None)
    if found is None:
        return args, kwargs
    part, axis = found

    def fit(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value is part:
            return value
        dim = axis.dim + value.dim() - part.dim()
        if dim < 0 or value.shape[dim] != axis.whole_size(part) or seq_dim.read_seq_dim(value):
            return value
        return seq_collectives.split_sequence(value, axis._replace(dim=dim))

    # A copy of what is written to would leave the caller's tensor as it was.
    written = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    args = tuple(value if written and not at else fit(value) for at, value in enumerate(args))
    return args, {key: value if key == "out" else fit(value) for key, value in kwargs.items()}


def _viewed(axis: SeqDim, tensor: torch.Tensor, *given: Any) -> tuple[Any, ...]:
    """A view may ask for the shape that the tensor had before it was split, as GPT-2's does."""
    sizes = given[0] if given and isinstance(given[0], tuple | list) else given
    whole = seq_collectives.replace_sizes(tensor.shape, {axis.dim: axis.whole_size(tensor)})
    same = [asked in (own, -1) for asked, own in zip(sizes, whole, strict=False)]
    if len(sizes) <= axis.dim or sizes[axis.dim] == -1 or not all(same[: axis.dim + 1]):
        return tensor, *given
    if len(sizes) == len(whole) and all(same):
        return tensor, tensor.shape
    # Merged with a batch, this rank's length may equal the whole one by chance.
    if in_backward() or prod(sizes) == tensor.numel():
        return tensor, *given
    raise ContextParallelError(
        f"it asks for all {whole[axis.dim]} tokens of a split sequence. Take the length from the "
        "tensor itself, or have the cp_plan split the sequence before the length is read."
    )


def _of_index(dim: int, tensor: torch.Tensor, index: Any, *_: object) -> list[int]:
    steps = index if isinstance(index, tuple) else (index,)
    widths = [_width(step) for step in steps]
    at = 0
    for step, width in zip(steps, widths, strict=True):
        if at == dim and isinstance(step, slice):
            start, stop = (None if end is None else int(end) for end in (step.start, step.stop))
            # The last part of a joined sequence may end at this rank's length.
            is_last = bool(start) and stop == tensor.shape[dim]
            return [end for end in (start, None if is_last else stop) if end is not None]
        at += tensor.dim() - sum(widths) if step is ... else width
    return []


def _width(step: object) -> int:
    """Return how many dimensions one entry of an index takes."""
    if isinstance(step, torch.Tensor) and step.dtype == torch.bool:
        return step.dim()
    return 0 if step is None or step is ... or isinstance(step, bool) else 1


def _of_narrow(own: int, tensor: torch.Tensor, dim: int, start: int, length: int) -> list[int]:
    return [length] if dim % tensor.dim() == own else []


def _of_split(own: int, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> list[int]:
    dim = kwargs.pop("dim", args[1] if len(args) > 1 else 0)
    sizes = (*args, *kwargs.values())[0]
    sizes = sizes if isinstance(sizes, tuple | list) else [sizes]
    return list(sizes) if dim % tensor.dim() == own else []


_SIZED: dict[str, Any] = {
    **dict.fromkeys(("view", "reshape")),
    **dict.fromkeys(("__getitem__", "__setitem__"), _of_index),
    "narrow": _of_narrow,
    "split": _of_split,
}
