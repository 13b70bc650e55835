import copy
import dataclasses
import pickle

import pytest

from backendmap.layout import ShardMetadata


@pytest.mark.parametrize(
    ("given", "text", "rank"),
    [
        ("rank:0/cuda:0", "rank:0/cuda:0", 0),
        ("rank:1/cpu", "rank:1/cpu", 1),
        ("rank:7", "rank:7", 7),
        ("cuda:0", "cuda:0", None),
        ("worker1/cuda:1", "worker1/cuda:1", None),
        ("Worker1", "Worker1", None),
        ("\ufeff Rank:02 / CUDA:1\r\n", "rank:2/cuda:1", 2),
        (None, None, None),
    ],
)
def test_a_placement_reads_and_prints(given, text, rank):
    shard = ShardMetadata([0], [1], given)
    assert (shard.placement, shard.rank) == (text, rank)


@pytest.mark.parametrize(
    "placement",
    [
        *("", "/cpu", "rank:0/", "rank:x/cpu", "rank:-1/cpu", "rank:0/gpu:0", "cuda:x", "cuda:-1"),
        *("a/b/cpu", "a:1/cpu", "rank:0:1/cpu", "two words", "\x1b[2J", "w" * 1000, 0),
    ],
    ids=lambda placement: repr(placement)[:20],
)
def test_a_malformed_placement_is_refused(placement):
    with pytest.raises(ValueError, match="placement such as") as caught:
        ShardMetadata([0], [1], placement)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize(
    ("offsets", "sizes", "message"),
    [
        ([0, 0], [1], "2 shard_offsets and 1 shard_sizes"),
        ([-1], [1], "negative number in shard_offsets"),
        ([0], [-1], "negative number in shard_sizes"),
        ([0], [2.5], "integers"),
        ({3, 1}, [1, 1], "list of integers"),
        (0, 1, "integers"),
    ],
)
def test_bad_numbers_are_refused(offsets, sizes, message):
    with pytest.raises(ValueError, match=message):
        ShardMetadata(offsets, sizes)


def test_equal_values_hash_equal_and_cannot_change():
    offsets = [0, 2]
    shard = ShardMetadata(offsets, [1, 3], "rank:1")
    offsets[0] = 9
    same = [ShardMetadata((0, 2), (1, 3), "rank:1/cpu"), copy.deepcopy(shard)]
    assert len({shard, *same, pickle.loads(pickle.dumps(shard))}) == 1
    assert shard not in [ShardMetadata([0, 2], [1, 3], p) for p in (None, "rank:0", "rank:1/cuda")]
    with pytest.raises(AttributeError):
        shard.shard_sizes = (0, 0)


def test_it_is_an_ordinary_dataclass():
    shard = ShardMetadata([0], [1], "rank:0")
    assert dataclasses.replace(shard, placement="rank:1").rank == 1
    assert ShardMetadata(**dataclasses.asdict(shard)) == shard
