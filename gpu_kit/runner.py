"""Runs parts, each until its deadline."""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_kit import ROOT, wheels
from gpu_kit.commands import Failed, Shell, Stopped
from gpu_kit.parts import FRAMEWORKS, Part
from gpu_kit.report import Result, read_tests

_DEFAULTS = {
    "BACKENDMAP_SHARE_GPUS": "1",
    # With TF32, two orders of one sum differ by more than the tests allow.
    "NVIDIA_TF32_OVERRIDE": "0",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    # Asking whether there is a GPU then does not start CUDA, after which forks could not use it.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


@dataclass
class Runner:
    """Prepares the machine within the first part's time. Without a wheelhouse, installs nothing."""

    scratch: Path
    wheelhouse: Path | None
    device: str
    workers: int
    test_seconds: float
    machine: str = ""
    can_fork: bool = True

    @property
    def site(self) -> Path:
        return self.scratch / "site"

    def run(self, part: Part, log: Path, deadline: float, passed: Sequence[str] = ()) -> Result:
        """Run a part, without the tests that have ``passed`` already."""
        start, shell = time.monotonic(), Shell(self._environment(), log, deadline)
        with log.open("a") as file:
            print(f"\n# {part.name}, {time.asctime()}", file=file)
        try:
            self._prepare_machine(shell)
            self._prepare_part(shell, part)
        except Failed as error:
            result = Result("not run", str(error))
        else:
            if part.benchmark:
                result = run_benchmark(shell, *f"benchmarks/{part.benchmark}".split())
            else:
                arguments = [f"--part={part.name}", "-m", "gpu", *part.paths]
                arguments += [] if self.can_fork else ["--no-fork"]
                record = self.scratch / f"{part.name}.jsonl"
                options = self.workers, self.test_seconds, passed
                result = run_tests(shell, arguments, record, *options)
        return replace(result, seconds=time.monotonic() - start, machine=self.machine)

    def _environment(self) -> dict[str, str]:
        environment = {**_DEFAULTS, **os.environ}
        # The wheels are installed uncompiled. Each rank would compile them again.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment.update(BACKENDMAP_TEST_ACCELERATOR=self.device, BENCHMARK_DEVICE=self.device)
        for name, folders in {
            "PYTHONPATH": (ROOT, ROOT / "tests/support/startup", self.site),
            "PATH": (self.site / "bin", Path(sys.executable).parent),
        }.items():
            entries = [*map(str, folders), os.environ.get(name)]
            environment[name] = os.pathsep.join(filter(None, entries))
        return environment | ({"HF_HUB_OFFLINE": "1"} if self.wheelhouse else {})

    def _prepare_machine(self, shell: Shell) -> None:
        if self.machine:
            return
        if self.wheelhouse:
            # pip has no use for the simulated device, which needs what pip installs.
            plain = replace(shell, environment=shell.environment | {"PYTHONPATH": str(self.site)})
            with _explained("cannot install the wheels"):
                wheels.install(plain, self.wheelhouse, self.site)
        file = self.scratch / "machine.txt"
        brief = replace(shell, deadline=min(shell.deadline, time.monotonic() + self.test_seconds))
        with _explained(f"cannot compute on {self.device}"):
            try:
                brief.python("-m", "gpu_kit.machine", file, "--fork")
            except Failed:
                shell.python("-m", "gpu_kit.machine", file)
                self.can_fork = False
        self.machine = file.read_text() + ("" if self.can_fork else ", without the fork server")

    def _prepare_part(self, shell: Shell, part: Part) -> None:
        for name in part.models:
            code = "import sys, huggingface_hub as hub; hub.hf_hub_download(*sys.argv[1:])"
            with _explained(f"needs {name} from the model hub"):
                shell.python("-c", code, name, "config.json")
        if module := FRAMEWORKS.get(part.framework or ""):
            if self.wheelhouse and module == "bmtrain" and not (self.site / module).exists():
                with _explained("cannot build bmtrain"):
                    wheels.build_bmtrain(shell, self.wheelhouse, self.site)
            with _explained(f"cannot import {module}"):
                shell.python("-c", f"import torch, {module}")


@contextmanager
def _explained(context: str) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except Failed as error:
        raise Failed(f"{context} ({error})") from None


def run_tests(
    shell: Shell,
    arguments: list[str],
    record: Path,
    workers: int,
    test_seconds: float,
    passed: Sequence[str] = (),
) -> Result:
    record.write_text("")
    (left_out := record.with_suffix(".passed")).write_text(json.dumps(passed))
    result = _attempt(
        shell,
        # The machine's own plugins may not suit the gathered pytest.
        *("-m", "pytest", "--disable-plugin-autoload", "-p", "no:cacheprovider"),
        *("-p", "xdist", "-p", "timeout", "-p", "gpu_kit.plugin", f"--record={record}"),
        # Small chunks keep the order of the tests.
        *("-v", f"--numprocesses={workers}", "--maxschedchunk=2", "--max-worker-restart=50"),
        # A test that hangs fails. If it cannot be interrupted, its worker is replaced.
        *(f"--timeout={test_seconds}", "-o", f"faulthandler_timeout={1.25 * test_seconds}"),
        *("-o", "faulthandler_exit_on_timeout=true", "--continue-on-collection-errors"),
        *("--durations=10", "--disable-warnings", f"--passed={left_out}", *arguments),
    )
    tests = read_tests(record)
    outcomes = {outcome for outcome, _ in tests.values()}
    if "failed" in outcomes and result.outcome == "failed":
        result = Result("failed")
    elif not passed and "passed" not in outcomes and result.outcome == "passed":
        result = Result("not run", "all its tests were skipped")
    return replace(result, tests=tests)


def run_benchmark(shell: Shell, *arguments: str) -> Result:
    result = _attempt(shell, *arguments)
    lines = shell.log.read_text(errors="replace").rpartition("\n$ ")[2].splitlines()
    table = [line for line in lines if line.startswith("|") and line.endswith("|")]
    notes = " ".join(dict.fromkeys(line for line in lines if line.startswith("Not measured")))
    if len(table) > 2:
        return replace(result, output="\n".join([*table, "", notes]).strip())
    return Result("not run", notes) if result.outcome == "passed" else result


def _attempt(shell: Shell, *arguments: str) -> Result:
    try:
        shell.python(*arguments)
    except Failed as error:
        return Result("stopped" if isinstance(error, Stopped) else "failed", str(error))
    return Result("passed")
