"""Ranking the layouts of Llama 3 70B on 1,024 ranks, beside a fixed budget.

The model is on the meta device. Each run has a fresh process, whose CPU time on one thread counts.
"""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from planning import SIZES
from report import Row, report
from transformers import LlamaConfig, LlamaForCausalLM

from backendmap.parallel import suggest

RANKS, ROWS, LENGTH = 1024, 256, 8192
RUNS, SECONDS = 3, 15


def measure_once() -> float:
    torch.set_num_threads(1)
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SIZES)).bfloat16()
    ids = torch.randint(SIZES["vocab_size"], (1, LENGTH))
    start = time.process_time()
    found = suggest(
        model,
        {"input_ids": ids, "labels": ids},
        RANKS,
        "80GB",
        global_batch_size=ROWS,
        device="cuda",
    )
    seconds = time.process_time() - start
    assert {"tp", "cp", "dp", "pp"} <= {name for each in found for name in each.options}
    return seconds


def suggestions() -> Iterator[Row]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = [pool.submit(measure_once).result() for _ in range(RUNS)]
    yield "`suggest`, time / budget", statistics.median(runs), SECONDS, "s", 1


if __name__ == "__main__":
    report(suggestions)
