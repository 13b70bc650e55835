"""Boxes travel between ranks as slices of one full tensor would, in any bucket."""

import random
from dataclasses import dataclass
from itertools import pairwise, product

import pytest
import torch

import backendmap as bm
from backendmap.distributed import resharding, state
from backendmap.distributed.packing import Segment, pack_streams
from backendmap.distributed.resharding import Resharding
from backendmap.layout.boxes import Box, flat_range_boxes
from backendmap.plugin import Group
from tests.support.ranks import on_ranks


@dataclass(frozen=True)
class ReleasedGroup(Group):
    """Has only what a plugin of the first release had to write."""

    inner: Group
    device: torch.device

    rank = property(lambda self: self.inner.rank)
    size = property(lambda self: self.inner.size)

    def all_reduce(self, tensor, op="sum"):
        self.inner.all_reduce(tensor, op)

    def broadcast(self, tensor, root=0):
        self.inner.broadcast(tensor, root)


def grid(rng, shape):
    cuts = [sorted({0, n, *(rng.randint(0, n) for _ in range(rng.randint(0, 3)))}) for n in shape]
    ranges = [list(pairwise(each)) for each in cuts]
    return [
        Box(tuple(a for a, _ in each), tuple(b - a for a, b in each)) for each in product(*ranges)
    ]


def random_tensor(rng):
    shape = tuple(rng.randint(0, 7) for _ in range(rng.randint(0, 3)))
    values = torch.tensor([rng.randint(1, 99) for _ in range(torch.Size(shape).numel())])
    return values.view(shape).to(bm.device())


def deal(rng, boxes, least, most):
    """Give each box to a random number of ranks, and return this one's."""
    ranks = range(bm.world_size())
    return [box for box in boxes if bm.rank() in rng.sample(ranks, rng.randint(least, most))]


def groups():
    return state.world(), ReleasedGroup(state.world(), bm.device())


def check_random_reshardings():
    for seed, group in product(range(6), groups()):
        rng = random.Random(seed)
        fulls, tensors = [random_tensor(rng) for _ in range(5)], []
        for full in fulls:
            held = deal(rng, grid(rng, full.shape), 1, 2)
            wanted = deal(rng, grid(rng, full.shape), 0, bm.world_size())
            dtype = rng.choice([torch.float64, torch.bfloat16, torch.uint8])
            sources = [(box, -box.select(full)) for box in held]
            targets = [(box, full.new_zeros(box.sizes)) for box in wanted]
            transform = lambda box, x, full=full: x + 2 * box.select(full)  # noqa: E731
            tensors.append(Resharding(full.shape, dtype, sources, targets, transform))
        resharding.reshard(tensors, group, rng.choice([200, 1 << 20]))
        for full, tensor in zip(fulls, tensors, strict=True):
            assert all(values.equal(box.select(full)) for box, values in tensor.targets), seed


def check_random_gathers():
    for seed, group in product(range(6), groups()):
        rng = random.Random(seed)
        fulls = [random_tensor(rng) for _ in range(5)]
        held = [deal(rng, grid(rng, full.shape), 1, 1) for full in fulls]
        found = list(map(torch.zeros_like, fulls))
        for full, own, boxes in zip(fulls, found, held, strict=True):
            for box in boxes:
                box.select(own).copy_(box.select(full))
        resharding.all_gather_boxes(found, held, group, rng.choice([100, 1 << 20]))
        assert all(map(torch.equal, found, fulls)), seed


