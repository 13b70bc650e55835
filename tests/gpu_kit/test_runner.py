"""A part ends in time, and its report says what happened to each test."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from gpu_kit import report
from gpu_kit.commands import Shell
from gpu_kit.parts import find_part
from gpu_kit.runner import Runner, run_benchmark, run_tests
from tests.support.processes import ROOT, run

MIXED = """
import signal, time, pytest

@pytest.fixture
def spoils():
    yield
    raise OSError("in the teardown")

def test_fails(): raise ValueError("a | b")
def test_skips(): pytest.skip("needs CUDA")
def test_is_spoiled(spoils): pass
def test_hangs(): time.sleep(600)
def test_hangs_deaf():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    time.sleep(600)
def test_passes(): pass
"""
ENDLESS = """
import pathlib, subprocess

def test_first(): pass
def test_second():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    pathlib.Path(__file__).with_name("pid").write_text(str(child.pid))
    child.wait()
def test_third(): pass
"""


def shell_in(folder, seconds=300):
    return Shell(
        {**os.environ, "PYTHONPATH": str(ROOT)}, folder / "log", time.monotonic() + seconds
    )


def run_file(folder, source, seconds=300, test_seconds=300, passed=()):
    (folder / "pytest.ini").touch()
    (folder / "test_a.py").write_text(source)
    shell = shell_in(folder, seconds)
    return run_tests(shell, [folder], folder / "record", 1, test_seconds, passed)


def outcomes(result):
    return {test.rpartition("::test_")[2]: found[0] for test, found in result.tests.items()}


def test_the_tests_after_a_hung_one_still_run(tmp_path):
    (tmp_path / "test_b.py").write_text("import absent")
    result = run_file(tmp_path, MIXED, test_seconds=1)
    failed = dict.fromkeys(("fails", "is_spoiled", "hangs", "hangs_deaf", "test_b.py"), "failed")
    assert outcomes(result) == {**failed, "skips": "not run", "passes": "passed"}
    report.add(tmp_path, "attention", result)
    report.add(tmp_path, "layouts", report.Result("not run", "no GPU"))
    text = (tmp_path / "report.md").read_text()
    assert "| 1 | `layouts` | not run: no GPU |  |  |  | 0 |\n" in text
    assert "| 2 | `attention` | failed | 1 | 5 | 1 | 0 |\n" in text
    assert "- Failed: `test_a.py::test_fails`: ValueError: a \\| b\n" in text
    assert "No module named 'absent'" in text
    assert "- Not run: 1 of `test_a.py`: needs CUDA\n" in text
    assert "Not chosen or not reached, so not run: `training`, " in text
    shown = report.details_first(text)
    assert shown.index("- Not run: 1 of") < shown.index("| 1 | `layouts`")


def test_a_part_is_stopped_with_its_processes_and_keeps_its_results(tmp_path):
    for seconds in (3, 15, 90):  # A busy machine may not get as far in the first.
        start, result = time.monotonic(), run_file(tmp_path, ENDLESS, seconds)
        assert time.monotonic() - start < seconds + 10
        if (tmp_path / "pid").exists():
            break
    assert result.outcome == "stopped"
    assert outcomes(result) == {"first": "passed", "second": "not run", "third": "not run"}
    reasons = [reason for _, reason in result.tests.values()]
    assert reasons == ["", "still running at the end", "not reached"]
    pid = int((tmp_path / "pid").read_text())
    with pytest.raises(psutil.NoSuchProcess):  # noqa: PT012
        for _ in range(100):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(pid)
            time.sleep(0.1)


def test_a_signal_ends_the_run_with_a_report(tmp_path):
    command = sys.executable, "-m", "gpu_kit", "run", "1", "2", "--installed", "--report", tmp_path
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as kit:
        while kit.poll() is None and not (tmp_path / "log.txt").exists():
            time.sleep(0.01)
        kit.terminate()
        output = kit.communicate()[0]
    assert kit.returncode == 1
    assert "| 1 | `layouts` | not run: the run was interrupted |" in output
    assert "so not run: `attention`, " in output
    assert sorted(os.listdir(tmp_path)) == ["log.txt", "report.md", "results.json"]


def test_a_case_of_each_test_comes_before_the_second_of_any(tmp_path):
    cases = "@pytest.mark.parametrize('n', range({}))\ndef test_{}(n): pass\n"
    result = run_file(tmp_path, "import pytest\n" + cases.format(3, "a") + cases.format(2, "b"))
    assert list(outcomes(result)) == ["a[0]", "b[1]", "a[1]", "b[0]", "a[2]"]


@pytest.mark.parametrize(("passed", "left"), [("a", {"b": "passed"}), ("ab", {})])
def test_the_tests_that_have_passed_are_left_out(tmp_path, passed, left):
    source = "def test_a(): 1 / 0\ndef test_b(): pass"
    result = run_file(tmp_path, source, passed=[f"test_a.py::test_{name}" for name in passed])
    assert (result.outcome, outcomes(result)) == ("passed", left)


def test_a_resumed_run_keeps_the_outcomes_that_it_does_not_replace(tmp_path):
    tests = {"a": ["passed", ""], "b": ["failed", "why"]}
    report.add(tmp_path, "layouts", done := report.Result("passed", machine="described"))
    report.add(tmp_path, "attention", report.Result("failed", tests=tests))
    options = "--installed", "--resume", "--limit=0.001", f"--report={tmp_path}"
    assert run("-m", "gpu_kit", "run", "1", "2", *options, cwd=ROOT, check=False).returncode
    results = report.read_results(tmp_path)
    assert (results["layouts"], results["attention"].tests) == (done, tests)


def test_a_part_that_only_skips_has_not_passed(tmp_path):
    result = run_file(tmp_path, "import pytest\ndef test_a(): pytest.skip('no')")
    assert (result.outcome, result.reason) == ("not run", "all its tests were skipped")


@pytest.mark.parametrize(
    ("rows", "end", "outcome"),
    [(1, "", "passed"), (1, "1 / 0", "failed"), (0, "1 / 0", "failed"), (0, "", "not run")],
)
def test_a_benchmark_keeps_the_rows_that_it_printed(tmp_path, rows, end, outcome):
    table = ["| a |", "|---|", *["| 1 |"] * rows]
    lines = [f"print({line!r})" for line in ("a warning", *table, "Not measured: 4 ranks.")]
    (tmp_path / "script.py").write_text("\n".join([*lines, end]))
    result = run_benchmark(shell_in(tmp_path), tmp_path / "script.py")
    assert result.outcome == outcome
    assert result.output == "| a |\n|---|\n| 1 |\n\nNot measured: 4 ranks." * rows


@pytest.mark.parametrize(
    ("name", "reason"),
    [("bmt", "cannot build bmtrain"), ("pretrained", "needs HuggingFaceTB/SmolLM2-135M from")],
)
def test_a_part_that_lacks_something_is_not_run(tmp_path, monkeypatch, name, reason):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    (tmp_path / "bmtrain-1.0.1.tar.gz").write_text("cut off")
    runner = Runner(tmp_path, tmp_path, "cuda", workers=1, test_seconds=60, machine="described")
    result = runner.run(find_part(name), tmp_path / "log", time.monotonic() + 300)
    assert (result.outcome, result.tests) == ("not run", {})
    assert result.reason.startswith(reason)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["99"], "There is no part '99'"), (["--limit=0"], "invalid seconds"), ([], "Run `gather`")],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, arguments, message):
    folders = f"--wheels={tmp_path}", f"--report={tmp_path}/report"
    done = run("-m", "gpu_kit", "run", *folders, *arguments, cwd=ROOT, check=False)
    assert done.returncode
    assert message in done.stderr
    assert not any(tmp_path.iterdir())
