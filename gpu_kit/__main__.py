"""Gathers wheels where there is a network, and runs the GPU tests where there is none."""

import argparse
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_kit import ROOT, report, wheels
from gpu_kit.commands import INTERRUPTED, Failed
from gpu_kit.parts import PARTS, find_part
from gpu_kit.runner import Runner


def gather(options: argparse.Namespace) -> None:
    try:
        wheels.gather(options.wheels, options.python, options.cuda)
    except (Failed, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


def run(options: argparse.Namespace) -> None:
    try:
        parts = [find_part(name) for name in options.parts] or PARTS
    except ValueError as error:
        sys.exit(str(error))
    wheelhouse = None if options.installed else options.wheels.resolve()
    if wheelhouse and not any(wheelhouse.glob("bmtrain-*.tar.gz")):
        sys.exit(f"{wheelhouse} has no wheels. Run `gather` and copy them, or pass --installed.")
    (folder := options.report.resolve()).mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: INTERRUPTED.set())
    end, outcomes, log = time.monotonic() + options.total, [], folder / "log.txt"
    earlier = report.read_results(folder) if options.resume else {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        runner = Runner(Path(scratch), wheelhouse, options.device, options.workers, options.hang)
        for part in parts:
            result = earlier.get(part.name, report.Result("not run"))
            if result.outcome != "passed":
                passed = [test for test, (found, _) in result.tests.items() if found == "passed"]
                deadline = min(end, time.monotonic() + options.limit)
                result = report.merge(result, runner.run(part, log, deadline, passed))
                report.add(folder, part.name, result)
            outcomes.append(result.outcome)
            print(f"{part.name}: {report.summary(result)[0]}, {result.seconds:.0f} s", flush=True)
            if not result.machine or INTERRUPTED.is_set() or time.monotonic() >= end:
                break
    print(report.details_first((folder / "report.md").read_text()))
    print(f"The report and the log are in {folder}.")
    sys.exit(outcomes != ["passed"] * len(parts))


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise ValueError(text)
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m gpu_kit", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")
    here = commands.add_parser("gather", help="download the wheels")
    here.add_argument("--python", default="3.12", help="the other machine's (%(default)s)")
    here.add_argument("--cuda", default="13", choices=("11", "12", "13"), help="its torch's (13)")
    there = commands.add_parser("run", help="install to a scratch folder, run parts and report")
    names = ", ".join(f"{number} {part.name}" for number, part in enumerate(PARTS, 1))
    there.add_argument("parts", nargs="*", help=f"names or numbers; the default is all: {names}")
    there.add_argument("--report", type=Path, default=ROOT / "gpu-report", help="a folder")
    there.add_argument("--limit", type=seconds, default=460, help="seconds for a part (460)")
    there.add_argument("--total", type=seconds, default=math.inf, help="seconds for all parts")
    there.add_argument("--hang", type=seconds, default=120, help="seconds for a test (120)")
    there.add_argument("--device", default="cuda", help='such as "xpu", or "sim" to rehearse')
    # A test has up to 4 ranks. A worker keeps 10 or more alive, each with memory on the device.
    workers = min(4, max(1, len(os.sched_getaffinity(0)) // 4))
    there.add_argument("--workers", type=int, default=workers, help="tests at once (%(default)s)")
    there.add_argument("--resume", action="store_true", help="leave out what the report has passed")
    there.add_argument("--installed", action="store_true", help="use no wheels: all is installed")
    for command in (here, there):
        command.add_argument("--wheels", type=Path, default=ROOT / "wheelhouse", help="a folder")
    options = parser.parse_args()
    {"gather": gather, "run": run}[options.command](options)


if __name__ == "__main__":
    main()
