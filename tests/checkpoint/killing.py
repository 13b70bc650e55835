"""Saves on two ranks over and over, and kills one of them at each of its calls to the system.

The ranks are forked from this process, because starting them anew would take minutes.
"""

import json
import os
import signal
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from backendmap import checkpoint

CALLS = {"open", "write", "flush", "fsync", "replace", "unlink", "mkdir", "close", "flock"}


def model_of(number):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(4)))
    for weight in model.parameters():
        weight.data.fill_(number)
    return model


def rank_of(rank, root, number, last):
    store = dist.FileStore(str(root / f"store{number}"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 60))
    model, seen = model_of(number), []

    def count(frame, event, function):
        is_call = event in ("c_call", "c_return") and function.__name__ in CALLS
        if is_call and function.__qualname__ != "str.replace":
            seen.append(function.__name__ if event == "c_call" else None)
            if len(seen) == last:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)
    checkpoint.save(root / "saved", model, extra=number)
    sys.setprofile(None)
    (root / f"calls{rank}").write_text(json.dumps(seen))


def save(root, number, victim=None, last=None):
    """Return whether a rank was killed."""
    children = []
    for rank in range(2):
        if not (child := os.fork()):
            try:
                rank_of(rank, root, number, last if rank == victim else None)
            except BaseException:
                if victim is None or "lost contact" not in traceback.format_exc():
                    traceback.print_exc()
            os._exit(0)
        children.append(child)
    return any([os.WIFSIGNALED(os.waitpid(child, 0)[1]) for child in children])  # noqa: C419


def number_in(folder):
    weights = checkpoint.read(folder)
    assert len(weights) == 4
    assert all((weight == weights.extra).all() for weight in weights.values())
    return weights.extra


def main(root):
    torch.set_num_threads(1)
    checkpoint.save(root / "saved", model_of(0), extra=0)
    for number in (1, 2):
        save(root, number)
    calls = [json.loads((root / f"calls{rank}").read_text()) for rank in range(2)]
    outcomes = []
    for victim in range(2):
        for last in range(1, len(calls[victim]) + 1):
            earlier, number = number_in(root / "saved"), number + 2
            assert save(root, number, victim, last)
            assert number_in(root / "saved") in (earlier, number)
            outcomes.append(number_in(root / "saved") == number)
            # The next save clears up after it, and so starts each round alike.
            save(root, number + 1)
            assert len(os.listdir(root / "saved")) == 3
    print(json.dumps({"calls": calls[0], "outcomes": outcomes}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
