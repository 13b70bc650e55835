"""A tensor that lies in files, and is read one box at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from operator import mul
from typing import NamedTuple

import torch

from backendmap.checkpoint.io.reader import FileReader, as_memoryview
from backendmap.layout.boxes import Box

Shape = tuple[int, ...]

MAX_DIMENSIONS = 32
_WINDOW_BYTES = 4 << 20


class FileLocation(NamedTuple):
    """Where a box's first element lies. ``strides`` count elements."""

    source: FileReader
    start: int
    strides: Shape


def is_shape(value: object) -> bool:
    """Whether a value from a file is a shape that torch can have."""
    if not isinstance(value, (list, tuple)) or len(value) > MAX_DIMENSIONS:
        return False
    count = 1
    for size in value:
        if type(size) is not int or size < 0 or (count := count * (size or 1)) >> 56:
            return False
    return True


@lru_cache(maxsize=1024)
def contiguous_strides(sizes: Shape) -> Shape:
    return tuple(prod(sizes[dim + 1 :]) for dim in range(len(sizes)))


def storage_extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements lie from the first of a box to its last."""
    return sum(map(mul, sizes, strides)) - sum(strides) + 1 if all(sizes) else 0


class ChunkIndex:
    """The boxes that a tensor was stored in. Many tensors share one."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self.boxes = boxes
        self._overlaps: dict[Box, list[tuple[int, Shape, Box]]] = {}

    def overlaps(self, wanted: Box) -> list[tuple[int, Shape, Box]]:
        """Return each box that meets ``wanted``: its number, and the overlap's place in both."""
        if wanted not in self._overlaps:
            found = []
            for number, box in enumerate(self.boxes):
                overlap = box.intersect(wanted)
                if all(overlap.sizes):
                    skipped = overlap.relative_to(box).offsets
                    found.append((number, skipped, overlap.relative_to(wanted)))
            self._overlaps[wanted] = found
        return self._overlaps[wanted]


class LazyTensor(ABC):
    dtype: torch.dtype
    shape: Shape

    @abstractmethod
    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        """Yield the start and end of the bytes that hold a box. Raise if a file lacks them."""

    @abstractmethod
    def fill(self, box: Box, target: torch.Tensor) -> None:
        """Copy a box into a tensor of its shape, of any dtype, strides and device."""

    def read(self, box: Box | None = None) -> torch.Tensor:
        box = box or Box.full(self.shape)
        # The files must bear out the size before that much memory is asked for.
        for _ in self.spans(box):
            pass
        values = torch.empty(box.sizes, dtype=self.dtype, device="cpu")
        self.fill(box, values)
        return values

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


@dataclass(eq=False)
class ChunkedTensor(LazyTensor):
    """``locate`` gives the place of one of the tiling's boxes, and may open a file to find it."""

    dtype: torch.dtype
    shape: Shape
    tiling: ChunkIndex
    locate: Callable[[int], FileLocation]
    _found: dict[Box, list[tuple[FileLocation, Box]]] = field(default_factory=dict, repr=False)

    @classmethod
    def at(cls, dtype: torch.dtype, shape: Sequence[int], place: FileLocation) -> ChunkedTensor:
        return cls(dtype, tuple(shape), ChunkIndex([Box.full(shape)]), lambda _: place)

    def _places(self, box: Box) -> list[tuple[FileLocation, Box]]:
        if box not in self._found:
            found = []
            for number, skipped, inside in self.tiling.overlaps(box):
                source, start, strides = self.locate(number)
                start += sum(map(mul, skipped, strides)) * self.dtype.itemsize
                found.append((FileLocation(source, start, strides), inside))
            self._found[box] = found
        return self._found[box]

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        for (source, start, strides), inside in self._places(box):
            yield source, start, start + storage_extent(inside.sizes, strides) * self.dtype.itemsize

    def fill(self, box: Box, target: torch.Tensor) -> None:
        for place, inside in self._places(box):
            _copy(place, self.dtype, inside.select(target))


def _copy(place: FileLocation, dtype: torch.dtype, target: torch.Tensor) -> None:
    source, start, strides = place
    sizes = target.shape
    length = storage_extent(sizes, strides) * dtype.itemsize
    if _takes_bytes(target, dtype) and all(
        size == 1 or one == other
        for size, one, other in zip(sizes, strides, target.stride(), strict=True)
    ):
        source.read_into(as_memoryview(target), start)
        torch.autograd.graph.increment_version(target)
    elif length > _WINDOW_BYTES:
        dim = max(range(len(sizes)), key=lambda d: (sizes[d] - 1) * strides[d])
        step = strides[dim] * dtype.itemsize
        count = max(1, min(_WINDOW_BYTES // step, sizes[dim] // 2))
        for number, part in enumerate(target.split(count, dim)):
            _copy(FileLocation(source, start + number * count * step, strides), dtype, part)
    else:
        aligned = start % dtype.itemsize == 0
        data = source.mapped(start, length) if aligned else source.read(start, length)
        target.copy_(torch.frombuffer(data, dtype=dtype).as_strided(sizes, strides))


def _takes_bytes(target: torch.Tensor, dtype: torch.dtype) -> bool:
    return (
        type(target) is torch.Tensor
        and target.is_cpu
        and target.dtype == dtype
        and target.is_contiguous()
        and not (target.is_conj() or target.is_neg())
    )
