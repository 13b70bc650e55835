"""The device that the benchmarks run on, and their ranks on it."""

import os
from functools import partial

import torch

import backendmap as bm
from backendmap.distributed import accelerator

# Names a type of device. The default is this machine's accelerator.
VARIABLE = "BENCHMARK_DEVICE"
DEVICE = os.environ.get(VARIABLE) or accelerator.accelerator_type() or "cpu"
# The tests' simulated device shows only that a benchmark runs, so it gets small sizes.
IS_SIMULATED = DEVICE == "sim"
DTYPE = torch.float32 if DEVICE == "cpu" else torch.bfloat16

launch = partial(bm.launch, device=DEVICE)


def most_ranks(wanted: int) -> int:
    """Ranks that shared a device would time their turns on it."""
    return wanted if DEVICE == "cpu" else min(wanted, accelerator.device_count(DEVICE))


def can_time(ranks: int) -> bool:
    if most_ranks(ranks) < ranks:
        print(f"Not measured: times on {ranks} ranks, which need {ranks} devices.", flush=True)
    return most_ranks(ranks) == ranks


def synchronize() -> None:
    if DEVICE != "cpu":
        torch.accelerator.synchronize()
