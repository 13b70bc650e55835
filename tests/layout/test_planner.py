from collections import Counter
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backendmap.layout import (
    DTensor,
    LayoutError,
    ShardMetadata,
    device_mesh,
    plan_copies,
    shards_of,
)
from tests.support.tilings import boxes, cells, cells_of, coverage, shapes, tilings


def absolute(shard, offsets, sizes):
    return cells([a + b for a, b in zip(shard.shard_offsets, offsets, strict=True)], sizes)


@settings(max_examples=300)
@given(shapes, st.data())
def test_each_element_of_each_target_comes_once_from_the_same_place(shape, data):
    source = data.draw(tilings(shape))
    source += source[: data.draw(st.integers(0, 3))]
    target = data.draw(tilings(shape) | st.lists(boxes(shape), max_size=4))
    filled = Counter()
    copies = plan_copies(source, target, shape)
    for copy in copies:
        taken = absolute(source[copy.source], copy.source_offsets, copy.sizes)
        assert taken == absolute(target[copy.target], copy.target_offsets, copy.sizes) != []
        assert set(taken) <= set(cells_of(source[copy.source]))
        filled.update((copy.target, cell) for cell in taken)
    assert filled == Counter((at, cell) for at, box in enumerate(target) for cell in cells_of(box))
    assert len({(source[copy.source], copy.target) for copy in copies}) == len(copies)


@settings(max_examples=200)
@given(shapes.filter(len), st.data())
def test_a_damaged_grid_is_refused_unless_it_still_tiles_the_tensor(shape, data):
    mesh = device_mesh([data.draw(st.integers(1, 3)) for _ in shape])
    source = data.draw(st.permutations(shards_of(shape, mesh, list(range(len(shape))))))
    source = source[data.draw(st.integers(0, 1)) :]
    source += data.draw(st.lists(boxes([size + 1 for size in shape]), max_size=1))
    distinct = {ShardMetadata(shard.shard_offsets, shard.shard_sizes) for shard in source}
    is_valid = coverage(distinct) == Counter(cells([0] * len(shape), shape))
    with nullcontext() if is_valid else pytest.raises(LayoutError, match="The source"):
        plan_copies(source, [], shape)


def test_the_indices_of_a_copy_slice_the_two_shards():
    source = shards_of([7], device_mesh([2]), "S[0]")
    target = shards_of([7], device_mesh([3]), "S[0]")
    old, new = ["abcd", "efg"], [[None] * 3, [None] * 3, [None]]
    for copy in plan_copies(source, target, [7]):
        new[copy.target][copy.target_index[0]] = old[copy.source][copy.source_index[0]]
    assert ["".join(part) for part in new] == ["abc", "def", "g"]


def test_a_replica_on_the_same_rank_is_taken_and_others_share_the_work():
    source = shards_of([8], device_mesh([2], [1, 2]), "R")
    own = plan_copies(source, shards_of([8], device_mesh([3]), "S[0]"), [8])
    assert [source[copy.source].rank for copy in own[1:]] == [1, 2]
    others = plan_copies(source, shards_of([8], device_mesh([4], range(4, 8)), "S[0]"), [8])
    assert Counter(copy.source for copy in others) == {0: 2, 1: 2}


def test_a_source_with_a_gap_or_a_target_out_of_bounds_is_refused():
    with pytest.raises(LayoutError, match=r"No shard covers \[2:5\]"):
        plan_copies([ShardMetadata([0], [2])], [ShardMetadata([0], [5])], [5])
    with pytest.raises(LayoutError, match=r"Target shard 0.*out of bounds"):
        plan_copies([ShardMetadata([0], [5])], [ShardMetadata([0], [6])], [5])


def test_replicas_share_the_work_whatever_the_stride_and_devices_keep_their_own():
    old, new = (device_mesh((4, 4), range(first, first + 16)) for first in (0, 16))
    copies = plan_copies(*(shards_of((8, 8), mesh, "R S[1]") for mesh in (old, new)), (8, 8))
    assert sorted(copy.source for copy in copies) == list(range(16))
    for homes in (["w1/cpu", "w2/cpu"], ["cuda:0", "cuda:1"]):
        shards = [ShardMetadata([0], [2], home) for home in homes]
        assert [copy.source for copy in plan_copies(shards, shards[::-1], [2])] == [1, 0]


def test_partial_sums_are_not_taken_for_replicas():
    partial = DTensor((3,), None, device_mesh([2]), "P").layout()
    with pytest.raises(LayoutError, match="partial sum"):
        plan_copies(partial, [ShardMetadata([0], [3])], [3])