def check_large_gathers():
    """Consecutive ranges need no bucket. Here they are even, uneven, shuffled, or are columns."""
    full, rank = torch.arange(300.0 * 301, device=bm.device()).view(300, 301), bm.rank()
    held = [
        [Box(each.shard_offsets, each.shard_sizes) for each in flat_range_boxes(full.shape, *ends)]
        for ends in (
            (rank * 30100, (rank + 1) * 30100),
            [(0, 1000), (1000, 1000), (1000, 90300)][rank],
            ((2 - rank) * 30100, (3 - rank) * 30100),
        )
    ]
    held.append([Box((0, 100 * rank), (300, 100 + (rank == 2)))])
    for group in groups():
        found = [torch.zeros_like(full) for _ in held]
        for own, boxes in zip(found, held, strict=True):
            for box in boxes:
                box.select(own).copy_(box.select(full))
        resharding.all_gather_boxes(found, held, group)
        assert all(map(full.equal, found))


def check_even_reshardings():
    """Rows go to columns and to replicas, where one copy serves several ranks."""
    full, rank = torch.arange(54.0, device=bm.device()).view(6, 9), bm.rank()
    rows, wanted = Box((2 * rank, 0), (2, 9)), (Box((0, 3 * rank), (6, 3)), Box.full(full.shape))
    for box, is_transformed in product(wanted, (False, True)):
        sources = [(rows, rows.select(full.T.contiguous().T))]
        transform = (lambda box, x: x + box.select(full)) if is_transformed else None
        found = full.new_zeros(box.sizes[::-1]).T
        tensor = Resharding(full.shape, full.dtype, sources, [(box, found)], transform)
        resharding.reshard([tensor], state.world())
        assert found.equal(box.select(full) * (1 + is_transformed))


CHECKS = check_random_reshardings, check_random_gathers, check_large_gathers, check_even_reshardings


@pytest.mark.parametrize(("is_sent", "period", "count"), [(False, 1024, 1), (True, 8, 8)])
def test_a_large_group_needs_few_copies(is_sent, period, count):
    full = torch.arange(3 * 2048.0).view(3, 2048)
    boxes = [Box((0, 2 * (peer % period)), (3, 2)) for peer in range(1024)]
    streams = {peer: [Segment(0, 0, box)] for peer, box in enumerate(boxes)}
    packing, buffer = pack_streams(streams, 1024, is_sent=is_sent), torch.zeros(6 * 1024)
    for copy in packing.copies:
        copy.in_buffer(buffer).copy_(copy.in_tensor(copy.first.box.select(full)))
    assert buffer.equal(torch.cat([box.select(full).flatten() for box in boxes]))
    assert len(packing.copies) == count


@on_ranks("hf", 3)
@pytest.mark.parametrize("check", CHECKS)
def test_boxes_arrive(check):
    check()


@on_ranks("bmt", 3)
@pytest.mark.parametrize("check", CHECKS)
def test_boxes_arrive_on_bmtrains_communicator(check):
    check()


@on_ranks("hf", 3)
def test_a_plan_is_made_once_and_again_if_only_another_ranks_boxes_change():
    full, rank, planned = torch.arange(6.0, device=bm.device()), bm.rank(), []
    whole = Box.full(full.shape)

    def plan_copies(*args):
        planned.append(args)
        return original(*args)

    original, resharding.plan_copies = resharding.plan_copies, plan_copies
    try:
        for sender, plans in ((1, 1), (1, 1), (2, 2)):
            found = torch.zeros_like(full)
            sources = [(whole, full + sender)] * (rank == sender)
            tensor = Resharding((6,), torch.float32, sources, [(whole, found)])
            resharding.reshard([tensor], state.world(), 12345)
            assert found.equal(full + sender)
            assert len(planned) == plans
    finally:
        resharding.plan_copies = original


@on_ranks("hf", 3)
def test_the_default_all_to_all_keeps_each_ranks_own_part():
    rank = bm.rank()
    sent = torch.tensor([10 * rank + peer for peer in range(3) for _ in range(peer)])
    for group in groups():
        received = torch.zeros(3 * rank, dtype=sent.dtype, device=bm.device())
        group.all_to_all(received, sent.to(bm.device()), [rank] * 3, [0, 1, 2])
        assert received.tolist() == [10 * peer + rank for peer in range(3) for _ in range(rank)]
