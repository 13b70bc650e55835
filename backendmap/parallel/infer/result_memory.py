"""Running operations into memory that the C library can use again.

glibc cannot give a freed aligned block to the next request of that size if a small allocation, such
as a node of the graph, has taken the padding beside it. A trace of a large model would then spend
half of its time on the faults of new pages. A ``bytearray`` is not aligned.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from backendmap._compat.dispatch import has_storage

_FEW_BYTES = 256 << 10
_PLAIN = torch.Tensor, torch.nn.Parameter
_aten = torch.ops.aten
# What most large activations come from, each with its form that takes ``out``.
_WITH_OUT: dict[Any, Callable[..., torch.Tensor]] = {
    **{op.Tensor: op.out for op in (_aten.add, _aten.sub, _aten.mul, _aten.div)},
    **{op.default: op.out for op in (_aten.neg, _aten.cat, _aten.silu, _aten.gelu)},
    _aten.pow.Tensor_Scalar: _aten.pow.Tensor_Scalar_out,
    _aten.clone.default: lambda x, *, out, **_: out.copy_(x),
}

Layout = tuple[torch.Size, torch.dtype, tuple[int, ...]]


def _empty(shape: torch.Size, dtype: torch.dtype, stride: tuple[int, ...]) -> torch.Tensor:
    """Return a tensor whose elements fill its storage, which cannot grow."""
    flat = torch.frombuffer(bytearray(shape.numel() * dtype.itemsize), dtype=dtype)
    return flat.set_(flat.untyped_storage(), 0, shape, stride)


class ResultMemory:
    """Learns the layout of each large result, and provides the memory when the call recurs."""

    def __init__(self) -> None:
        self._layouts: dict[object, Layout] = {}
        # Once it has freed a block this large, glibc keeps twice as much for the next layer.
        torch.empty(16 << 20, dtype=torch.uint8)

    def run(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Return the result of an ATen operation."""
        if func not in _WITH_OUT or None in (key := (func, *kwargs.items(), *_describe(args))):
            return func(*args, **kwargs)
        if (layout := self._layouts.get(key)) is None:
            result = func(*args, **kwargs)
            fills = result.nbytes == result.untyped_storage().nbytes()
            if fills and result.nbytes > _FEW_BYTES:
                self._layouts[key] = result.shape, result.dtype, result.stride()
            return result
        return _WITH_OUT[func](*args, **kwargs, out=_empty(*layout))


def _describe(values: Iterable[Any]) -> Iterator[object]:
    """Yield what decides the layout of a result; None for a tensor that is no ordinary one."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _describe(value)
        elif not isinstance(value, torch.Tensor):
            yield type(value), value
        elif type(value) in _PLAIN and has_storage(value) and value.is_cpu and not value.is_nested:
            yield value.shape, value.stride(), value.dtype
        else:
            yield None
