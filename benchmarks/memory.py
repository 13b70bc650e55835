"""A rank's peak memory while a model of transformers is loaded and exported, on 2 ranks.

It is the private resident memory above that after the imports, sampled each millisecond. Pages of
mapped files do not count: the ranks share them, and the kernel may drop them. On an accelerator,
what torch has allocated there is added. The files go to the folder that TMPDIR names.
"""

import gc
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from ranks import DEVICE, IS_SIMULATED, launch, most_ranks
from report import Row, report

import backendmap as bm
from backendmap import checkpoint
from backendmap._compat.malloc import trim_heap
from backendmap.integrations.transformers import from_pretrained

RANKS, MIB = 2, 1 << 20
SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
LARGE = {"vocab_size": 31_616, "hidden_size": 1024, "intermediate_size": 4096}
LARGE = SMALL if IS_SIMULATED else LARGE | {"num_hidden_layers": 20}
AXES = ("dp", "tp")
HAS_STATISTICS = DEVICE != "cpu" and not IS_SIMULATED


def store(folder: Path, sizes: dict[str, int]) -> tuple[float, float]:
    """Save a Llama in float32. Return its size and that of its largest tensor, in MiB."""
    config = transformers.LlamaConfig(**sizes, num_attention_heads=8)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().uniform_(-0.02, 0.02)
    model.save_pretrained(folder)
    sizes_in_mib = [parameter.nbytes / MIB for parameter in model.parameters()]
    return sum(sizes_in_mib), max(sizes_in_mib)


def private_memory() -> float:
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_of(call: Callable[[], Any]) -> tuple[Any, float]:
    samples, is_done = [private_memory()], threading.Event()

    def sample() -> None:
        while not is_done.wait(0.001):
            samples.append(private_memory())

    if HAS_STATISTICS:
        torch.accelerator.reset_peak_memory_stats()
    (sampler := threading.Thread(target=sample, daemon=True)).start()
    result = call()
    is_done.set()
    sampler.join()
    on_device = torch.accelerator.max_memory_allocated() / MIB if HAS_STATISTICS else 0
    return result, max(*samples, private_memory()) + on_device


def load_ours(backend: str, axis: str, folder: Path) -> Any:
    return from_pretrained(folder, backend, **{axis: RANKS})


def load_peer(axis: str, folder: Path) -> Any:
    sizes = {"fsdp_size" if axis == "dp" else "tp_size": RANKS}
    config = transformers.distributed.DistributedConfig(**sizes)
    model = transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=config)
    # A shard may still be a view of the mapped file, which the first step would copy.
    for parameter in model.parameters():
        parameter.detach().mul_(1)
    return model


def save(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)


def save_and_consolidate(model: Any, folder: Path) -> None:
    """transformers' other way to a folder of full tensors, which gathers nothing."""
    from transformers.distributed.checkpoint import consolidate_distributed_checkpoint

    model.save_pretrained(folder / "shards", distributed_checkpoint=True)
    if bm.rank() == 0:
        consolidate_distributed_checkpoint(folder / "shards", folder)


def measure(
    root: Path, load: Callable[[Path], Any], *exports: Callable[[Any, Path], None]
) -> list[float]:
    """Return the peaks of loading and of each export. All include the shards."""
    # Much is imported on first use.
    for export in exports:
        export(load(root / "small"), root / f"small-{export.__name__}")
    gc.collect()
    trim_heap()
    before = private_memory()
    model, *peaks = peak_of(partial(load, root / "large"))
    for export in exports:
        peaks.append(peak_of(partial(export, model, root / export.__name__))[1])
        bm.average(0)  # Rank 0 may still be writing.
        trim_heap()
    return [peak - before for peak in peaks]


def highest_peaks(backend: str, *args: Any, **options: Any) -> list[float]:
    found = launch(measure, RANKS, backend, args=args, **options)
    return [max(column) for column in zip(*found, strict=True)]


def check_export(root: Path) -> None:
    source, exported = (checkpoint.read(root / name) for name in ("large", "save"))
    assert source.keys() == exported.keys()
    assert all(torch.equal(source[name], exported[name]) for name in source)


def memory() -> Iterator[Row]:
    os.environ["BACKENDMAP_SHARE_GPUS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        store(root / "small", SMALL)
        size, largest = store(root / "large", LARGE)
        limit = 1.2 * size / RANKS + largest
        ours = {}
        # The GPU kit builds BMTrain only for the parts that are named after it.
        for backend, axis in product(("hf", "bmt") if DEVICE == "cpu" else ("hf",), AXES):
            options = {"tp_size": RANKS} if (backend, axis) == ("bmt", "tp") else {}
            load = partial(load_ours, backend, axis)
            ours[backend, axis] = highest_peaks(backend, root, load, save, **options)
            check_export(root)
        has_peer = most_ranks(RANKS) == RANKS and not IS_SIMULATED
        for axis in AXES if has_peer else ():
            loading, *exports = highest_peaks(
                "hf", root, partial(load_peer, axis), save_and_consolidate, save
            )
            own = ours["hf", axis]
            yield f"load, `{axis}={RANKS}` / transformers", own[0], loading, "MiB", None
            yield f"export, `{axis}={RANKS}` / transformers", own[1], min(exports), "MiB", None
        if not has_peer:
            print("Not measured: transformers' own sharding, which needs a device for each rank.")
        for backend in dict.fromkeys(name for name, _ in ours):
            peak = max(max(ours[backend, axis]) for axis in AXES)
            yield f"the highest peak on `{backend}` / the limit", peak, limit, "MiB", 1


if __name__ == "__main__":
    report(memory)
