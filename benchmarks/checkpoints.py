"""Checkpoints beside torch.distributed.checkpoint, on the same DTensors and real processes.

The files go to the folder that TMPDIR names. Both sides sync their files and their folder.
torch caches its plans and computes no CRC, and its fastest writer counts.
The two ranks may share a device, which they use only to copy.
"""

import ctypes
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import IS_SIMULATED, launch, synchronize
from report import Row, report
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.utils.serialization import config

import backendmap as bm
from backendmap import checkpoint
from backendmap.checkpoint import reading
from backendmap.checkpoint.formats import convert
from backendmap.checkpoint.io.reader import as_memoryview
from backendmap.layout import device_mesh

Call = Callable[[Path, nn.Module], object]
# Width and number of pairs of linears, each pair four times as wide inside.
SIZES = {"100 MB": (512, 12), "1 GB": (1024, 30)}
COUNTS, RUNS = (400, 4_000), 5
if IS_SIMULATED:
    SIZES, COUNTS, RUNS = {"1 MB": (128, 2), "4 MB": (256, 2)}, (8, 16), 1


def stack(width: int, pairs: int) -> nn.Module:
    sizes = [(width, 4 * width), (4 * width, width)] * pairs
    return nn.Sequential(*(nn.Linear(*size, device=bm.device()) for size in sizes))


def shard_by_rows(width: int, pairs: int) -> nn.Module:
    torch.manual_seed(0)
    return fully_shard(stack(width, pairs), mesh=bm.torch_mesh(device_mesh((bm.world_size(),))))


def shard_by_rows_and_columns(width: int, pairs: int) -> nn.Module:
    styles = (parallel.ColwiseParallel, parallel.RowwiseParallel)
    plan = {str(number): styles[number % 2]() for number in range(2 * pairs)}
    mesh = bm.torch_mesh(device_mesh((bm.world_size(),)))
    return parallel.parallelize_module(stack(width, pairs), mesh, plan)


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


class SafetensorsPlanner(dcp.DefaultSavePlanner):
    """torch caches plans by the planner's class, and these name other files."""


def save_distcp(folder: Path, model: nn.Module, threads: int = 1) -> None:
    writer = dcp.FileSystemWriter(folder, thread_count=threads)
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    config.save.compute_crc32 = False
    dcp.save(model.state_dict(), storage_writer=writer, planner=planner)
    sync(folder)


def save_safetensors(folder: Path, model: nn.Module) -> None:
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    planner = SafetensorsPlanner(enable_plan_caching=True)
    dcp.save(model.state_dict(), storage_writer=writer, planner=planner)
    sync(folder)


def load_distcp(folder: Path, model: nn.Module) -> None:
    dcp.load(model.state_dict(), checkpoint_id=folder)


def load_safetensors(folder: Path, model: nn.Module, threads: int = 1) -> None:
    reader = dcp.HuggingFaceStorageReader(str(folder), thread_count=threads)
    dcp.load(model.state_dict(), storage_reader=reader)


def write_raw(folder: Path, model: nn.Module) -> None:
    folder.mkdir(exist_ok=True)
    with (folder / str(bm.rank())).open("wb") as file:
        for parameter in model.parameters():
            file.write(as_memoryview(values := parameter.to_local().detach().cpu()))
            del values
        file.flush()
        os.fsync(file.fileno())
    sync(folder)


def time_calls(calls: list[tuple[Call, Path]], model: nn.Module, *, fresh: bool) -> list[float]:
    """Return each call's median in ms. They take turns, and the slowest rank counts."""
    times = torch.zeros(RUNS + 1, len(calls))
    for run in range(len(times)):
        for which in ((run + shift) % len(calls) for shift in range(len(calls))):
            call, folder = calls[which]
            if fresh and bm.rank() == 0:
                shutil.rmtree(folder, ignore_errors=True)
                os.sync()
            dist.barrier()
            start = time.perf_counter()
            call(folder, model)
            synchronize()
            times[run, which] = 1e3 * (time.perf_counter() - start)
            dist.barrier()
    times = times.to(bm.device())
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return [statistics.median(column.tolist()) for column in times[1:].T]


def extra_megabytes(call: Callable[[], object]) -> float:
    """Return by how much the resident memory peaks above its start, mapped files included."""

    def kilobytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    # What was freed earlier must not hide what is taken now.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    call()
    return (kilobytes("VmHWM") - before) * 1024 / 1e6


