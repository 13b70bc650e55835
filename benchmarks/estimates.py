"""`estimate` beside the peak that the simulated device counts in real training steps.

The peak is that of the fullest rank in the second step, when the optimizer has its state. The
device counts each byte that a tensor holds, so the figures do not depend on the machine.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from report import Row, report

import backendmap as bm
from backendmap.parallel import estimate

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))

from tests.support import accelerator, peaks  # noqa: E402

MB, LOWEST, HIGHEST = 1e6, 0.95, 1.1


def count_peaks(pairs: list[peaks.Pair]) -> dict[str, int]:
    found = {}
    for ranks in sorted({pair.ranks for pair in pairs}):
        own = [pair for pair in pairs if pair.ranks == ranks]
        by_rank = bm.launch(peaks.train_each, ranks, args=(own,), device="sim")
        for pair, *counts in zip(own, *by_rank, strict=True):
            found[str(pair)] = max(each["peak_bytes"] for each in counts)
    return found


def estimates() -> Iterator[Row]:
    # Each new process gets the device from the tests' start-up file.
    paths = [str(ROOT / "tests/support/startup"), os.environ.get("PYTHONPATH", "")]
    os.environ.update({"PYTHONPATH": os.pathsep.join(paths), accelerator.VARIABLE: "sim"})
    accelerator.add_simulated_device()
    counted = count_peaks([*peaks.PAIRS, *peaks.HELD_OUT])
    for prefix, pairs in (("", peaks.PAIRS), ("held out: ", peaks.HELD_OUT)):
        sizes = []
        for pair in pairs:
            model, batch = peaks.build(pair.model), peaks.make_batch(pair.shape)
            found = estimate(model, batch, **pair.options).peak_bytes
            sizes.append((found / MB, counted[str(pair)] / MB))
            yield f"{prefix}{pair} / counted", *sizes[-1], "MB", HIGHEST
        low, peak = min(sizes, key=lambda both: both[0] / both[1])
        yield f"{prefix}the peak / its estimate, where that is lowest", peak, low, "MB", 1 / LOWEST


if __name__ == "__main__":
    report(estimates)
