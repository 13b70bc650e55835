"""The commands in docs/how-to/nodes.md, on two network namespaces joined by veth. Needs root."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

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


def documented(beginning):
    """Return the page's shell example that begins so."""
    page = (ROOT / "docs/how-to/nodes.md").read_text()
    (text,) = re.findall(rf"```bash\n({beginning}.*?)```", page, re.S)
    return text


def start(nodes, logs, **options):
    """Run the documented command on each node. Of two equal flags, the later counts."""
    text = documented("torchrun")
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


@pytest.fixture
def slurm(nodes, tmp_path_factory):
    """Start a cluster, which ends with `nodes`. Return a function that runs an `sbatch` command."""
    assert shutil.which("slurmd"), "These tests need Slurm: apt-get install slurm-wlm"
    folder = tmp_path_factory.mktemp("slurm")  # Short, since it holds sockets.
    config = Path(__file__).with_name("slurm.conf").read_text()
    (folder / "slurm.conf").write_text(config.format(folder=folder, cpus=os.cpu_count()))
    # Unused, it does nothing, whereas v2 asks the host's systemd for a scope.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "hosts").write_text("127.0.0.1 localhost\n{} node0\n{} node1\n".format(*ADDRESSES))
    (folder / "examples").symlink_to(ROOT / "examples")
    script = documented("#!/bin/bash").replace("--nodes=4", "--nodes=2")
    script = script.replace("#SBATCH --gpus-per-node=8\n", "")
    (folder / "job.sbatch").write_text(script.replace("--nproc-per-node 8", "--nproc-per-node 2"))
    settings = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SLURM_CONF": str(folder / "slurm.conf"),
        "SBATCH_WAIT": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }

    def run_on(number, *command):
        enter = ["ip", "netns", "exec", nodes[number], "unshare", "--mount", "--uts", "sh", "-ec"]
        script = f'hostname node{number}; mount --bind hosts /etc/hosts; exec "$@"'
        words = [*enter, script, "sh", *command]
        code = subprocess.call(words, cwd=folder, env=settings, timeout=300)
        assert code == 0, "".join(log.read_text() for log in folder.glob("*.out"))

    def submit(*command):
        run_on(0, *command)
        return (folder / "slurm-1.out").read_text()

    run_on(0, "mungekey", "--keyfile=key")
    files = {f"{name}-file": folder / name for name in ("key", "pid", "seed", "log")}
    # Without --force it refuses a folder that only root can enter.
    run_on(0, "munged", "--force", *flags({**files, "socket": folder / "munge"}))
    run_on(0, "slurmctld")
    run_on(0, "slurmd")
    run_on(1, "slurmd")
    return submit


def test_a_slurm_job_gives_the_losses_of_one_process(slurm, job, alone):
    output = slurm(*shlex.split(documented("sbatch")), *flags({**job, "tp": 2, "cp": 2, "dp": 1}))
    assert len(alone) == 3
    assert losses(output) == pytest.approx(alone, rel=1e-5)


def test_a_slurm_node_has_consecutive_ranks_and_each_may_use_all_its_cpus(slurm):
    report = "echo rank $RANK on $(hostname) has $(env -u OMP_NUM_THREADS nproc)"
    output = slurm("sbatch", "job.sbatch", "--no-python", "sh", "-c", report)
    assert sorted(re.findall("rank .* has .*", output)) == [
        f"rank {rank} on node{rank // 2} has {os.cpu_count()}" for rank in range(4)
    ]
