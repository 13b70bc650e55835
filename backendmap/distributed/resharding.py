"""Copying boxes of tensors between ranks: each element once, in buckets, on a cached plan.

The ranks tell each other their boxes, so this works for any backend. All that one rank sends to
another is cut into equal parts, one for each round, so every pair is busy in every round.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from operator import add, mul
from typing import Any, NamedTuple, TypeVar

import torch

from backendmap.distributed.collectives import (
    all_gather_bytes,
    all_gather_flat,
    all_gather_in_place,
)
from backendmap.distributed.consensus import all_equal, all_reduce_max, hash_repr
from backendmap.distributed.process_group import Group, as_bytes, is_fake_world
from backendmap.layout.boxes import Box, ShardMetadata, flat_range_boxes, slices
from backendmap.layout.planner import plan_copies

BUCKET_BYTES = 64 << 20
# For each element, a transform may hold a few copies in float32.
_TRANSFORM_BYTES = 16
# A smaller tensor shares a collective with others.
_IN_PLACE_ELEMENTS = 1 << 16

Parts = Sequence[tuple[Box, torch.Tensor]]
Transform = Callable[[Box, torch.Tensor], torch.Tensor]
PlanT = TypeVar("PlanT")


@dataclass(frozen=True)
class Resharding:
    """This rank's share in copying one tensor from one sharding to another.

    Attributes:
        shape: the global shape.
        dtype: the dtype in which the elements travel.
        sources: the boxes that this rank can send, with their values. Those of all ranks tile
            the tensor, with or without replicas.
        targets: the boxes that this rank wants, with the memory to fill.
        transform: gives the values to send for a box, from those of the source there.
        from_first: whether replicas may differ, so that only the lowest rank's counts.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    sources: Parts
    targets: Parts
    transform: Transform | None = None
    from_first: bool = False


class _Segment(NamedTuple):
    """A box in the coordinates of the full tensor, and which local part of which tensor has it."""

    tensor: int
    part: int
    box: Box


# By the other rank. Both ends of a pair list the same boxes in the same order.
_Streams = Mapping[int, Sequence[_Segment]]


class _Round(NamedTuple):
    sends: _Streams
    receives: _Streams


