"""`estimate` beside the peak that the simulated device counts in real training steps.

The peak is that of the fullest rank in the second step, when the optimizer has its state. The
device counts each byte that a tensor holds, so the figures do not depend on the machine.
On CUDA the models are larger, and the peak is that of torch's allocator.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from ranks import DEVICE
from report import Row, report

import backendmap as bm
from backendmap.parallel import estimate

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))

from tests.support import accelerator, peaks  # noqa: E402

MB, LOWEST, HIGHEST = 1e6, 0.95, 1.1


def count(pairs: list[peaks.Pair], device: str) -> dict[str, dict[str, float]]:
    """Return the counts of each pair's fullest rank."""
    found = {}
    for ranks in sorted({pair.ranks for pair in pairs}):
        own = [pair for pair in pairs if pair.ranks == ranks]
        by_rank = bm.launch(peaks.train_each, ranks, args=(own,), device=device)
        for pair, *counts in zip(own, *by_rank, strict=True):
            found[str(pair)] = max(counts, key=lambda each: each["peak_bytes"])
    return found


def compare(pairs: list[peaks.Pair], device: str, prefix: str = "") -> Iterator[Row]:
    counted, sizes = count(pairs, device), []
    for pair in pairs:
        with torch.device("meta" if device == "cuda" else "cpu"):
            model = peaks.build(pair.model)
        found = estimate(model, peaks.make_batch(pair.shape), **pair.options)
        sizes.append((found.peak_bytes / MB, counted[str(pair)]["peak_bytes"] / MB))
        yield f"{prefix}{pair} / counted", *sizes[-1], "MB", HIGHEST
        if device == "cuda" and pair.ranks == 1:
            times = 1e3 * found.step_seconds, 1e3 * counted[str(pair)]["seconds"]
            yield "its `step_seconds` / measured", *times, "ms", None
    low, peak = min(sizes, key=lambda both: both[0] / both[1])
    yield f"{prefix}the peak / its estimate, where that is lowest", peak, low, "MB", 1 / LOWEST


def estimates() -> Iterator[Row]:
    if DEVICE == "cuda":
        os.environ["BACKENDMAP_SHARE_GPUS"] = "1"
        yield from compare(peaks.ON_CUDA, DEVICE)
        return
    # Each new process gets the device from the tests' start-up file.
    paths = [str(ROOT / "tests/support/startup"), os.environ.get("PYTHONPATH", "")]
    os.environ.update({"PYTHONPATH": os.pathsep.join(paths), accelerator.VARIABLE: "sim"})
    accelerator.add_simulated_device()
    yield from compare(peaks.PAIRS, "sim")
    yield from compare(peaks.HELD_OUT, "sim", "held out: ")


if __name__ == "__main__":
    report(estimates)
