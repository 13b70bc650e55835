"""The commonest torch functions, whose sequence dimension is known without ``SeqPropagationMode``.

That mode costs several times as much as a small operation. It still takes each call that is not
plainly one of these, and so raises all errors. Call this module only with the
``__torch_function__`` of ``SeqShardedTensor`` disabled.
"""

from __future__ import annotations

from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from backendmap.parallel.context.seq_dim import SeqDim, get_tag, read_seq_dim


def _find_functions(names: str) -> frozenset[Any]:
    owners = Tensor, torch, functional
    found = (getattr(owner, name, None) for owner in owners for name in names.split())
    return frozenset(filter(callable, found))


_POINTWISE = _find_functions(
    "__add__ __mul__ __neg__ __pow__ __radd__ __rmul__ __rsub__ __sub__ __truediv__ add div gelu "
    "mul neg pow relu rsqrt sigmoid silu sub tanh"
)
# A second tensor would only lend them its dtype.
_CASTS = _find_functions("contiguous float to")
_VIEWS = _find_functions(
    "chunk expand narrow permute select split split_with_sizes squeeze transpose unsqueeze view"
)
_VIEWS_IF_CONTIGUOUS = _find_functions("flatten reshape")
_FUNCTIONS = _POINTWISE | _CASTS | {functional.linear}

_CONSTANTS = frozenset((int, float, bool, str, NoneType, torch.dtype, torch.device))
_BASIC_INDICES = frozenset((int, slice, NoneType, EllipsisType))


def makes_views(func: Any, args: Any) -> bool:
    """Whether a call only makes views, which share the tag of their storage."""
    if func is Tensor.__getitem__:
        return _BASIC_INDICES.issuperset(map(type, args[1] if type(args[1]) is tuple else args[1:]))
    return func in _VIEWS or (
        func in _VIEWS_IF_CONTIGUOUS and bool(args) and args[0].is_contiguous()
    )


def infer_seq_dim(func: Any, args: Any, kwargs: dict[str, Any], cls: type) -> SeqDim | None:
    """Return the result's sequence dimension, counted from the end; None if it is not plain.

    The operands are then positional: shards of class ``cls``, and replicated plain tensors.
    """
    if func not in _FUNCTIONS or kwargs.get("inplace"):
        return None
    shards: list[Any] = []
    replicated = []
    for value in args:
        if type(value) is cls:
            shards.append(value)
        elif type(value) in (Tensor, nn.Parameter) and not get_tag(value):
            replicated.append(value)
        elif type(value) not in _CONSTANTS:
            return None
    if not shards or not _CONSTANTS.issuperset(map(type, kwargs.values())):
        return None
    seq_dim, *others = map(_read_from_end, shards)
    if seq_dim is None or any(other != seq_dim for other in others):
        return None
    if func is functional.linear:
        is_plain = args[0] is shards[0] and not others and seq_dim.dim < -1 and args[1].dim() == 2
        return seq_dim if is_plain and all(each.dim() == 1 for each in replicated[1:]) else None
    if func in _CASTS:
        return None if others or replicated else seq_dim
    dim = seq_dim.dim
    return None if any(t.dim() >= -dim and t.shape[dim] != 1 for t in replicated) else seq_dim


def _read_from_end(tensor: Tensor) -> SeqDim | None:
    seq_dim = read_seq_dim(tensor)
    return seq_dim and SeqDim(seq_dim.dim - tensor.dim(), seq_dim.layout, seq_dim.inner)
