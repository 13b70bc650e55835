"""Running commands against a deadline."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from gpu_kit import ROOT

# Set by a signal, to end the run as its time limit would.
INTERRUPTED = threading.Event()


class Failed(Exception):
    """A step could not be done. The message says why."""


class Stopped(Failed):
    """A command was still running at the deadline, or when the run was interrupted."""


@dataclass(frozen=True)
class Shell:
    """Runs commands until ``deadline``, a `time.monotonic`, with their output added to ``log``."""

    environment: dict[str, str]
    log: Path
    deadline: float

    def python(self, *arguments: object) -> None:
        self.run(sys.executable, *arguments)

    def run(self, *command: object) -> None:
        words = list(map(str, command))
        with self.log.open("a") as log:
            print("\n$", *words, file=log, flush=True)
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(words, env=self.environment, cwd=ROOT, **streams)
        try:
            while not INTERRUPTED.is_set() and process.poll() is None:
                if time.monotonic() >= self.deadline:
                    raise Stopped("the time limit was reached")
                time.sleep(0.1)
            if INTERRUPTED.is_set():
                raise Stopped("the run was interrupted")
        finally:
            if process.poll() is None:
                _kill_with_descendants(process.pid)
                process.wait()
        if process.returncode < 0:
            raise Failed(f"ended by a signal: {signal.strsignal(-process.returncode)}")
        if process.returncode:
            last = self.log.read_text(errors="replace").rstrip().rpartition("\n")[2]
            raise Failed(f"exit code {process.returncode}: {last.strip()}")


def _kill_with_descendants(pid: int) -> None:
    # Each rank has a session of its own, which a signal to the process group would miss.
    children = defaultdict(list)
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parent = file.read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(file.parent.name))
    found = [pid]
    for each in found:
        found += children[each]
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, signal.SIGKILL)
