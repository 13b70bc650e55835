"""Which collectives a redistribution uses, and how much they carry. Real processes check values."""

from itertools import product

import pytest

from backendmap.layout import Placement, device_mesh, shards_of
from backendmap.layout.redistribute_plan import plan_redistribute
from tests.support.tilings import cells_of


def steps(mesh, source, target, rank=0, shape=(8, 8)):
    return plan_redistribute(
        shape, device_mesh(mesh), *map(Placement.from_text, (source, target)), rank
    )


@pytest.mark.parametrize(
    ("mesh", "source", "target", "expected"),
    [
        ([3], "S[0]", "S[0]", []),
        ([1], "P", "S[0]", []),
        ([3], "R", "S[0]", ["local"]),
        ([3], "R", "P", ["local"]),
        ([3], "S[0]", "P", ["local"]),
        ([3], "S[0]", "R", ["all_gather 0"]),
        ([3], "S[0]", "S[1]", ["all_to_all 0"]),
        ([3], "P", "S[1]", ["reduce_scatter 0"]),
        ([3], "P", "R", ["all_reduce 0"]),
        ([2, 2], "S[0] R", "S[0] S[0]", ["local"]),
        ([2, 2], "S[0] S[1]", "R R", ["all_gather 0 1"]),
        ([2, 2], "S[0] R", "R S[1]", ["all_gather 0"]),
        ([2, 2], "S[0] S[1]", "S[1] S[0]", ["all_to_all 0 1"]),
        ([2, 2], "R S[0]", "S[0] S[0]", ["all_to_all 1"]),
        ([2, 2], "P P", "R R", ["all_reduce 0 1"]),
        ([2, 2], "P R", "R S[0]", ["local", "all_reduce 0"]),
        ([2, 2], "P P", "S[0] R", ["reduce_scatter 0", "all_reduce 1"]),
        ([2, 2], "P S[0]", "R R", ["all_reduce 0", "all_gather 1"]),
        ([2, 2], "P S[0]", "S[1] R", ["reduce_scatter 0", "all_gather 1"]),
        ([2, 2], "P S[0]", "R P", ["all_reduce 0", "local"]),
    ],
)
def test_the_cheapest_collective_is_chosen(mesh, source, target, expected):
    found = steps(mesh, source, target)
    names = [" ".join([getattr(s, "kind", "all_reduce"), *map(str, s.axes)]) for s in found]
    assert names == expected


@pytest.mark.parametrize("mesh", [[3], [2, 3], [2, 2, 2]], ids=str)
def test_without_a_sum_a_rank_receives_just_the_elements_that_it_lacks(mesh):
    shape, grid = (7, 2), device_mesh(mesh)
    texts = [" ".join(entries) for entries in product(["R", "S[0]", "S[1]"], repeat=len(mesh))]
    held = {t: [set(cells_of(shard)) for shard in shards_of(shape, grid, t)] for t in texts}
    for source, target, rank in product(texts, texts, grid.device_ids):
        received = sum(
            count
            for step in steps(mesh, source, target, rank, shape)
            for peer, count in zip(step.ranks, step.received.counts, strict=True)
            if peer != rank
        )
        assert received == len(held[target][rank] - held[source][rank]), (source, target, rank)
