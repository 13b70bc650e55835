"""A rank's peak memory while a model of transformers is loaded and exported, on 2 ranks.

It is the resident memory above that after the imports, with the pages of mapped files. On an
accelerator, what torch has allocated there is added. The files go to the folder that TMPDIR names.
"""

import gc
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from ranks import DEVICE, IS_SIMULATED, launch
from report import Row, report

import backendmap as bm
from backendmap import checkpoint
from backendmap._compat.malloc import trim_heap
from backendmap.integrations.transformers import from_pretrained
from backendmap.parallel import parallelize

RANKS, MIB = 2, 1 << 20
SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
LARGE = {"vocab_size": 31_616, "hidden_size": 1024, "intermediate_size": 4096}
LARGE = SMALL if IS_SIMULATED else LARGE | {"num_hidden_layers": 20}
CASES = [("hf", "dp"), ("hf", "tp"), ("bmt", "dp"), ("bmt", "tp")]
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


def resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_of(call: Callable[[], Any]) -> tuple[Any, float]:
    Path("/proc/self/clear_refs").write_text("5")
    if HAS_STATISTICS:
        torch.accelerator.reset_peak_memory_stats()
    result = call()
    on_device = torch.accelerator.max_memory_allocated() / MIB if HAS_STATISTICS else 0
    return result, resident("VmHWM") + on_device


def load_shards(folder: Path, backend: str, axis: str) -> Any:
    return from_pretrained(folder, backend, **{axis: RANKS})


def load_whole(folder: Path, backend: str, axis: str) -> Any:
    return parallelize(transformers.LlamaForCausalLM.from_pretrained(folder), **{axis: RANKS})


def save_streaming(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)


def save_whole(model: Any, folder: Path) -> None:
    state = bm.full_state_dict(model)
    if bm.rank() == 0:
        model.save_pretrained(folder, state_dict=state)


def measure(root: Path, backend: str, axis: str) -> list[float]:
    """Return our peaks of loading and of exporting, then the peer's. All include the shards."""
    peaks = []
    for load, save in ((load_shards, save_streaming), (load_whole, save_whole)):
        target = root / save.__name__
        # Much is imported on first use.
        save(load(root / "small", backend, axis), target)
        gc.collect()
        trim_heap()
        before = resident("VmRSS")
        model, loading = peak_of(partial(load, root / "large", backend, axis))
        peaks += [loading - before, peak_of(partial(save, model, target))[1] - before]
        del model
        bm.average(0)  # Rank 0 may still be writing.
    return peaks


def check_export(root: Path) -> None:
    source, exported = (checkpoint.read(root / name) for name in ("large", "save_streaming"))
    assert source.keys() == exported.keys()
    assert all(torch.equal(source[name], exported[name]) for name in source)


def memory() -> Iterator[Row]:
    os.environ["BACKENDMAP_SHARE_GPUS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        store(root / "small", SMALL)
        size, largest = store(root / "large", LARGE)
        limit = 1.2 * size / RANKS + largest
        # BMTrain's ranks cannot share a GPU.
        for backend, axis in CASES if DEVICE == "cpu" else CASES[:2]:
            options = {"tp_size": RANKS} if (backend, axis) == ("bmt", "tp") else {}
            found = launch(measure, RANKS, backend, args=(root, backend, axis), **options)
            check_export(root)
            peaks = [max(column) for column in zip(*found, strict=True)]
            for step, own, other in zip(("load", "export"), peaks[:2], peaks[2:], strict=True):
                label = f"{step}, `{backend}`, `{axis}={RANKS}`"
                yield f"{label} / the limit", own, limit, "MiB", 1
                yield f"{label} / the whole model on each rank", own, other, "MiB", 1


if __name__ == "__main__":
    report(memory)
