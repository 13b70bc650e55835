import random
import re
from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backendmap.layout import LayoutError, ShardMetadata, validate_shards, validation
from backendmap.layout.boxes import flat_range_boxes
from tests.support.tilings import boxes, cells, cells_of, coverage, shapes, tilings


def rows(*ranges):
    return [ShardMetadata([start], [stop - start]) for start, stop in ranges]


@settings(max_examples=500)
@given(shapes, st.booleans(), st.data())
def test_the_verdict_and_its_reason_agree_with_a_grid(shape, replicas, data):
    shards = data.draw(tilings(shape))[data.draw(st.integers(0, 2)) :]
    shards += data.draw(st.lists(boxes(shape), max_size=2))
    shards += shards[: data.draw(st.integers(0, 2))]
    counts = coverage(set(shards) if replicas else shards)
    full = cells([0] * len(shape), shape)
    if all(counts[cell] == 1 for cell in full):
        validate_shards(shards, shape, replicas=replicas)
        return
    with pytest.raises(LayoutError) as caught:
        validate_shards(shards, shape, replicas=replicas)
    if pair := re.match(r"Shards (\d+) and (\d+) overlap", str(caught.value)):
        one, other = (shards[int(place)] for place in pair.groups())
        assert pair[1] != pair[2]
        assert set(cells_of(one)) & set(cells_of(other))
        assert one != other or not replicas
    else:
        region = re.match(r"No shard covers \[(.*?)\]", str(caught.value))[1]
        ranges = [(int(a), int(b)) for a, b in re.findall(r"(\d+):(\d+)", region)]
        gap = cells([a for a, _ in ranges], [b - a for a, b in ranges])
        assert gap
        assert all(cell in full and not counts[cell] for cell in gap)


@given(shapes, st.data())
def test_every_tiling_is_valid(shape, data):
    validate_shards(data.draw(tilings(shape)), shape)


@given(shapes.filter(len), st.integers(1, 4), st.data())
def test_shards_that_are_read_in_batches_agree_with_a_grid(shape, batch, data):
    larger = [size + data.draw(st.integers(0, 1)) for size in shape]
    shards = data.draw(tilings(larger)) + data.draw(st.lists(boxes(larger), max_size=1))
    is_valid = coverage(shards) == Counter(cells([0] * len(shape), shape))
    expectation = nullcontext() if is_valid else pytest.raises(LayoutError)
    with patch.object(validation, "_BATCH", batch), expectation:
        validate_shards(shards, shape)


def test_a_block_does_not_stand_in_for_its_mirror_image():
    corners = (0, 0), (0, 1), (0, 1), (1, 1)
    with pytest.raises(LayoutError, match="Shards 1 and 2 overlap"):
        validate_shards([ShardMetadata(corner, [1, 1]) for corner in corners], [2, 2])


def test_an_empty_shard_is_legal_inside_another_or_past_the_end():
    validate_shards(rows((0, 5), (2, 2), (6, 6)), [5])


def test_a_gap_is_named():
    with pytest.raises(ValueError, match=r"No shard covers \[2:3\] of the shape \(5,\)"):
        validate_shards(rows((0, 2), (3, 5)), [5])


def test_a_missing_block_is_named_in_full():
    blocks = [ShardMetadata([r, c], [4, 3]) for r in (0, 4, 8) for c in (0, 3, 6)]
    with pytest.raises(LayoutError, match=r"covers \[4:8, 3:6\]"):
        validate_shards(blocks[:4] + blocks[5:], [12, 9])


def test_an_overlap_is_found_though_a_gap_makes_up_for_its_volume():
    with pytest.raises(LayoutError, match=r"Shards 0 and 1 overlap: \[0:3\] and \[2:4\]"):
        validate_shards(rows((0, 3), (2, 4)), [5])


def test_a_shard_out_of_bounds_is_named():
    with pytest.raises(LayoutError, match=r"Shard 1, \[2:6\] on rank:1, is out of bounds"):
        validate_shards([*rows((0, 2)), ShardMetadata([2], [4], "rank:1")], [5])


@pytest.mark.parametrize("sizes", [[1, 1], [0, 0]])
def test_shards_of_mixed_rank_are_refused(sizes):
    with pytest.raises(LayoutError, match=r"Shard 1.*has 2 dimensions, but the shape \(5,\) has 1"):
        validate_shards([*rows((0, 5)), ShardMetadata([0, 0], sizes)], [5])


def test_replicas_are_allowed_only_on_request_and_only_as_identical_boxes():
    with pytest.raises(LayoutError, match="replicas=True"):
        validate_shards(rows((0, 5), (0, 5)), [5])
    validate_shards(iter(rows((0, 5), (0, 5))), [5], replicas=True)
    with pytest.raises(LayoutError, match="overlap"):
        validate_shards(rows((0, 5), (0, 4)), [5], replicas=True)


def test_many_dimensions_and_huge_sizes_cost_nothing():
    shape = [2] * 60
    shards = flat_range_boxes(shape, 0, 1) + flat_range_boxes(shape, 1, 2**60)
    validate_shards(shards, shape)
    with pytest.raises(LayoutError, match="No shard covers"):
        validate_shards(shards[1:], shape)


def test_the_global_random_state_is_left_alone():
    before = random.getstate()
    validate_shards(rows((0, 2), (2, 5)), [5])
    assert random.getstate() == before
