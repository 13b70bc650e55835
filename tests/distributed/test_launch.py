import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import backendmap as bm
from tests.support.processes import python, run

pytestmark = pytest.mark.own_launcher


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_gone(folder, count):
    pids = [int(path.name) for path in folder.iterdir() if path.name.isdigit()]
    assert len(pids) == count
    deadline = time.monotonic() + 20
    while any(map(running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def add_rank(tensor):
    return bm.world_size(), tensor.add_(bm.rank())


def test_results_come_by_rank_and_arguments_are_not_shared():
    given = torch.zeros(100_000)
    results = bm.launch(add_rank, 3, device="cpu", args=(given,))
    assert [(size, tensor.unique().tolist()) for size, tensor in results] == [
        (3, [0]),
        (3, [1]),
        (3, [2]),
    ]
    assert not given.any()


def misbehave(folder, how):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"])
    for pid in (os.getpid(), child.pid):
        (folder / str(pid)).touch()
    bm.average(0)
    if bm.rank() == 0:
        time.sleep(900) if how == "raise" else bm.average(0)
    elif how == "raise":
        raise ZeroDivisionError("from the second rank")
    elif how == "exit":
        os._exit(7)
    elif how != "return":
        os.kill(os.getpid(), getattr(signal, how))


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "Rank 1 of 2 raised.*in misbehave.*ZeroDivisionError: from the second rank"),
        ("exit", "Rank 1 of 2 died with exit code 7"),
        ("SIGKILL", "Rank 1 of 2 died.*SIGKILL"),
        ("SIGABRT", "Rank 1 of 2 died.*SIGABRT.*in misbehave"),
        ("return", "Rank 0 of 2 raised.*Rank 1 had already returned"),
    ],
)
def test_a_failing_rank_is_named_and_nothing_is_left_running(tmp_path, how, message):
    with pytest.raises(bm.LaunchError, match=f"(?s){message}"):
        bm.launch(misbehave, 2, device="cpu", args=(tmp_path, how))
    assert_gone(tmp_path, 4)


def test_the_ranks_end_when_the_launcher_is_killed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, time, backendmap as bm\n"
        "def work():\n"
        "    open(str(os.getpid()), 'w').close()\n"
        "    bm.average(0)\n"
        "    if bm.rank() == 0:\n"
        "        os.kill(os.getppid(), 9)\n"
        "    time.sleep(900)\n"
        "if __name__ == '__main__':\n"
        "    bm.launch(work, 2, device='cpu')\n"
    )
    assert run(script, cwd=tmp_path, check=False).returncode == -9
    assert_gone(tmp_path, 2)


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    (tmp_path / "script.py").write_text("import backendmap as bm\nbm.launch(bm.rank, 1)\n")
    assert "Put the call under `if __name__" in run(tmp_path / "script.py", check=False).stderr


def test_a_function_without_a_file_is_refused():
    done = run("-c", "import backendmap as bm\ndef f(): ...\nbm.launch(f, 1)", check=False)
    assert "which has no file" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": lambda: 1}, TypeError, "top level of a module"),
        ({"world_size": 0}, ValueError, "1 or more"),
        ({"backend": "hff"}, ValueError, "Did you mean 'hf'"),
        ({"device": "cuda:1"}, ValueError, "CUDA_VISIBLE_DEVICES"),
        ({"device": "cuda", "world_size": 999}, RuntimeError, "each of 999 ranks"),
        ({"args": "text"}, TypeError, "tuple"),
        ({"timeout": 0}, ValueError, "positive number"),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_starts(arguments, error, message):
    with pytest.raises(error, match=message):
        bm.launch(**{"fn": bm.rank, "world_size": 1, **arguments})


def test_init_works_in_a_lone_process():
    code = """
        import backendmap as bm, torch
        bm.init("hf", device="cpu")
        print(bm.rank(), bm.world_size(), torch.distributed.is_initialized())
    """
    assert python(code) == "0 1 True"


@pytest.mark.parametrize("start", ["bm.init('hf', 'cpu')", "dist.init_process_group('gloo')"])
def test_under_torchrun(tmp_path, start):
    (tmp_path / "script.py").write_text(
        "import backendmap as bm, torch.distributed as dist\n"
        f"{start}\n"
        "open(f'rank{bm.rank()}', 'w').write(str(bm.average(bm.rank()).item()))\n"
        "dist.destroy_process_group()\n"
    )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run(*torchrun, "--nproc-per-node=2", "script.py", cwd=tmp_path)
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["0.5", "0.5"]


def test_the_callers_start_method_stays_open():
    code = """
        import multiprocessing, backendmap as bm
        print(bm.launch(bm.rank, 1, device="cpu"), multiprocessing.get_start_method(True))
    """
    assert python(code) == "[0] None"
