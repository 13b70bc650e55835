"""Boxes: the rectangular parts of a tensor that a rank holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod


@dataclass(frozen=True)
class ShardMetadata:
    """A box of a tensor: where it starts along each dimension, and how far it reaches."""

    shard_offsets: Sequence[int]
    shard_sizes: Sequence[int]

    @property
    def index(self) -> tuple[slice, ...]:
        """The slices that cut this box out of the whole tensor."""
        pairs = zip(self.shard_offsets, self.shard_sizes, strict=True)
        return tuple(slice(offset, offset + size) for offset, size in pairs)

    def shifted(self, dim: int, by: int) -> ShardMetadata:
        offsets = list(self.shard_offsets)
        offsets[dim] += by
        return ShardMetadata(tuple(offsets), self.shard_sizes)


def flat_range_boxes(shape: Sequence[int], start: int, stop: int) -> list[ShardMetadata]:
    """Return the boxes that hold elements ``start`` to ``stop`` of a tensor in row-major order.

    They come in that order, each is contiguous in it, and there are fewer than two a dimension.
    """
    if not shape:
        return [ShardMetadata((), ())] if start < stop else []
    strides = [prod(shape[dim + 1 :]) for dim in range(len(shape))]
    boxes = []
    while start < stop:
        dim = next(
            d for d, step in enumerate(strides) if start % step == 0 and start + step <= stop
        )
        offsets = tuple(start // step % size for step, size in zip(strides, shape, strict=True))
        count = min((stop - start) // strides[dim], shape[dim] - offsets[dim])
        boxes.append(ShardMetadata(offsets, (*[1] * dim, count, *shape[dim + 1 :])))
        start += count * strides[dim]
    return boxes


def runs(indices: Sequence[int]) -> list[tuple[int, int, int]]:
    """Split ``indices`` into consecutive stretches: (position in the list, first index, length)."""
    starts = [i for i in range(len(indices)) if i == 0 or indices[i] != indices[i - 1] + 1]
    ends = [*starts[1:], len(indices)]
    return [(start, indices[start], end - start) for start, end in zip(starts, ends, strict=False)]
