"""Tensors that stay in their files, and are read one box at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from operator import mul
from typing import NamedTuple

import torch

from backendmap.checkpoint.io.reader import FileReader, as_memoryview
from backendmap.layout.boxes import Box, storage_extent

Shape = tuple[int, ...]

MAX_DIMENSIONS = 32
_WINDOW_BYTES = 4 << 20


class FileLocation(NamedTuple):
    """The file and byte offset of a box's first element. ``strides`` count elements."""

    reader: FileReader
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


class ChunkIndex:
    """The boxes that a tensor was stored in. Many tensors share one index."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self.boxes = boxes
        self._overlaps: dict[Box, list[tuple[int, Shape, Box]]] = {}

    def overlaps(self, region: Box) -> list[tuple[int, Shape, Box]]:
        """Find the stored boxes that overlap ``region``.

        Returns:
            Each box's number, the overlap's offsets in it, and the overlap relative to ``region``.
        """
        if region not in self._overlaps:
            overlaps = []
            for number, box in enumerate(self.boxes):
                overlap = box.intersect(region)
                if all(overlap.sizes):
                    offsets = overlap.relative_to(box).offsets
                    overlaps.append((number, offsets, overlap.relative_to(region)))
            self._overlaps[region] = overlaps
        return self._overlaps[region]


class LazyTensor(ABC):
    """A stored tensor with a known dtype and shape, whose values are read on demand."""

    dtype: torch.dtype
    shape: Shape

    @abstractmethod
    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        """Yield the file, start and end of a box's byte ranges. Raise if a file lacks them."""

    @abstractmethod
    def fill(self, box: Box, target: torch.Tensor) -> None:
        """Copy a box into a tensor of its shape, of any dtype, strides and device."""

    def read(self, box: Box | None = None) -> torch.Tensor:
        """Return a box, by default the full tensor, on the CPU."""
        box = box or Box.full(self.shape)
        # Check that the files hold this many bytes before allocating them.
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
    """A tensor stored as boxes. ``locate`` finds a box by its number, and may open a file.

    ``file_numbers`` has the position of each box's file in the index, if the format has one.
    """

    dtype: torch.dtype
    shape: Shape
    chunks: ChunkIndex
    locate: Callable[[int], FileLocation]
    file_numbers: Sequence[int] = ()
    _locations: dict[Box, list[tuple[FileLocation, Box]]] = field(default_factory=dict, repr=False)

    @classmethod
    def from_location(
        cls, dtype: torch.dtype, shape: Sequence[int], location: FileLocation
    ) -> ChunkedTensor:
        """Return a tensor that is stored as one box."""
        return cls(dtype, tuple(shape), ChunkIndex([Box.full(shape)]), lambda _: location)

    def _locate_overlaps(self, box: Box) -> list[tuple[FileLocation, Box]]:
        if box not in self._locations:
            locations = []
            for number, offsets, target_box in self.chunks.overlaps(box):
                reader, start, strides = self.locate(number)
                start += sum(map(mul, offsets, strides)) * self.dtype.itemsize
                locations.append((FileLocation(reader, start, strides), target_box))
            self._locations[box] = locations
        return self._locations[box]

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        for (reader, start, strides), target_box in self._locate_overlaps(box):
            yield (
                reader,
                start,
                start + storage_extent(target_box.sizes, strides) * self.dtype.itemsize,
            )

    def fill(self, box: Box, target: torch.Tensor) -> None:
        for location, target_box in self._locate_overlaps(box):
            _copy(location, self.dtype, target_box.select(target))


def _copy(location: FileLocation, dtype: torch.dtype, target: torch.Tensor) -> None:
    reader, start, strides = location
    sizes = target.shape
    length = storage_extent(sizes, strides) * dtype.itemsize
    if _can_read_into(target, dtype) and all(
        size == 1 or one == other
        for size, one, other in zip(sizes, strides, target.stride(), strict=True)
    ):
        reader.read_into(as_memoryview(target), start)
        torch.autograd.graph.increment_version(target)
    elif length > _WINDOW_BYTES:
        dim = max(range(len(sizes)), key=lambda d: (sizes[d] - 1) * strides[d])
        step = strides[dim] * dtype.itemsize
        count = max(1, min(_WINDOW_BYTES // step, sizes[dim] // 2))
        for number, window in enumerate(target.split(count, dim)):
            _copy(FileLocation(reader, start + number * count * step, strides), dtype, window)
    else:
        aligned = start % dtype.itemsize == 0
        data = reader.map_window(start, length) if aligned else reader.read(start, length)
        target.copy_(torch.frombuffer(data, dtype=dtype).as_strided(sizes, strides))


def _can_read_into(target: torch.Tensor, dtype: torch.dtype) -> bool:
    return (
        type(target) is torch.Tensor
        and target.is_cpu
        and target.dtype == dtype
        and target.is_contiguous()
        and not (target.is_conj() or target.is_neg())
    )
