"""Checkpoints beside torch.distributed.checkpoint, on the same DTensors and real processes.

The files go to the folder that TMPDIR names. Both sides sync their files and their folder.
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

import backendmap as bm
from backendmap import checkpoint
from backendmap.checkpoint import reading
from backendmap.checkpoint.formats import convert
from backendmap.checkpoint.io.reader import as_memoryview
from backendmap.layout import device_mesh

# Width and number of pairs of linears, each pair four times as wide inside.
SIZES = {"100 MB": (512, 12), "1 GB": (1024, 30)}
COUNTS, RUNS = (400, 4_000), 11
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


def save_with_torch(folder: Path, model: nn.Module) -> None:
    dcp.save(model.state_dict(), storage_writer=dcp.FileSystemWriter(folder, sync_files=True))
    sync(folder)


def load_with_torch(folder: Path, model: nn.Module) -> None:
    dcp.load(model.state_dict(), checkpoint_id=folder)


def write_raw(folder: Path, model: nn.Module) -> None:
    folder.mkdir(exist_ok=True)
    with (folder / str(bm.rank())).open("wb") as file:
        for parameter in model.parameters():
            file.write(as_memoryview(values := parameter.to_local().detach().cpu()))
            del values
        file.flush()
        os.fsync(file.fileno())
    sync(folder)


def time_calls(
    calls: list[Callable[[Path, nn.Module], object]],
    model: nn.Module,
    folders: list[Path],
    *,
    fresh: bool,
) -> list[float]:
    """Return each call's median in ms. They take turns, and the slowest rank counts."""
    times = torch.zeros(RUNS + 1, len(calls))
    for run in range(len(times)):
        for which in ((run + shift) % len(calls) for shift in range(len(calls))):
            if fresh and bm.rank() == 0:
                shutil.rmtree(folders[which], ignore_errors=True)
                os.sync()
            dist.barrier()
            start = time.perf_counter()
            calls[which](folders[which], model)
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


def measure_save(root: Path, size: str) -> tuple[list[float], float]:
    model = shard_by_rows(*SIZES[size])
    folders = [root / name for name in ("ours", "torch", "plain")]
    times = time_calls([checkpoint.save, save_with_torch, write_raw], model, folders, fresh=True)
    return times, extra_megabytes(lambda: checkpoint.save(folders[0], model))


def measure_load(root: Path, size: str) -> tuple[list[float], float]:
    model = shard_by_rows_and_columns(*SIZES[size])
    folders = [root / "ours", root / "torch"]
    unchecked = partial(checkpoint.load, checksums=False)
    load_with_torch(folders[1], model)
    expected = [parameter.to_local().detach().clone() for parameter in model.parameters()]

    def copy_in_memory(*_: object) -> None:
        for parameter, values in zip(model.parameters(), expected, strict=True):
            parameter.to_local().detach().copy_(values)

    calls = [checkpoint.load, load_with_torch, unchecked, copy_in_memory]
    times = time_calls(calls, model, folders + folders[:1] * 2, fresh=False)
    for parameter in model.parameters():
        parameter.to_local().detach().zero_()
    memory = extra_megabytes(lambda: checkpoint.load(folders[0], model))
    assert all(map(torch.equal, expected, (p.to_local() for p in model.parameters())))
    return times, memory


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


def measure_many_tensors(root: Path) -> list[list[float]]:
    found = []
    for count in COUNTS:
        model, folders = shard_by_rows(4, count // 4), [root / "many"]
        saved = time_calls([checkpoint.save], model, folders, fresh=True)
        loaded = time_calls([checkpoint.load], model, folders, fresh=False)
        found.append([1e3 * ms / count for ms in (*saved, *loaded)])
    return found


def checkpoints() -> Iterator[Row]:
    os.environ["BACKENDMAP_SHARE_GPUS"] = "1"
    rates = []
    for size, (width, pairs) in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            saves, loads = (
                launch(job, 2, args=(root, size)) for job in (measure_save, measure_load)
            )
            (converted,) = launch(measure_convert, 1, device="cpu", args=(root,))
        (save, torch_save, plain), (load, torch_load, unchecked, floor) = saves[0][0], loads[0][0]
        yield f"resharding load, {size} / torch", load, torch_load, "ms", 0.333
        yield f"the same with `checksums=False`, {size} / torch", unchecked, torch_load, "ms", 0.333
        yield f"a bare copy from memory, {size} / torch", floor, torch_load, "ms", 0.333
        yield f"save, {size} / torch", save, torch_save, "ms", 1
        yield f"save, {size} / plain write and sync", save, plain, "ms", 1.15
        largest = 16 * width**2 / 1e6
        for name, results in (("save", saves), ("load", loads), ("convert", [(0, converted)])):
            memory = max(result[1] for result in results)
            yield f"extra memory of {name}, {size} / largest tensor", memory, largest, "MB", 2
        rates.append([1e3 * ms / (2 * pairs * largest) for ms in (save, load)])
    with tempfile.TemporaryDirectory() as folder:
        few, many = launch(measure_many_tensors, 2, args=(Path(folder),))[0]
    (small, large), (low, high) = SIZES, COUNTS
    for at, name in enumerate(("save", "load")):
        yield f"{name}, a MB of {large} / of {small}", rates[1][at], rates[0][at], "µs", 1.5
        yield f"{name}, a tensor of {high:,} / of {low}", many[at], few[at], "µs", 1.5


if __name__ == "__main__":
    report(checkpoints)
