"""Copying boxes of tensors between ranks: each element once, in buckets, on a cached plan.

The ranks tell each other their boxes, so this works for any backend. All that one rank sends to
another is cut into equal parts, one for each round, so every pair is busy in every round.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
from backendmap.distributed.packing import (
    Packing,
    Segment,
    StridedCopy,
    count_elements,
    cut_streams,
    pack_streams,
    select_range,
)
from backendmap.distributed.process_group import Group, as_bytes, is_fake_world
from backendmap.layout.boxes import Box, ShardMetadata, contiguous_strides, slices, storage_extent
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


class _Round(NamedTuple):
    sends: Packing
    receives: Packing
    # The boxes that this rank has and wants, in its sources and in its targets.
    kept: Sequence[tuple[Segment, Segment]] = ()


def reshard(
    tensors: Sequence[Resharding],
    group: Group,
    bucket_bytes: int = BUCKET_BYTES,
    plans: dict[object, Any] | None = None,
) -> None:
    """Collective: fill each tensor's targets from its sources, with two buckets of extra memory.

    Args:
        plans: keeps the plan for a caller who knows that no rank's boxes change. That saves the
            wait for the device in which the ranks check it.
    """
    plans = {} if plans is None else plans
    for dtype in dict.fromkeys(each.dtype for each in tensors):
        alike = [each for each in tensors if each.dtype == dtype]
        layouts = [(t.shape, _boxes(t.sources), _boxes(t.targets), t.from_first) for t in alike]
        # Transforms get one of the two buckets.
        share = 2 if any(each.transform for each in alike) else 1
        limit = max(bucket_bytes // dtype.itemsize // share, 1)
        if (key := (dtype, group, tuple(layouts), limit)) not in plans:
            plans[key] = _get_plan(_plan_resharding, *key[1:])
        _run_rounds(alike, plans[key], group, bucket_bytes)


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
        plans: as for `reshard`.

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
    for each in rounds:
        _gather_round(tensors, each, group)
    return filled


def _gather_round(tensors: Sequence[torch.Tensor], plan: _Round, group: Group) -> None:
    def select(copy: StridedCopy) -> torch.Tensor:
        return copy.in_tensor(copy.first.box.select(tensors[copy.first.tensor]))

    dtype = tensors[0].dtype
    counts = [count * dtype.itemsize for count in plan.receives.counts]
    sent = torch.empty(counts[group.rank], dtype=torch.uint8, device=group.device)
    for copy in plan.sends.copies:
        copy.in_buffer(sent.view(dtype)).copy_(select(copy))
    received = all_gather_flat(sent, counts, group)
    for copy in plan.receives.copies:
        select(copy).copy_(copy.in_buffer(received.view(dtype)))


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
) -> tuple[dict[int, list[int]], list[_Round], list[list[Box]]]:
    """Return each rank's count of the tensors that need no bucket, the rounds, and all boxes."""
    in_place: dict[int, list[int]] = {}
    streams: dict[int, list[Segment]] = defaultdict(list)
    filled = []
    for number, by_rank in enumerate(tensors):
        shape = by_rank[group.rank][0]
        held = [[Segment(number, 0, _as_box(box)) for box in boxes] for _, boxes in by_rank]
        filled.append([segment.box for segments in held for segment in segments])
        if prod(shape) >= _IN_PLACE_ELEMENTS and _is_row_major(filled[-1], shape):
            in_place[number] = list(map(count_elements, held))
            continue
        for rank, segments in enumerate(held):
            streams[rank] += segments
    total = sum(map(count_elements, streams.values()))
    rounds = [
        _Round(
            pack_streams({0: each.get(group.rank, ())}, 1, is_sent=True),
            pack_streams(each, group.size, is_sent=False),
        )
        for each in cut_streams(streams, _count_rounds(total, limit, group))
    ]
    return in_place, rounds, filled


