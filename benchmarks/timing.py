"""Timing collective calls side by side."""

import statistics
import time
from collections.abc import Callable

import torch

import backendmap as bm
from backendmap.distributed import state


def can_time(ranks: int) -> bool:
    """Not on too few GPUs: ranks that share one would time their turns on it."""
    return not 0 < torch.cuda.device_count() < ranks


def median_seconds(calls: list[Callable[[], object]], runs: int) -> list[float]:
    return [statistics.median(own) for own in seconds(calls, runs)]


def seconds(calls: list[Callable[[], object]], runs: int) -> list[list[float]]:
    """Time the calls in turns. A run lasts as long as its slowest rank."""
    world, times = state.world(), torch.zeros(runs + 3, len(calls), dtype=torch.float64)
    assert world is not None
    for run in range(len(times)):
        for which in sorted(range(len(calls)), reverse=run % 2 == 1):
            world.all_reduce(barrier := torch.zeros(1, device=bm.device()))
            barrier.item()
            start = time.perf_counter()
            calls[which]()
            if bm.device().type == "cuda":
                torch.cuda.synchronize()
            times[run, which] = time.perf_counter() - start
    world.all_reduce(times := times.to(bm.device()), "max")
    return times[3:].T.tolist()
