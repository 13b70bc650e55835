"""Boxes: rectangular regions of a tensor, given by offsets and sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from operator import add, index, mul, sub
from typing import Any, NamedTuple

from backendmap._compat.class_paths import SHARD_METADATA
from backendmap.core.discovery import import_required
from backendmap.layout.errors import LayoutError, short_repr
from backendmap.layout.remote_device import RemoteDevice, parse_remote_device


def as_sizes(values: Iterable[Any], what: str) -> tuple[int, ...]:
    """Return ``values`` as a tuple, or raise unless each is a non-negative integer."""
    try:
        if isinstance(values, set | frozenset | dict | bytes):
            raise TypeError
        numbers = tuple(map(index, values))
    except TypeError:
        raise LayoutError(
            f"Expected {what} as a list of integers, found {short_repr(values)}."
        ) from None
    if numbers and min(numbers) < 0:
        raise LayoutError(f"Expected no negative number in {what}, found {short_repr(numbers)}.")
    return numbers


class Box(NamedTuple):
    """A rectangular region of a tensor. ``ShardMetadata`` is its validated, public form."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def full(cls, shape: Sequence[int]) -> Box:
        """Return the box that covers all of a tensor."""
        return cls((0,) * len(shape), tuple(shape))

    def intersect(self, other: Box) -> Box:
        """Return the overlap. If there is none, one of its sizes is 0."""
        lows = tuple(map(max, self.offsets, other.offsets))
        highs = map(min, map(add, *self), map(add, *other))
        return Box(lows, tuple([max(0, size) for size in map(sub, highs, lows)]))

    def relative_to(self, outer: Box) -> Box:
        """Return the same region, counted from the start of ``outer``."""
        return Box(tuple(map(sub, self.offsets, outer.offsets)), self.sizes)

    def select(self, tensor: Any) -> Any:
        """Return this region of a tensor, as a view."""
        return tensor if self.sizes == tensor.shape else tensor[slices(*self)]


@dataclass(frozen=True, init=False, eq=False)
class ShardMetadata:
    """A shard of a tensor: its offsets and sizes, and the rank or device that holds it.

    Args:
        shard_offsets: the shard's start in the global tensor, for each dimension.
        shard_sizes: the shard's size in each dimension. With a 0, the shard is empty.
        placement: text such as "rank:0/cuda:0", "worker1/cpu" or "cuda:0", or torch's object for
            it. As in torch, "rank:0" equals "rank:0/cpu".

    Attributes:
        shard_offsets: the shard's start in the global tensor, for each dimension.
        shard_sizes: the shard's size in each dimension.
        placement: where the shard is, such as "rank:0/cuda:0", or None.

    Raises:
        LayoutError: the offsets and sizes are not equally many non-negative integers, or the
            placement is malformed.
    """

    shard_offsets: tuple[int, ...]
    shard_sizes: tuple[int, ...]
    placement: str | None

    def __init__(
        self, shard_offsets: Iterable[int], shard_sizes: Iterable[int], placement: object = None
    ) -> None:
        offsets = as_sizes(shard_offsets, "shard_offsets")
        sizes = as_sizes(shard_sizes, "shard_sizes")
        if len(offsets) != len(sizes):
            raise LayoutError(
                "Expected an offset and a size for each dimension, found "
                f"{len(offsets)} shard_offsets and {len(sizes)} shard_sizes."
            )
        remote = None if placement is None else parse_remote_device(_placement_to_text(placement))
        assign = object.__setattr__
        assign(self, "shard_offsets", offsets)
        assign(self, "shard_sizes", sizes)
        assign(self, "placement", remote and str(remote))

    @classmethod
    def from_torch(cls, shard: Any) -> ShardMetadata:
        """Convert from torch's ``ShardMetadata``.

        Args:
            shard: a ``torch.distributed._shard.metadata.ShardMetadata``.

        Returns:
            A shard with the same offsets, sizes and placement.

        Raises:
            LayoutError: ``shard`` lacks those attributes, or their values are invalid.
        """
        try:
            return cls(shard.shard_offsets, shard.shard_sizes, shard.placement)
        except AttributeError:
            raise LayoutError(f"Expected a ShardMetadata, found {short_repr(shard)}.") from None

    def to_torch(self) -> Any:
        """Convert to torch's ``ShardMetadata``.

        Returns:
            The equivalent ``torch.distributed._shard.metadata.ShardMetadata``.

        Raises:
            BackendNotInstalledError: torch is not installed.
        """
        cls = import_required(SHARD_METADATA)
        return cls(list(self.shard_offsets), list(self.shard_sizes), self.placement)

    @property
    def rank(self) -> int | None:
        """The rank in the placement, or None if it names no rank."""
        remote = get_remote_device(self)
        host = None if remote is None else remote.host
        return host if isinstance(host, int) else None

    @property
    def index(self) -> tuple[slice, ...]:
        """The slices that select this shard from the full tensor."""
        return slices(self.shard_offsets, self.shard_sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardMetadata) and _key(self) == _key(other)

    def __hash__(self) -> int:
        return hash(_key(self))

    def __str__(self) -> str:
        region = f"[{', '.join(f'{s.start}:{s.stop}' for s in self.index)}]"
        return region if self.placement is None else f"{region} on {self.placement}"


