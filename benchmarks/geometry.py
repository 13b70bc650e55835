"""The cost of validating and planning shardings, beside torch's."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from math import isqrt
from random import Random
from timeit import timeit

import torch
from report import Row, report
from torch.distributed._shard.sharding_spec._internals import (
    check_tensor,
    validate_non_overlapping_shards_metadata,
)
from torch.distributed.checkpoint import SavePlan
from torch.distributed.checkpoint.default_planner import _validate_global_plan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from backendmap.layout import ShardMetadata, device_mesh, plan_copies, shards_of, validate_shards

SHAPE = (1_000_003, 8_191)

Sharded = tuple[list[ShardMetadata], tuple[int, ...]]


def best_ms(*calls: Callable[[], object], runs: int = 7) -> list[float]:
    """Time the calls in turns, so that noise falls on all alike. timeit pauses the collector."""
    times = [[1e3 * timeit(call, number=1) for call in calls] for _ in range(runs)]
    return [min(column) for column in zip(*times, strict=True)]


def shard_on(mesh: tuple[int, ...], shape: tuple[int, ...] = SHAPE) -> list[ShardMetadata]:
    return shards_of(shape, device_mesh(mesh), list(range(len(mesh))))


def grid(*counts: int) -> Sharded:
    shape = tuple(8 * count for count in counts)
    return shard_on(counts, shape), shape


def bricks(count: int) -> Sharded:
    """Each row is cut at places of its own, and the shards come in no order."""
    random, rows, width = Random(0), isqrt(count), 1_000_000
    shards = [
        ShardMetadata((8 * row, start), (8, stop - start))
        for row in range(rows)
        for start, stop in pairwise([0, *sorted(random.sample(range(1, width), rows - 1)), width])
    ]
    random.shuffle(shards)
    return shards, (8 * rows, width)


LAYOUTS: dict[str, Callable[[int], Sharded]] = {
    "1-D": grid,
    "square grid": lambda count: grid(isqrt(count), isqrt(count)),
    "2 x N grid": lambda count: grid(2, count // 2),
    "shuffled bricks": bricks,
}


def as_saved(shards: list[ShardMetadata], shape: tuple[int, ...]) -> TensorStorageMetadata:
    chunks = [
        ChunkStorageMetadata(torch.Size(shard.shard_offsets), torch.Size(shard.shard_sizes))
        for shard in shards
    ]
    return TensorStorageMetadata(TensorProperties(), torch.Size(shape), chunks)


def torch_validators(shards: list[ShardMetadata], shape: tuple[int, ...]) -> list[Callable]:
    """Return the validator of ShardedTensor, and that of the distributed checkpoint."""
    converted = [shard.to_torch() for shard in shards]
    metadata = Metadata({"weight": as_saved(shards, shape)})

    def of_sharded_tensor() -> None:
        validate_non_overlapping_shards_metadata(converted)
        check_tensor(converted, shape)

    return [of_sharded_tensor, partial(_validate_global_plan, [SavePlan([])] * 2, metadata)]


def validation() -> Iterator[Row]:
    for name, make in LAYOUTS.items():
        given = make(4_096)
        ours, *peers = best_ms(partial(validate_shards, *given), *torch_validators(*given), runs=5)
        label = f"`validate_shards`, {name} of 4,096 / torch's faster validator"
        yield label, ours, min(peers), "ms", 1
    for name, make in LAYOUTS.items():
        counts = 1_000, 10_000, 100_000
        times = best_ms(*(partial(validate_shards, *make(count)) for count in counts))
        for step in (1, 2):
            label = f"`validate_shards`, {name}: {counts[step]:,} shards / {counts[step - 1]:,}"
            yield label, times[step], times[step - 1], "ms", 15


def plan_one_rank(source: list[ShardMetadata], target: list[ShardMetadata]) -> list[float]:
    """Return the mean time of the first, the middle and the last rank: ours, and torch's."""
    saved, times = as_saved(source, SHAPE), []
    for own in (target[0], target[len(target) // 2], target[-1]):
        ours = partial(plan_copies, source, [own], SHAPE)
        chunks = as_saved([own], SHAPE).chunks
        peer = partial(create_read_items_for_chunk_list, "weight", saved, chunks)
        assert {(copy.source, copy.source_offsets, copy.sizes) for copy in ours()} == {
            (read.storage_index.index, tuple(read.storage_offsets), tuple(read.lengths))
            for read in peer()
        }
        times.append(best_ms(ours, peer, runs=21))
    return [sum(column) / len(column) for column in zip(*times, strict=True)]


def planning() -> Iterator[Row]:
    for name, meshes, larger in [
        ("rows", [(1024,), (768,)], [(10240,), (7680,)]),
        ("grids", [(32, 32), (24, 32)], [(128, 80), (96, 80)]),
    ]:
        ours, peer = plan_one_rank(*map(shard_on, meshes))
        label = f"`plan_copies`, {name}, 1,024 ranks to 768, for one rank / torch's load planner"
        yield label, 1e3 * ours, 1e3 * peer, "µs", 1
        plans = (partial(plan_copies, *map(shard_on, each), SHAPE) for each in (larger, meshes))
        label = f"`plan_copies`, {name}, for all ranks: 10,240 to 7,680 / 1,024 to 768"
        yield label, *best_ms(*plans, runs=5), "ms", 15


if __name__ == "__main__":
    report(validation, planning)