def _is_row_major(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Whether the boxes are consecutive ranges of a flattened tensor, and cover it."""
    strides, position = contiguous_strides(tuple(shape)), 0
    for offsets, sizes in boxes:
        extent = storage_extent(sizes, strides)
        if sum(map(mul, offsets, strides)) != position or extent != prod(sizes):
            return False
        position += extent
    return position == prod(shape)


def _plan_resharding(tensors: list[tuple[Any, ...]], group: Group, limit: int) -> list[_Round]:
    """Collective: return what this rank sends and receives in each round."""
    sends: dict[int, list[Segment]] = defaultdict(list)
    receives: dict[int, list[Segment]] = defaultdict(list)
    # The layers of a model repeat a few layouts.
    planned: dict[tuple[int, ...], list[tuple[bool, int, int, Box]]] = {}
    for number, by_rank in enumerate(tensors):
        if (key := tuple(map(id, by_rank))) not in planned:
            planned[key] = list(_plan_tensor(by_rank, group.rank))
        for is_sent, peer, part, box in planned[key]:
            (sends if is_sent else receives)[peer].append(Segment(number, part, box))
    loads = (sum(count_elements(s[r]) for r in s if r != group.rank) for s in (sends, receives))
    count = max(_count_rounds(all_reduce_max([group], [max(loads)])[0], limit, group), 1)
    rounds = []
    for old, new in zip(cut_streams(sends, count), cut_streams(receives, count), strict=True):
        kept = list(zip(old.pop(group.rank, ()), new.pop(group.rank, ()), strict=True))
        sent = pack_streams(old, group.size, is_sent=True)
        rounds.append(_Round(sent, pack_streams(new, group.size, is_sent=False), kept))
    return rounds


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


def _count_rounds(elements: int, limit: int, group: Group) -> int:
    # Each rank's part of a round may be rounded up by one element.
    return -(-elements // max(limit - group.size, 1))


def _select(parts: Parts, segment: Segment) -> torch.Tensor:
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
        for each in select_range(box, start, min(start + limit, source.numel())):
            index = slices(*each.relative_to(box))
            target[index] = transform(each, source[index])


def _run_rounds(
    tensors: Sequence[Resharding], rounds: list[_Round], group: Group, bucket_bytes: int
) -> None:
    dtype = tensors[0].dtype
    allocate = partial(torch.empty, dtype=dtype, device=group.device)
    outgoing = allocate(max(sum(each.sends.counts) for each in rounds))
    incoming = allocate(max(sum(each.receives.counts) for each in rounds))
    for sends, receives, kept in rounds:
        sent, received = outgoing[: sum(sends.counts)], incoming[: sum(receives.counts)]
        for copy in sends.copies:
            _pack(tensors[copy.first.tensor], copy, sent, bucket_bytes)
        sizes = ([n * dtype.itemsize for n in each.counts] for each in (receives, sends))
        wait = group._start_all_to_all(as_bytes(received), as_bytes(sent), *sizes)
        for source, target in kept:
            tensor = tensors[source.tensor]
            old, new = _select(tensor.sources, source), _select(tensor.targets, target)
            copy_transformed(new, old, source.box, tensor.transform, bucket_bytes)
        wait()
        for copy in receives.copies:
            first = _select(tensors[copy.first.tensor].targets, copy.first)
            copy.in_tensor(first).copy_(copy.in_buffer(received))


def _pack(tensor: Resharding, copy: StridedCopy, buffer: torch.Tensor, room: int) -> None:
    values, places = copy.in_tensor(_select(tensor.sources, copy.first)), copy.in_buffer(buffer)
    if tensor.transform is None:
        places.copy_(values)
        return
    # A box that several ranks get is transformed once.
    distinct = copy.repeats if any(copy.step) else 1
    for index in range(distinct):
        copy_transformed(places[index], values[index], copy.get_box(index), tensor.transform, room)
    if distinct < copy.repeats:
        places[1:] = places[0]
