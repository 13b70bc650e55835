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

# The polling interval is a hundredth of the time since the start, within these bounds.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.02, 0.5
# A rank that is killed makes its peers fail. Wait this long to see whether one was.
_GRACE_SECONDS = 0.3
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
    arguments and its result are pickled, and the main script is imported again on each rank.

    Args:
        fn: a function at the top level of a module or script.
        world_size: the number of processes to start on this machine.
        backend: the name of the backend that each process starts.
        device: "cpu", an accelerator's type such as "cuda", or None, as for `init`.
        args: the positional arguments of ``fn``. Each rank gets its own copy.
        timeout: seconds that a collective waits for the other ranks.
        **options: the backend's options, as for `init`.

    Returns:
        What ``fn`` returned on each rank, in rank order.

    Raises:
        LaunchError: a rank raised or died. All ranks, and what they started, have been ended.
        TypeError: ``fn`` or ``args`` cannot be sent to the ranks.
        ValueError: ``world_size``, ``backend``, ``device`` or ``timeout`` is invalid.
        RuntimeError: there are too few devices, or the call is not under a ``__main__`` guard.

    Examples:
        ```python
        import backendmap as bm

        def mean_rank():
            return bm.average(bm.rank()).item()

        if __name__ == "__main__":
            assert bm.launch(mean_rank, 2, device="cpu") == [0.5, 0.5]
        ```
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
    job = worker.Job(
        _main_script(), {**start, "timeout": timeout, **options}, _pickle_call(fn, args)
    )

    with tempfile.TemporaryDirectory(prefix="backendmap-") as folder:
        Path(folder, worker.JOB_FILE).write_bytes(pickle.dumps(job))
        store = _start_store(limit)
        result_files = [ResultFiles(Path(folder), rank) for rank in range(world_size)]
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(world_size):
                processes.append(_spawn(folder, _environment(rank, world_size, store.port)))
            _wait_for_results(processes, result_files)
            _request_exit(processes)
        finally:
            _kill(processes)
            del store
        return [pickle.loads(files.result.read_bytes()) for files in result_files]


def _main_script() -> dict[str, Any]:
    """Return what ``multiprocessing.spawn.prepare`` needs to import this process's main script."""
    # Not `get_preparation_data()`, which fixes the caller's start method for good.
    main = sys.modules["__main__"]
    data: dict[str, Any] = {"sys_argv": sys.argv}
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        data["init_main_from_name"] = name
    elif os.path.isfile(path := getattr(main, "__file__", None) or ""):
        data["init_main_from_path"] = os.path.abspath(path)
    return data


def _pickle_call(fn: Callable[..., Any], args: Sequence[Any]) -> bytes:
    if not callable(fn):
        raise TypeError(f"Expected a function to run, found {fn!r}.")
    hint = "Define the function at the top level of a module or script, and pass picklable data."
    if getattr(fn, "__module__", None) == "__main__" and _main_script().keys() == {"sys_argv"}:
        raise TypeError(f"The ranks cannot import {fn!r}, which has no file. {hint}")
    try:
        return pickle.dumps((fn, tuple(args)))
    except Exception as error:
        raise TypeError(f"Cannot send {fn!r} and its args to the ranks: {error}. {hint}") from error


def _start_store(timeout: timedelta) -> torch.distributed.TCPStore:
    """Serve the rendezvous from this process, on loopback only and on a port already bound."""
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


def _wait_for_results(
    processes: list[subprocess.Popen[bytes]], result_files: list[ResultFiles]
) -> None:
    """Return when every rank has a result; raise as soon as one has failed."""
    start = time.monotonic()
    while not all(files.result.exists() for files in result_files):
        if _collect_failures(processes, result_files):
            time.sleep(_GRACE_SECONDS)
            raise LaunchError(min(_collect_failures(processes, result_files))[1])
        age = time.monotonic() - start
        time.sleep(min(max(age / 100, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))


def _collect_failures(
    processes: list[subprocess.Popen[bytes]], result_files: list[ResultFiles]
) -> list[tuple[float, str]]:
    """Return (time, message) pairs. A death sorts first: it is a cause, never a consequence."""
    failures = []
    for rank, (process, files) in enumerate(zip(processes, result_files, strict=True)):
        code = process.poll()
        subject = f"Rank {rank} of {len(processes)}"
        if files.error.exists():
            when, trace = json.loads(files.error.read_bytes())
            done = [
                str(other) for other, theirs in enumerate(result_files) if theirs.result.exists()
            ]
            if done:
                trace += (
                    f"\nRank {', '.join(done)} had already returned. "
                    "If this is a collective, every rank must call it."
                )
            failures.append((when, f"{subject} raised:\n\n{trace}"))
        elif code is not None and not files.result.exists():
            crash = files.crash.read_text(errors="replace") if files.crash.exists() else ""
            failures.append((0.0, f"{subject} {_describe_exit(code)}\n\n{crash}".rstrip()))
    return failures


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"died with exit code {code} before it returned."
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " The system does that when memory runs out." if name == "SIGKILL" else ""
    return f"died: it was killed by {name}.{hint}"


def _request_exit(processes: list[subprocess.Popen[bytes]]) -> None:
    """Let the ranks exit by themselves, so that they flush their files."""
    for process in processes:
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), b".")
    deadline = time.monotonic() + _EXIT_SECONDS
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0.0, deadline - time.monotonic()))


def _kill(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    for process in processes:
        process.wait()
        assert process.stdin is not None
        process.stdin.close()
