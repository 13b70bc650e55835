"""The entry point of each process that ``launch`` starts."""

from __future__ import annotations

import faulthandler
import json
import os
import pickle
import shutil
import signal
import threading
import time
import traceback
from dataclasses import dataclass
from multiprocessing import spawn
from pathlib import Path
from typing import Any

JOB_FILE = "job"

# A rank that has returned stays this long for its peers to drain their last messages. Then it
# exits, so that a peer which still waits for it in a collective fails at once.
_LINGER_SECONDS = 2.0

importing_main = False


@dataclass(frozen=True)
class Job:
    """What ``launch`` sends to each rank.

    Attributes:
        main_script: the argument of ``multiprocessing.spawn.prepare``.
        start: the keyword arguments of ``init``.
        call: the pickled function and its arguments.
    """

    main_script: dict[str, Any]
    start: dict[str, Any]
    call: bytes


class ResultFiles:
    """The files in which a rank leaves its outcome."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.result = folder / f"{rank}.result"
        self.error = folder / f"{rank}.error"
        self.crash = folder / f"{rank}.crash"


def main(folder: str) -> None:
    """Run the job in ``folder``, and write its result or its traceback there."""
    files = ResultFiles(Path(folder), int(os.environ["RANK"]))
    faulthandler.enable(os.open(files.crash, os.O_WRONLY | os.O_CREAT))
    may_exit = _watch_launcher(folder)
    try:
        _write_atomically(files.result, _run(pickle.loads(Path(folder, JOB_FILE).read_bytes())))
    except BaseException:
        _write_atomically(files.error, json.dumps([time.time(), traceback.format_exc()]).encode())
    may_exit.wait(_LINGER_SECONDS)


def _run(job: Job) -> bytes:
    global importing_main
    importing_main = True
    spawn.prepare(job.main_script)
    importing_main = False
    fn, args = pickle.loads(job.call)

    from backendmap.distributed import background
    from backendmap.distributed.barrier import mark_exited
    from backendmap.distributed.state import init

    init(**job.start)
    try:
        result = fn(*args)
    finally:
        # Once this rank reports, the launcher may end them all.
        background.wait()
    background.finish()
    mark_exited()
    try:
        return pickle.dumps(result)
    except Exception as error:
        raise TypeError(
            f"The result cannot be sent back: {error}. Return picklable data or tensors."
        ) from error


def _write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_suffix(".draft")
    temporary.write_bytes(data)
    temporary.replace(path)


def _watch_launcher(folder: str) -> threading.Event:
    """Watch the launcher's pipe: a byte lets this rank exit, and EOF means the launcher died."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    may_exit = threading.Event()

    def watch() -> None:
        while os.read(pipe, 1):
            may_exit.set()
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    return may_exit