def reshard(tensors: Sequence[Resharding], group: Group, bucket_bytes: int = BUCKET_BYTES) -> None:
    """Collective: fill each tensor's targets from its sources, with two buckets of extra memory."""
    for dtype in dict.fromkeys(each.dtype for each in tensors):
        alike = [each for each in tensors if each.dtype == dtype]
        layouts = [(t.shape, _boxes(t.sources), _boxes(t.targets), t.from_first) for t in alike]
        # Transforms get one of the two buckets.
        share = 2 if any(each.transform for each in alike) else 1
        limit = max(bucket_bytes // dtype.itemsize // share, 1)
        rounds = _get_plan(_plan_resharding, group, tuple(layouts), limit)
        _run_rounds(alike, rounds, group, bucket_bytes)


def all_gather_boxes(
    tensors: Sequence[torch.Tensor],
    held: Sequence[Sequence[Box]],
    group: Group,
    bucket_bytes: int = BUCKET_BYTES,
    plans: dict[object, Any] | None = None,
) -> Sequence[Sequence[Box]]:
    """Collective: fill contiguous full tensors of one dtype with the other ranks' boxes.

    Args:
        held: the boxes of each tensor that are filled on this rank.
        plans: keeps the plan for a caller who knows that no rank's boxes change. That saves the
            wait for the device in which the ranks check it.

    Returns:
        Those that are filled afterwards.
    """
    limit = max(bucket_bytes // tensors[0].itemsize, 1)
    layouts = tuple((tuple(t.shape), tuple(boxes)) for t, boxes in zip(tensors, held, strict=True))
    plans, key = {} if plans is None else plans, (group, layouts, limit)
    if key not in plans:
        plans[key] = _get_plan(_plan_gather, *key)
    in_place, rounds, filled = plans[key]
    for number, counts in in_place.items():
        all_gather_in_place(tensors[number], counts, group)
    for streams in rounds:
        _gather_round(tensors, streams, group)
    return filled


def _gather_round(tensors: Sequence[torch.Tensor], streams: _Streams, group: Group) -> None:
    dtype = tensors[0].dtype
    counts = [_count(streams.get(rank, ())) * dtype.itemsize for rank in range(group.size)]
    sent = torch.empty(counts[group.rank], dtype=torch.uint8, device=group.device)
    for segment, view in _iter_views(streams.get(group.rank, ()), sent.view(dtype)):
        view.copy_(segment.box.select(tensors[segment.tensor]))
    chunks = all_gather_flat(sent, counts, group).split(counts)
    for rank in streams.keys() - {group.rank}:
        for segment, view in _iter_views(streams[rank], chunks[rank].view(dtype)):
            segment.box.select(tensors[segment.tensor]).copy_(view)


def _boxes(parts: Parts) -> tuple[Box, ...]:
    return tuple(box for box, _ in parts)


@lru_cache(maxsize=256)
def _get_cache_entry(*key: object) -> list[Any]:
    """Return the list that holds a plan and the hash of all ranks' layouts that it is for."""
    return [None, 0]


def _get_plan(
    make: Callable[[list[tuple[Any, ...]], Group, int], PlanT],
    group: Group,
    layouts: tuple[Any, ...],
    limit: int,
) -> PlanT:
    """Collective: return a plan, which is made only if some rank's layouts are new.

    ``make`` gets a tuple for each tensor, with its layout on each rank as JSON gives it back.
    """
    entry = _get_cache_entry(make, group.rank, group.size, layouts, limit)
    if not all_equal([group], entry[1]) or entry[0] is None:
        numbers: dict[object, int] = {}
        order = [numbers.setdefault(layout, len(numbers)) for layout in layouts]
        messages = [json.dumps([list(numbers), order]).encode()] * group.size
        if group.size > 1 and not is_fake_world():
            messages = all_gather_bytes(messages[0], group)
        by_rank = [[known[n] for n in order] for known, order in map(json.loads, messages)]
        entry[:] = make(list(zip(*by_rank, strict=True)), group, limit), hash_repr(messages) + 1
    return entry[0]


def _as_box(pair: Sequence[Sequence[int]]) -> Box:
    return Box(*map(tuple, pair))


def _plan_gather(
    tensors: list[tuple[Any, ...]], group: Group, limit: int
) -> tuple[dict[int, list[int]], list[_Streams], list[list[Box]]]:
    """Return each rank's count of the tensors that need no bucket, the rounds, and all boxes."""
    in_place: dict[int, list[int]] = {}
    streams: dict[int, list[_Segment]] = defaultdict(list)
    filled = []
    for number, by_rank in enumerate(tensors):
        shape = by_rank[group.rank][0]
        held = [[_Segment(number, 0, _as_box(box)) for box in boxes] for _, boxes in by_rank]
        filled.append([segment.box for segments in held for segment in segments])
        if prod(shape) >= _IN_PLACE_ELEMENTS and _is_row_major(filled[-1], shape):
            in_place[number] = list(map(_count, held))
            continue
        for rank, segments in enumerate(held):
            streams[rank] += segments
    total = sum(map(_count, streams.values()))
    return in_place, _cut(streams, _count_rounds(total, limit, group)), filled


def _is_row_major(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Whether the boxes are consecutive ranges of a flattened tensor, and cover it."""
    strides, position = [prod(shape[dim + 1 :]) for dim in range(len(shape))], 0
    for offsets, sizes in boxes:
        extent = sum(map(mul, sizes, strides)) - sum(strides) + 1
        if sum(map(mul, offsets, strides)) != position or extent != prod(sizes):
            return False
        position += extent
    return position == prod(shape)


def _plan_resharding(tensors: list[tuple[Any, ...]], group: Group, limit: int) -> list[_Round]:
    """Collective: return what this rank sends and receives in each round."""
    sends: dict[int, list[_Segment]] = defaultdict(list)
    receives: dict[int, list[_Segment]] = defaultdict(list)
    # The layers of a model repeat a few layouts.
    planned: dict[tuple[int, ...], list[tuple[bool, int, int, Box]]] = {}
    for number, by_rank in enumerate(tensors):
        if (key := tuple(map(id, by_rank))) not in planned:
            planned[key] = list(_plan_tensor(by_rank, group.rank))
        for is_sent, peer, part, box in planned[key]:
            (sends if is_sent else receives)[peer].append(_Segment(number, part, box))
    loads = (sum(_count(s[r]) for r in s if r != group.rank) for s in (sends, receives))
    count = max(_count_rounds(all_reduce_max([group], [max(loads)])[0], limit, group), 1)
    return list(map(_Round, _cut(sends, count), _cut(receives, count)))


def _plan_tensor(by_rank: tuple[Any, ...], rank: int) -> Iterator[tuple[bool, int, int, Box]]:
    """Yield this rank's ends of the copies: whether it sends, the peer, its part and the box."""
    shape, _, _, from_first = by_rank[rank]
    # For each distinct box, the ranks that have it, with its place among their parts.
    holders: dict[Box, dict[int, int]] = defaultdict(dict)
    takers: dict[Box, list[tuple[int, int]]] = defaultdict(list)
    for peer, (_, sources, targets, _) in enumerate(by_rank):
        for part, box in enumerate(map(_as_box, sources)):
            holders[box][peer] = part
        for part, box in enumerate(map(_as_box, targets)):
            takers[box].append((peer, part))
    old, new = list(holders), list(takers)
    shards = ([ShardMetadata(*box) for box in boxes] for boxes in (old, new))
    for copy in plan_copies(next(shards), next(shards), shape) if prod(shape) else ():
        source = old[copy.source]
        box = Box(tuple(map(add, source.offsets, copy.source_offsets)), copy.sizes)
        replicas = holders[source]
        for taker, part in takers[new[copy.target]]:
            if rank != taker and rank not in replicas:
                continue
            # The rank itself, or else one with the most leading bits in common: on its own node.
            sender = min(replicas, key=None if from_first else taker.__xor__)
            if sender == rank:
                yield True, taker, replicas[rank], box
            if taker == rank:
                yield False, sender, part, box


def _count(segments: Sequence[_Segment]) -> int:
    return sum(prod(segment.box.sizes) for segment in segments)


def _count_rounds(elements: int, limit: int, group: Group) -> int:
    # Each rank's part of a round may be rounded up by one element.
    return -(-elements // max(limit - group.size, 1))


def _cut(streams: _Streams, count: int) -> list[_Streams]:
    """Cut each stream into ``count`` parts of equal length."""
    rounds: list[dict[int, list[_Segment]]] = [{} for _ in range(count)]
    for peer, segments in streams.items():
        total, position, index = _count(segments), 0, 0
        for segment in segments:
            start, stop = position, position + prod(segment.box.sizes)
            while position < stop:
                while (end := min(total * (index + 1) // count, stop)) <= position:
                    index += 1
                boxes = _select_range(segment.box, position - start, end - start)
                rounds[index].setdefault(peer, []).extend(segment._replace(box=b) for b in boxes)
                position = end
    return list(rounds)


def _select_range(box: Box, start: int, stop: int) -> list[Box]:
    """Return the boxes of a range of a box's elements, in row-major order."""
    if stop - start == prod(box.sizes):
        return [box]
    return [
        Box(tuple(map(add, box.offsets, each.shard_offsets)), each.shard_sizes)
        for each in flat_range_boxes(box.sizes, start, stop)
    ]


def _iter_views(
    segments: Sequence[_Segment], buffer: torch.Tensor
) -> Iterator[tuple[_Segment, torch.Tensor]]:
    """Pair segments with their places in a flat buffer."""
    chunks = buffer.split([prod(each.box.sizes) for each in segments]) if segments else ()
    return ((s, chunk.view(s.box.sizes)) for s, chunk in zip(segments, chunks, strict=True))


def _select(parts: Parts, segment: _Segment) -> torch.Tensor:
    outer, values = parts[segment.part]
    return segment.box.relative_to(outer).select(values)


def copy_transformed(
    target: torch.Tensor, source: torch.Tensor, box: Box, transform: Transform | None, room: int
) -> None:
    """Copy the values of a box through a transform, which may use about ``room`` bytes."""
    if transform is None:
        target.copy_(source)
        return
    limit = max(room // _TRANSFORM_BYTES, 1)
    for start in range(0, source.numel(), limit):
        for each in _select_range(box, start, min(start + limit, source.numel())):
            index = slices(*each.relative_to(box))
            target[index] = transform(each, source[index])


def _run_rounds(
    tensors: Sequence[Resharding], rounds: list[_Round], group: Group, bucket_bytes: int
) -> None:
    rank, dtype = group.rank, tensors[0].dtype

    def count_by_rank(streams: _Streams) -> list[int]:
        return [0 if r == rank else _count(streams.get(r, ())) for r in range(group.size)]

    def read(segment: _Segment, into: torch.Tensor) -> None:
        tensor = tensors[segment.tensor]
        values = _select(tensor.sources, segment)
        copy_transformed(into, values, segment.box, tensor.transform, bucket_bytes)

    counts = [(count_by_rank(sends), count_by_rank(receives)) for sends, receives in rounds]
    allocate = partial(torch.empty, dtype=dtype, device=group.device)
    outgoing, incoming = (allocate(max(map(sum, side))) for side in zip(*counts, strict=True))
    for (sends, receives), (send_counts, recv_counts) in zip(rounds, counts, strict=True):
        sent, received = outgoing[: sum(send_counts)], incoming[: sum(recv_counts)]
        for peer, chunk in enumerate(sent.split(send_counts)):
            for segment, view in _iter_views(sends[peer], chunk) if len(chunk) else ():
                read(segment, view)
        sizes = ([n * dtype.itemsize for n in each] for each in (recv_counts, send_counts))
        wait = group._start_all_to_all(as_bytes(received), as_bytes(sent), *sizes)
        for source, target in zip(sends.get(rank, ()), receives.get(rank, ()), strict=True):
            read(source, _select(tensors[target.tensor].targets, target))
        wait()
        for peer, chunk in enumerate(received.split(recv_counts)):
            for segment, view in _iter_views(receives[peer], chunk) if len(chunk) else ():
                _select(tensors[segment.tensor].targets, segment).copy_(view)