def get_remote_device(shard: ShardMetadata) -> RemoteDevice | None:
    """Return a shard's parsed placement, with torch's default for the device."""
    if shard.placement is None:
        return None
    host, device = parse_remote_device(shard.placement)
    return RemoteDevice(host, device or "cpu")


def _key(shard: ShardMetadata) -> tuple[object, ...]:
    return shard.shard_offsets, shard.shard_sizes, get_remote_device(shard)


def as_shards(shards: Iterable[Any]) -> list[ShardMetadata]:
    """Return a list of ``ShardMetadata``, converting any of torch's."""
    if not isinstance(shards, Iterable):
        raise LayoutError(f"Expected a list of ShardMetadata, found {short_repr(shards)}.")
    return [s if isinstance(s, ShardMetadata) else ShardMetadata.from_torch(s) for s in shards]


def _placement_to_text(placement: object) -> str:
    if isinstance(placement, str) or type(placement).__module__.partition(".")[0] == "torch":
        return str(placement)
    raise LayoutError(f'Expected a placement such as "rank:0/cpu", found {short_repr(placement)}.')


def slices(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    """Return the index that selects a box from a tensor."""
    return tuple(map(slice, offsets, map(add, offsets, sizes)))


def ends(box: ShardMetadata) -> tuple[int, ...]:
    """Return a shard's exclusive end in each dimension."""
    return tuple(map(add, box.shard_offsets, box.shard_sizes))


def relative_intersection(box: ShardMetadata, other: ShardMetadata) -> ShardMetadata:
    """Return the intersection of two shards, with offsets relative to ``box``."""
    outer = Box(box.shard_offsets, box.shard_sizes)
    overlap = outer.intersect(Box(other.shard_offsets, other.shard_sizes))
    return ShardMetadata(*overlap.relative_to(outer))


@lru_cache(maxsize=1024)
def contiguous_strides(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(sizes[dim + 1 :]) for dim in range(len(sizes)))


def storage_extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """Return the number of storage elements from a box's first element through its last."""
    return sum(map(mul, sizes, strides)) - sum(strides) + 1 if all(sizes) else 0


def flat_range_boxes(shape: Sequence[int], start: int, stop: int) -> list[ShardMetadata]:
    """Return the boxes that cover a range of a flattened tensor, such as a ZeRO flat shard.

    Args:
        shape: the tensor's shape.
        start: the first element of the range, in row-major order.
        stop: the end of the range, exclusive; at most the number of elements.

    Returns:
        Boxes in row-major order, each contiguous in it; fewer than two for each dimension.
    """
    if not shape:
        return [ShardMetadata((), ())] if start < stop else []
    strides = contiguous_strides(tuple(shape))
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


def contiguous_ranges(indices: Sequence[int]) -> list[tuple[int, int, int]]:
    """Group ``indices`` into consecutive ranges: (position in the list, first index, length)."""
    starts = [i for i in range(len(indices)) if i == 0 or indices[i] != indices[i - 1] + 1]
    stops = [*starts[1:], len(indices)]
    return [(start, indices[start], end - start) for start, end in zip(starts, stops, strict=False)]