def time_saves(root: Path, model: nn.Module) -> list[float]:
    """Return our time, that of a plain write, and torch's best."""
    calls = [
        (checkpoint.save, root / "ours"),
        (write_raw, root / "plain"),
        (save_distcp, root / "distcp"),
        (partial(save_distcp, threads=4), root / "distcp"),
        (save_safetensors, root / "safetensors"),
    ]
    ours, plain, *peers = time_calls(calls, model, fresh=True)
    return [ours, plain, min(peers)]


def time_loads(root: Path, model: nn.Module) -> list[float]:
    """Return our times with and without checksums, and torch's for each of its formats."""
    calls = [
        (checkpoint.load, root / "ours"),
        (partial(checkpoint.load, checksums=False), root / "ours"),
        (load_distcp, root / "distcp"),
        (load_safetensors, root / "safetensors"),
        (partial(load_safetensors, threads=2), root / "safetensors"),
    ]
    shards = [parameter.to_local().detach() for parameter in model.parameters()]
    load_distcp(root / "distcp", model)
    expected = [shard.clone() for shard in shards]
    for call, folder in calls:
        for shard in shards:
            shard.zero_()
        call(folder, model)
        assert all(map(torch.equal, shards, expected))
    *others, one_thread, two_threads = time_calls(calls, model, fresh=False)
    return [*others, min(one_thread, two_threads)]


def measure_save(root: Path, size: str) -> tuple[list[float], float]:
    model = shard_by_rows(*SIZES[size])
    return time_saves(root, model), extra_megabytes(lambda: checkpoint.save(root / "ours", model))


def measure_load(root: Path, size: str) -> tuple[list[float], float]:
    model = shard_by_rows_and_columns(*SIZES[size])
    return time_loads(root, model), extra_megabytes(lambda: checkpoint.load(root / "ours", model))


def measure_convert(root: Path) -> float:
    """Return the most extra memory on a way through every format and back."""
    peaks = []
    checkpoint.save(root / "small", nn.Linear(1, 1))
    for source in (root / "small", root / "ours"):  # The first has the imports done.
        for target_format in ("huggingface", "pt", "dcp", "backendmap"):
            target = root / f"{source.name}-{target_format}"

            def run(
                source: Path = source, target: Path = target, target_format: str = target_format
            ) -> None:
                stored, _ = convert.drop_unsupported(
                    target_format, reading.open_checkpoint(source, pickles=True)
                )
                convert.convert(stored, target, target_format, shard_bytes=1 << 28, advance=id)

            peaks.append(extra_megabytes(run))
            source = target
    return max(peaks[4:])


def measure_many_tensors(root: Path) -> list[Row]:
    low, high = COUNTS
    model = shard_by_rows(4, low // 4)
    save, _, torch_save = time_saves(root, model)
    load, _, *torch_loads = time_loads(root, model)
    model = shard_by_rows(4, high // 4)
    (saves,) = time_calls([(checkpoint.save, root / "many")], model, fresh=True)
    (loads,) = time_calls([(checkpoint.load, root / "many")], model, fresh=False)
    return [
        (f"save, {low} tiny tensors / torch", save, torch_save, "ms", None),
        (f"load, {low} tiny tensors / torch", load, min(torch_loads), "ms", None),
        *(
            (
                f"{name}, a tensor of {high:,} / of {low}",
                1e3 * many / high,
                1e3 * few / low,
                "µs",
                1.5,
            )
            for name, many, few in (("save", saves, save), ("load", loads, load))
        ),
    ]


def checkpoints() -> Iterator[Row]:
    os.environ["BACKENDMAP_SHARE_GPUS"] = "1"
    for size, (width, _) in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            saves, loads = (
                launch(job, 2, args=(root, size)) for job in (measure_save, measure_load)
            )
            (converted,) = launch(measure_convert, 1, device="cpu", args=(root,))
        (save, plain, torch_save), (load, unchecked, distcp, mapped) = saves[0][0], loads[0][0]
        yield f"save, {size} / torch", save, torch_save, "ms", 1
        yield f"save, {size} / plain write and sync", save, plain, "ms", 1.15
        yield f"resharding load, {size} / torch, from `.distcp`", load, distcp, "ms", 0.333
        yield f"resharding load, {size} / torch, from safetensors", load, mapped, "ms", 1
        label = f"the same with `checksums=False`, {size} / torch, from safetensors"
        yield label, unchecked, mapped, "ms", 1
        largest = 16 * width**2 / 1e6
        for name, results in (("save", saves), ("load", loads), ("convert", [(0, converted)])):
            memory = max(result[1] for result in results)
            yield f"extra memory of {name}, {size} / largest tensor", memory, largest, "MB", 2
    with tempfile.TemporaryDirectory() as folder:
        yield from launch(measure_many_tensors, 2, args=(Path(folder),))[0]


if __name__ == "__main__":
    report(checkpoints)
