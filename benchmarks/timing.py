"""Timing collective calls side by side."""

import statistics
import time
from collections.abc import Callable

import torch
from ranks import IS_SIMULATED, synchronize

import backendmap as bm
from backendmap.distributed import state


def median_seconds(calls: list[Callable[[], object]], runs: int) -> list[float]:
    return [statistics.median(own) for own in seconds(calls, runs)]


def seconds(
    calls: list[Callable[[], object]], runs: int, clock: Callable[[], float] = time.perf_counter
) -> list[list[float]]:
    """Time the calls in turns. A run lasts as long as its slowest rank."""
    warm_ups, runs = (0, 1) if IS_SIMULATED else (3, runs)
    world, times = state.world(), torch.zeros(warm_ups + runs, len(calls))
    assert world is not None
    for run in range(len(times)):
        for which in sorted(range(len(calls)), reverse=run % 2 == 1):
            world.all_reduce(barrier := torch.zeros(1, device=bm.device()))
            barrier.item()
            start = clock()
            calls[which]()
            synchronize()
            times[run, which] = clock() - start
    world.all_reduce(times := times.to(bm.device()), "max")
    return times[warm_ups:].T.tolist()
