"""Normalizing the arguments of torch calls, so that the global view handles one form of each."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch

from backendmap._compat.dtensor import is_dtensor
from backendmap.spmd.dtensor_fixes import fallback

_INDEX_TYPES = (torch.int8, torch.int16, torch.int32, torch.int64)


def make_self_positional(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Move a tensor that is passed by keyword, as torch.nn.init does, to the first position."""
    first = next((key for key in ("input", "tensor") if key in kwargs), None)
    if args or first is None:
        return args, kwargs
    return (kwargs[first],), {key: kwargs[key] for key in kwargs if key != first}


def normalize_index(name: str, args: Any) -> Any:
    """Collective where needed. Make an int of each index that stands for one."""
    if name not in ("__getitem__", "__setitem__"):
        return args
    return args[0], _plain_index(args[1]), *args[2:]


def _plain_index(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_plain_index, index))
    if isinstance(index, slice):
        return slice(*map(_plain_index, (index.start, index.stop, index.step)))
    if isinstance(index, torch.Tensor) and not index.ndim and index.dtype in _INDEX_TYPES:
        distributed = is_dtensor(index)
        return fallback.call_op(torch.Tensor.item, (index,), {}) if distributed else index.item()
    return int(index) if isinstance(index, Integral) and not isinstance(index, bool) else index
