"""Where the boxes that ranks exchange lie in each round's flat buffer. Nothing communicates."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from math import prod
from operator import add, mul, sub
from typing import Any, NamedTuple

import torch

from backendmap.layout.boxes import Box, contiguous_strides, flat_range_boxes

Shape = tuple[int, ...]


class Segment(NamedTuple):
    """A box in the coordinates of the full tensor, and which local part of which tensor has it."""

    tensor: int
    part: int
    box: Box


# By the other rank. Both ends of a pair list the same boxes in the same order.
Streams = Mapping[int, Sequence[Segment]]


class StridedCopy(NamedTuple):
    """Boxes of one size at even distances, in a tensor and in a buffer, which one kernel copies.

    A large group would otherwise make a small copy for each rank and tensor.

    Attributes:
        first: the first box.
        start: its place in the buffer.
        repeats: the number of boxes.
        step: the offsets of each from the one before. They are 0 for a box that several ranks get.
        stride: their distance in the buffer.
    """

    first: Segment
    start: int
    repeats: int
    step: tuple[int, ...]
    stride: int

    def in_tensor(self, first: torch.Tensor) -> torch.Tensor:
        """Return a view of the boxes, stacked, given a view of the first."""
        if self.repeats == 1:
            return first[None]
        distance = sum(map(mul, self.step, first.stride()))
        return first.as_strided((self.repeats, *first.shape), (distance, *first.stride()))

    def in_buffer(self, buffer: torch.Tensor) -> torch.Tensor:
        """Return a view of the boxes' places, stacked."""
        sizes = self.first.box.sizes
        strides = self.stride, *contiguous_strides(sizes)
        return buffer[self.start :].as_strided((self.repeats, *sizes), strides)

    def get_box(self, index: int) -> Box:
        offsets, sizes = self.first.box
        return Box(tuple(at + index * n for at, n in zip(offsets, self.step, strict=True)), sizes)


class Packing(NamedTuple):
    """A buffer with each rank's stream in turn: their lengths, and how to fill or empty it."""

    counts: list[int]
    copies: list[StridedCopy]


def pack_streams(streams: Streams, size: int, *, is_sent: bool) -> Packing:
    """Lay out the streams of a group of ``size`` ranks. Only a sent box may repeat in a copy."""
    counts, position = [0] * size, 0
    alike: dict[tuple[int, int, Shape], list[tuple[Shape, int]]] = defaultdict(list)
    for peer in sorted(streams):
        begin = position
        for tensor, part, (offsets, sizes) in streams[peer]:
            alike[tensor, part, sizes].append((offsets, position))
            position += prod(sizes)
        counts[peer] = position - begin
    copies = [
        StridedCopy(Segment(tensor, part, Box(offsets, sizes)), *run)
        for (tensor, part, sizes), places in alike.items()
        for offsets, *run in _iter_runs(sorted(places), is_sent)
    ]
    return Packing(counts, copies)


def _iter_runs(places: list[tuple[Shape, int]], may_repeat: bool) -> Iterator[Any]:
    """Yield the offsets, start, length, step and stride of each run of evenly spaced places."""
    gaps = [(tuple(map(sub, b[0], a[0])), b[1] - a[1]) for a, b in pairwise(places)]
    index = 0
    while index < len(places):
        offsets, start = places[index]
        step, stride, last = (0,) * len(offsets), 1, index
        if index < len(gaps):
            step, stride = gaps[index]
            # torch has no negative strides.
            if stride > 0 and min(step, default=0) >= 0 and (may_repeat or any(step)):
                while last < len(gaps) and gaps[last] == gaps[index]:
                    last += 1
        yield offsets, start, last - index + 1, step, max(stride, 1)
        index = last + 1


def count_elements(segments: Sequence[Segment]) -> int:
    return sum(prod(segment.box.sizes) for segment in segments)


def cut_streams(streams: Streams, count: int) -> list[dict[int, list[Segment]]]:
    """Cut each stream into ``count`` parts of equal length."""
    rounds: list[dict[int, list[Segment]]] = [{} for _ in range(count)]
    for peer, segments in streams.items():
        total, position, index = count_elements(segments), 0, 0
        for segment in segments:
            start, stop = position, position + prod(segment.box.sizes)
            while position < stop:
                while (end := min(total * (index + 1) // count, stop)) <= position:
                    index += 1
                boxes = select_range(segment.box, position - start, end - start)
                rounds[index].setdefault(peer, []).extend(Segment(*segment[:2], b) for b in boxes)
                position = end
    return rounds


def select_range(box: Box, start: int, stop: int) -> list[Box]:
    """Return the boxes of a range of a box's elements, in row-major order."""
    if stop - start == prod(box.sizes):
        return [box]
    return [
        Box(tuple(map(add, box.offsets, each.shard_offsets)), each.shard_sizes)
        for each in flat_range_boxes(box.sizes, start, stop)
    ]
