"""Starts pairs of ranks by hand, so that rank 0 hosts the store, and kills or freezes one of each.

The ranks are forked from this process, and all survivors wait for their timeouts together.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.checkpoint import checksums
from backendmap.distributed.exec_order import ShardedUnit
from backendmap.layout import device_mesh
from backendmap.parallel import parallelize

TIMEOUT = 5
CALLS = {}


def call(function):
    """Register a program. All ranks run it, and the victim is lost where it calls `lose`."""
    CALLS[function.__name__] = function
    return function


def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.GELU(), nn.Linear(5, 3))


def lose_in(owner, name, lose):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (lose(), function(*args, **kwargs))[1])


@call
def init(start, lose):
    if os.environ["RANK"] == os.environ["VICTIM"] == "0":
        port = int(os.environ["MASTER_PORT"])
        _store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    lose()
    start()


@call
def connect(start, lose):
    """The store is up, and the first group is not."""
    lose_in(dist, "PrefixStore", lose)
    start()


@call
def save(start, lose):
    start()
    lose()
    checkpoint.save("run", mlp())


@call
def load(start, lose):
    start()
    checkpoint.save("run", mlp())
    lose()
    checkpoint.load("run", mlp())


@call
def save_in_background(start, lose):
    start()
    lose_in(checksums, "write_data_file", lose)
    checkpoint.save("run", mlp(), asynchronous=True).result()


@call
def save_again(start, lose):
    """The second save waits for the first, and must not wait for the lost rank once more."""
    start()
    lose_in(checksums, "write_data_file", lose)
    checkpoint.save("run", mlp(), asynchronous=True)
    checkpoint.save("run", mlp())


@call
def save_adapter(start, lose):
    start()
    model = adapters.add_lora(parallelize(mlp(), dp=2), r=1)
    lose()
    adapters.save(model, "adapter")


@call
def dp_reduce(start, lose):
    """The ranks have agreed on a reduction, and the framework is about to run it."""
    start()
    loss = parallelize(mlp(), dp=2)(torch.ones(3)).sum()
    request = ShardedUnit.request_reduce
    ShardedUnit.request_reduce = lambda *args: (request(*args), lose())[0]
    loss.backward()


@call
def form_group(start, lose):
    start()
    lose()
    importlib.import_module("backendmap.distributed.device_mesh").async_cpu_group()


@call
def form_backend_groups(start, lose):
    start()
    if dist.is_initialized():
        lose_in(dist.device_mesh, "new_group", lose)
        bm.torch_mesh(device_mesh((2, 1)))
        # A group of one rank needs only the store.
        bm.average(0)
    else:
        lose_in(sys.modules["bmtrain"].nccl, "commInitRank", lose)
        parallelize(mlp(), dp=2)


@call
def shard(start, lose):
    start()
    lose()
    parallelize(mlp(), dp=2)


@call
def read(start, lose):
    start()
    model = parallelize(mlp(), dp=2)
    lose()
    bm.full_state_dict(model)


@call
def make_optimizer(start, lose):
    start()
    lose()
    bm.optimizer(mlp(), torch.optim.SGD)


def train(start, lose, *, before, **sizes):
    start()
    model = parallelize(mlp(), **sizes)
    optimizer = bm.optimizer(model, torch.optim.SGD)
    if before == "forward":
        lose()
    loss = model(torch.ones(2, 3)).sum()
    if before == "backward":
        lose()
    loss.backward()
    optimizer.step()


CALLS["dp_forward"] = partial(train, before="forward", dp=2)
CALLS["dp_backward"] = partial(train, before="backward", dp=2)
CALLS["tp_forward"] = partial(train, before="forward", tp=2, plan={"0": "head"}, check_inputs=False)


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.01)


def run_rank(backend, case, rank, port):
    name, victim, how = case.split("-")
    os.chdir(case)
    os.dup2(os.open(f"errors{rank}", os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", VICTIM=victim, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))

    def lose():
        if rank == int(victim):
            wait_for("ready")
            os.kill(os.getpid(), getattr(signal, how))
        Path("ready").touch()
        wait_for("lost")

    try:
        CALLS[name](partial(bm.init, backend, "cpu", timeout=TIMEOUT), lose)
    finally:
        Path("ready").touch()
        Path("raised").touch()


def main(backend, cases):
    """Print each survivor's exit code, and its seconds from the loss to the error."""
    bm.distributed.state.get_runtime(backend)
    if backend == "bmt":
        importlib.import_module("model_center.layer")
    gc.freeze()
    pairs = {}
    for case in cases:
        os.mkdir(case)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        ranks = []
        for rank in range(2):
            if not (child := os.fork()):
                return run_rank(backend, case, rank, port)
            ranks.append(child)
        victim = ranks.pop(int(case.split("-")[1]))
        os.waitid(os.P_PID, victim, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        Path(case, "lost").touch()
        pairs[case] = victim, ranks[0]
    deadline, report = time.monotonic() + 5 * TIMEOUT, {}
    for case, (victim, survivor) in pairs.items():
        while not (ended := os.waitid(os.P_PID, survivor, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        for process in (survivor, victim):
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)
        raised, lost = Path(case, "raised"), Path(case, "lost")
        seconds = raised.stat().st_mtime - lost.stat().st_mtime if raised.exists() else None
        report[case] = ended and ended.si_status, seconds
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
