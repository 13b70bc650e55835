"""Running a function on several ranks of this machine."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch

from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.core.errors import LaunchError
from backendmap.distributed import worker
from backendmap.distributed.process_group import cpu_count
from backendmap.distributed.state import DEFAULT_TIMEOUT, normalize_timeout, resolve_device_type
from backendmap.distributed.worker import ResultFiles

T = TypeVar("T")

# The pause between two looks at the ranks is a hundredth of their age, within these bounds.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.02, 0.5
# A rank that is killed makes its peers fail. Wait this long to see whether one was.
_BLAME_SECONDS = 0.3
_EXIT_SECONDS = 10.0
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {worker.__name__} import main; main(sys.argv[2])"
)


def launch(
    fn: Callable[..., T],
    world_size: int,
    backend: str = NATIVE_BACKEND,
    device: str | torch.device | None = None,
    args: Sequence[Any] = (),
    *,
    timeout: float = DEFAULT_TIMEOUT,
    **options: Any,
) -> list[T]:
    """Run ``fn(*args)`` on ``world_size`` new processes, and return the results by rank.

    Each process has called ``init(backend, device, timeout=timeout, **options)``. ``fn``, its
    arguments and its result travel by pickle, and the main script is imported again on each rank.

    Raises:
        LaunchError: a rank raised or died. All ranks, and what they started, have been ended.
    """
    if worker.importing_main:
        raise RuntimeError(
            "launch() ran while a rank was importing the main script. "
            'Put the call under `if __name__ == "__main__":`.'
        )
    if not isinstance(world_size, int) or isinstance(world_size, bool) or world_size < 1:
        raise ValueError(f"Expected world_size to be 1 or more, found {world_size!r}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"Expected args to be a tuple, found {type(args).__name__}. Write (x,).")
    limit = normalize_timeout(timeout)
    start = {"backend": backend, "device": resolve_device_type(backend, device, world_size)}
    job = worker.Job(_main_script(), {**start, "timeout": timeout, **options}, _packed(fn, args))

    with tempfile.TemporaryDirectory(prefix="backendmap-") as folder:
        Path(folder, worker.JOB_FILE).write_bytes(pickle.dumps(job))
        store = _store(limit)
        mailboxes = [ResultFiles(Path(folder), rank) for rank in range(world_size)]
        ranks: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(world_size):
                ranks.append(_spawn(folder, _environment(rank, world_size, store.port)))
            _watch(ranks, mailboxes)
            _dismiss(ranks)
        finally:
            _kill(ranks)
            del store
        return [pickle.loads(mailbox.result.read_bytes()) for mailbox in mailboxes]


def _main_script() -> dict[str, Any]:
    """Return what ``multiprocessing.spawn.prepare`` needs to import this process's main script."""
    # Not `get_preparation_data()`, which fixes the caller's start method for good.
    main = sys.modules["__main__"]
    facts: dict[str, Any] = {"sys_argv": sys.argv}
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        facts["init_main_from_name"] = name
    elif os.path.isfile(path := getattr(main, "__file__", None) or ""):
        facts["init_main_from_path"] = os.path.abspath(path)
    return facts


def _packed(fn: Callable[..., Any], args: Sequence[Any]) -> bytes:
    if not callable(fn):
        raise TypeError(f"Expected a function to run, found {fn!r}.")
    hint = "Define the function at the top level of a module or script, and pass plain data."
    if getattr(fn, "__module__", None) == "__main__" and _main_script().keys() == {"sys_argv"}:
        raise TypeError(f"The ranks cannot import {fn!r}, which has no file. {hint}")
    try:
        return pickle.dumps((fn, tuple(args)))
    except Exception as error:
        raise TypeError(f"Cannot send {fn!r} and its args to the ranks: {error}. {hint}") from error


def _store(timeout: timedelta) -> torch.distributed.TCPStore:
    """Serve the rendezvous from here, on the loopback alone and on a port that is already ours."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return torch.distributed.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _environment(rank: int, world_size: int, port: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(1, cpu_count() // world_size))}
    if sys.platform == "linux":
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return {
        **defaults,
        **os.environ,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        # As under torchrun, every rank is a client of the launcher's store.
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def _spawn(folder: str, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    search_path = json.dumps([str(entry) for entry in sys.path])
    # Its own session, so that one signal ends the rank together with its data loaders.
    return subprocess.Popen(
        [sys.executable, "-u", "-c", _BOOT, search_path, folder],
        env=environment,
        stdin=subprocess.PIPE,
        start_new_session=True,
    )


def _watch(ranks: list[subprocess.Popen[bytes]], mailboxes: list[ResultFiles]) -> None:
    """Return when every rank has a result; raise as soon as one cannot have."""
    start = time.monotonic()
    while not all(mailbox.result.exists() for mailbox in mailboxes):
        if _failures(ranks, mailboxes):
            time.sleep(_BLAME_SECONDS)
            raise LaunchError(min(_failures(ranks, mailboxes))[1])
        age = time.monotonic() - start
        time.sleep(min(max(age / 100, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))


def _failures(
    ranks: list[subprocess.Popen[bytes]], mailboxes: list[ResultFiles]
) -> list[tuple[float, str]]:
    """Return (time, message) pairs. A death sorts first: it is a cause, never a consequence."""
    failures = []
    for rank, (process, mailbox) in enumerate(zip(ranks, mailboxes, strict=True)):
        code = process.poll()
        subject = f"Rank {rank} of {len(ranks)}"
        if mailbox.error.exists():
            when, trace = json.loads(mailbox.error.read_bytes())
            done = [str(other) for other, box in enumerate(mailboxes) if box.result.exists()]
            if done:
                trace += (
                    f"\nRank {', '.join(done)} had already returned. "
                    "If this is a collective, every rank must call it."
                )
            failures.append((when, f"{subject} raised:\n\n{trace}"))
        elif code is not None and not mailbox.result.exists():
            crash = mailbox.crash.read_text(errors="replace") if mailbox.crash.exists() else ""
            failures.append((0.0, f"{subject} {_death(code)}\n\n{crash}".rstrip()))
    return failures


def _death(code: int) -> str:
    if code >= 0:
        return f"died with exit code {code} before it returned."
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " The system does that when memory runs out." if name == "SIGKILL" else ""
    return f"died: it was killed by {name}.{hint}"


def _dismiss(ranks: list[subprocess.Popen[bytes]]) -> None:
    """Let the ranks exit by themselves, so that they flush their files."""
    for process in ranks:
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), b".")
    deadline = time.monotonic() + _EXIT_SECONDS
    for process in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0.0, deadline - time.monotonic()))


def _kill(ranks: list[subprocess.Popen[bytes]]) -> None:
    for process in ranks:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    for process in ranks:
        process.wait()
        assert process.stdin is not None
        process.stdin.close()
