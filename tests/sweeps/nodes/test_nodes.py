"""The command in docs/scaling.md, on two network namespaces joined by veth. Needs root."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tests.support import models
from tests.support.processes import ROOT, run

ADDRESSES = "10.213.0.1", "10.213.0.2"
TIMEOUT = 30


def ip(*arguments):
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, f"These tests need root and iproute2: {done.stderr}"
    return done.stdout


def kill_all_in(node):
    for pid in ip("netns", "pids", node).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@pytest.fixture
def nodes():
    made = []
    try:
        for number in range(2):
            ip("netns", "add", name := f"backendmap-{os.getpid()}-{number}")
            made.append(name)
        ip(
            "-n",
            made[0],
            *["link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns"],
            made[1],
        )
        for name, address in zip(made, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield made
    finally:
        for name in made:
            kill_all_in(name)
            ip("netns", "delete", name)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    models.transformer("llama").save_pretrained(folder)
    return {"model": folder, "length": 37, "batch": 2, "lr": 0.01}


def flags(options):
    return [str(word) for name, value in options.items() for word in (f"--{name}", value)]


def start(nodes, logs, **options):
    """Run the documented command on each node. Of two equal flags, the later counts."""
    (text,) = re.findall(r"```bash\n(torchrun.*?)```", (ROOT / "docs/scaling.md").read_text(), re.S)
    started = []
    for number, node in enumerate(nodes):
        line = text.replace("\\\n", "").replace("$NODE", str(number))
        words = shlex.split(line.replace("$FIRST_NODE", ADDRESSES[0]))[1:]
        at = words.index("examples/long_context.py")
        command = [
            *("ip", "netns", "exec", node, sys.executable, "-m", "torch.distributed.run"),
            *(*words[:at], *flags({"nnodes": 2, "nproc-per-node": 2})),
            *(*words[at:], *flags({**options, "timeout": TIMEOUT})),
        ]
        with (logs / str(number)).open("w") as log:
            settings = {**os.environ, "GLOO_SOCKET_IFNAME": "wire", "CUDA_VISIBLE_DEVICES": ""}
            started.append(
                subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=settings)
            )
    return started


def losses(text):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", text)]


@pytest.fixture(scope="module")
def alone(job):
    return losses(run(ROOT / "examples/long_context.py", *flags(job)).stdout)


@pytest.mark.parametrize(("tp", "cp", "dp"), [(2, 2, 1), (1, 2, 2), (1, 4, 1)])
def test_two_nodes_give_the_losses_of_one_process(nodes, job, alone, tmp_path, tp, cp, dp):
    codes = [each.wait(300) for each in start(nodes, tmp_path, **job, tp=tp, cp=cp, dp=dp)]
    assert codes == [0, 0], (tmp_path / "0").read_text() + (tmp_path / "1").read_text()
    assert len(alone) == 3
    assert losses((tmp_path / "0").read_text()) == pytest.approx(alone, rel=1e-5)
    statistics = ip("-n", nodes[1], "-s", "link", "show", "wire").splitlines()
    received = next(statistics[at + 1] for at, line in enumerate(statistics) if "RX" in line)
    assert int(received.split()[0]) > 100_000


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("silently", [False, True], ids=["killed", "unplugged"])
def test_when_a_node_is_lost_the_other_says_so_in_time(nodes, job, tmp_path, victim, silently):
    started = start(nodes, tmp_path, **job, tp=2, cp=2, dp=1, steps=10**6)
    deadline = time.monotonic() + 200
    while len(losses((tmp_path / "0").read_text())) < 2:
        assert time.monotonic() < deadline and started[0].poll() is None  # noqa: PT018
        time.sleep(0.2)
    if silently:
        ip("-n", nodes[victim], "link", "set", "wire", "down")
    kill_all_in(nodes[victim])
    # A silence takes the timeout to tell from work, and the processes take a moment to end.
    assert started[1 - victim].wait(TIMEOUT + 15 if silently else TIMEOUT) != 0
    assert "This rank lost contact with another" in (tmp_path / str(1 - victim)).read_text()
