"""Timing collective calls side by side."""

import statistics
import time
from collections.abc import Callable

import torch

import backendmap as bm


def median_seconds(calls: list[Callable[[], object]], runs: int) -> list[float]:
    """Time the calls in turns. A run lasts as long as its slowest rank."""
    times = torch.zeros(runs + 3, len(calls), dtype=torch.float64)
    for run in range(len(times)):
        for which in sorted(range(len(calls)), reverse=run % 2 == 1):
            torch.distributed.barrier()
            start = time.perf_counter()
            calls[which]()
            if bm.device().type == "cuda":
                torch.cuda.synchronize()
            times[run, which] = time.perf_counter() - start
    times = times.to(bm.device())
    torch.distributed.all_reduce(times, torch.distributed.ReduceOp.MAX)
    return [statistics.median(column.tolist()) for column in times[3:].T]
