"""The results of transformers' weight converters as lazy tensors, so that a rank reads its part."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from backendmap.checkpoint.io.lazy_tensor import LazyTensor, Shape
from backendmap.checkpoint.io.reader import FileReader
from backendmap.layout.boxes import Box

VIEW_OPERATIONS = {"Chunk", "Concatenate", "MergeModulelist", "Split", "Transpose"}


@dataclass(eq=False)
class ConvertedTensor(LazyTensor):
    """A tensor that is computed from stored ones, which are read in full."""

    dtype: torch.dtype
    shape: Shape
    inputs: list[LazyTensor]
    compute: Callable[[], torch.Tensor]

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        for tensor in self.inputs:
            yield from tensor.spans(Box.full(tensor.shape))

    def fill(self, box: Box, target: torch.Tensor) -> None:
        target.copy_(box.select(self.compute()))


class _View(LazyTensor):
    """Stored tensors rearranged. The functions of torch that converters call give another."""

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if func is torch.transpose:
            return _TransposedTensor(args[0], (kwargs["dim0"], kwargs["dim1"]))
        if func in (torch.cat, torch.stack):
            return _JoinedTensor(args[0], kwargs["dim"], func is torch.stack)
        if func not in (torch.chunk, torch.split):
            return NotImplemented
        source, dim = args[0], kwargs["dim"]
        shapes = [tuple(part.shape) for part in func(to_meta(source), args[1], dim=dim)]
        starts = accumulate((shape[dim] for shape in shapes), initial=0)
        return [_NarrowedTensor(source, dim, *part) for part in zip(starts, shapes, strict=False)]

    def contiguous(self) -> _View:
        return self


@dataclass(eq=False)
class _JoinedTensor(_View):
    """The ``torch.cat`` or ``torch.stack`` of stored tensors, such as experts, read box by box."""

    parts: Sequence[LazyTensor]
    dim: int
    is_stacked: bool

    def __post_init__(self) -> None:
        metas = list(map(to_meta, self.parts))
        joined = (torch.stack if self.is_stacked else torch.cat)(metas, self.dim)
        self.dtype, self.shape, self.dim = joined.dtype, tuple(joined.shape), self.dim % joined.ndim

    def _overlaps(self, box: Box) -> Iterator[tuple[LazyTensor, Box, Box]]:
        """Yield each part that the box meets, with their overlap in the part and in the box."""
        dim, start = self.dim, 0
        for part in self.parts:
            offsets, sizes = [0] * len(self.shape), list(self.shape)
            offsets[dim], sizes[dim] = start, 1 if self.is_stacked else part.shape[dim]
            start += sizes[dim]
            place = Box(tuple(offsets), tuple(sizes))
            if all((overlap := place.intersect(box)).sizes):
                own = overlap.relative_to(place)
                if self.is_stacked:
                    own = Box(*(each[:dim] + each[dim + 1 :] for each in own))
                yield part, own, overlap.relative_to(box)

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        for part, own, _ in self._overlaps(box):
            yield from part.spans(own)

    def fill(self, box: Box, target: torch.Tensor) -> None:
        for part, own, place in self._overlaps(box):
            view = place.select(target)
            part.fill(own, view.squeeze(self.dim) if self.is_stacked else view)


@dataclass(eq=False)
class _TransposedTensor(_View):
    """The ``torch.transpose`` of a stored tensor, such as fused experts, read box by box."""

    source: LazyTensor
    dims: tuple[int, int]

    def __post_init__(self) -> None:
        self.dtype, self.shape = self.source.dtype, self._swap(self.source.shape)

    def _swap(self, values: Shape) -> Shape:
        swapped, (one, other) = list(values), self.dims
        swapped[one], swapped[other] = values[other], values[one]
        return tuple(swapped)

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        return self.source.spans(Box(*map(self._swap, box)))

    def fill(self, box: Box, target: torch.Tensor) -> None:
        self.source.fill(Box(*map(self._swap, box)), target.transpose(*self.dims))


@dataclass(eq=False)
class _NarrowedTensor(_View):
    """A range of a stored tensor along one dimension, such as the queries of a fused qkv."""

    source: LazyTensor
    dim: int
    start: int
    shape: Shape

    def __post_init__(self) -> None:
        self.dtype = self.source.dtype

    def _in_source(self, box: Box) -> Box:
        offsets = list(box.offsets)
        offsets[self.dim] += self.start
        return Box(tuple(offsets), box.sizes)

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        return self.source.spans(self._in_source(box))

    def fill(self, box: Box, target: torch.Tensor) -> None:
        self.source.fill(self._in_source(box), target)


def as_view(tensor: LazyTensor) -> LazyTensor:
    """Return a stored tensor on which the converters in `VIEW_OPERATIONS` run without reading."""
    return _JoinedTensor([tensor], 0, is_stacked=False)


def to_meta(tensor: LazyTensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
