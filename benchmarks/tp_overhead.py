"""What tensor parallelism costs on any device: host time, waits, collectives, bytes and memory.

The times are those of one rank on torch's fake process group, whose collectives return at once,
with a model so narrow that its arithmetic does not count. The rest is counted on the simulated
device.
"""

import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
from activations import MIB, launch_simulated, simdevice
from report import Row, report
from tensor_parallel import PEERS, RANKS, by_torch, by_transformers, by_us, llama, token_ids, train
from torch.testing._internal.distributed.fake_pg import FakeStore

from backendmap.distributed import collectives

LAYERS, PROMPT = 32, 8
ROUNDS, TOKENS, STEPS = 15, 8, 2


def start_decoding(model: Any) -> Callable[[], object]:
    """Run a prompt, and return a function that decodes one more token."""
    ids, run = token_ids(1, PROMPT), torch.no_grad()(model.eval().__call__)
    output = run(ids)
    name = "cache" if "cache" in output else "past_key_values"  # Its name in older transformers.
    return partial(run, ids[:, :1], **{name: output[name]})


def start_training(model: Any, rows: int = 1, length: int = PROMPT) -> Callable[[], object]:
    """Run a forward and a backward pass, and return a function that runs them again."""
    (step := partial(train, model.train(), token_ids(rows, length)))()
    return step


def host_ms(
    start: Callable[[Any], Callable[[], object]], calls: int, models: dict[str, Any]
) -> dict[str, float]:
    """Return a call's median CPU time. The models take turns, each with a few calls in a row."""
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            call = start(model)
            for _ in range(calls):
                begin = time.process_time()
                call()
                times[name].append(time.process_time() - begin)
    return {name: 1e3 * statistics.median(own) for name, own in times.items()}


def host_time() -> Iterator[Row]:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    plain = llama(32, LAYERS)
    models = {name: way(copy.deepcopy(plain)) for name, way in {"ours": by_us, **PEERS}.items()}
    models["plain"] = plain
    # The collectives that ours calls on NCCL, in place of those that suit gloo.
    with patch.object(collectives, "is_accelerator_group", lambda _: True):
        step = host_ms(start_training, STEPS, models)
        models["transformers"] = by_transformers(plain, training=False)
        token = host_ms(start_decoding, TOKENS, models)
    dist.destroy_process_group()
    for job, ms, limits in (("token", token, (1.1, 0.5)), ("step", step, (None, None))):
        label, best = f"host time of a {job}", min(ms["torch"], ms["torch, whole vocabulary"])
        yield f"{label} / the plain model", ms["ours"], ms["plain"], "ms", limits[0]
        yield f"{label} / torch's DTensor", ms["ours"], best, "ms", limits[1]
        yield f"{label} / transformers", ms["ours"], ms["transformers"], "ms", None


def count(way: Callable[[Any], Any]) -> dict[str, Counter[str]]:
    """Return the device's counts in a third step, and in a decoded token."""
    model, found = way(llama(256, 4)), {}
    for job, start in (
        ("step", partial(start_training, rows=2, length=512)),
        ("token", start_decoding),
    ):
        (call := start(model))()
        simdevice.reset()
        call()
        found[job] = simdevice.counts()
    return found


def count_both() -> list[dict[str, Counter[str]]]:
    return [count(by_us), count(by_torch)]


def counts() -> Iterator[Row]:
    both = launch_simulated(count_both, RANKS)[0]
    for job, unit, size in (("token", "KiB", 1 << 10), ("step", "MiB", MIB)):
        ours, theirs = (each[job] for each in both)
        waits = (each["host_syncs"] + each["uploads"] for each in (ours, theirs))
        sent = (each["bytes_sent"] / size for each in (ours, theirs))
        label = f"in a {job} / torch's DTensor"
        yield f"waits for the device {label}", *waits, "", None
        yield f"collectives {label}", ours["collectives"], theirs["collectives"], "", None
        yield f"bytes sent {label}", *sent, unit, None
    yield f"peak memory {label}", ours["peak_bytes"] / MIB, theirs["peak_bytes"] / MIB, "MiB", None


if __name__ == "__main__":
    report(host_time, counts)
