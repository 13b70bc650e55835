"""A pool of rank processes that is reused between checks, because starting it takes seconds."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import signal
import socket
import tempfile
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing import connection
from typing import Any

import pytest

import backendmap as bm
from backendmap.distributed import accelerator
from backendmap.testing.asserts import Violation

# After one rank has failed, the others get this long. A later one is stuck waiting for it.
_GRACE_SECONDS = 5.0
_COLLECTIVE_SECONDS = 120.0


class RankPool:
    """Rank processes, started on first use, and restarted after a check desynchronises them."""

    def __init__(self, backend: str, size: int, device: str, options: Mapping[str, Any]) -> None:
        self.backend, self.size, self.device, self.options = backend, size, device, dict(options)
        self._connections: list[connection.Connection] = []
        self._launched: Future[Any] | None = None
        self.pids: list[int] = []

    def run(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> str | None:
        """Call a function on every rank. Return the first failure message, or None."""
        job = pickle.dumps((function, args, kwargs))
        try:
            if not self._connections:
                self._start()
            for conn in self._connections:
                conn.send_bytes(job)
            return self._collect_results()
        except (EOFError, OSError):
            return str(self.close() or "The ranks ended before the check did.")
        except BaseException:
            self._kill()
            raise

    def _collect_results(self) -> str | None:
        waiting = list(self._connections)
        failures: list[str] = []
        all_reusable = True
        while waiting and (ready := connection.wait(waiting, _GRACE_SECONDS if failures else None)):
            for conn in [conn for conn in waiting if conn in ready]:
                waiting.remove(conn)
                failure, is_reusable = conn.recv()
                all_reusable = all_reusable and is_reusable
                failures += [failure] if failure else []
        if waiting or not all_reusable:
            self._kill()
        return failures[0] if failures else None

    def _start(self) -> None:
        if self.device != "cpu":
            count = accelerator.device_count(self.device)
            assert count, f"These tests need a GPU, and torch sees no {self.device!r} device."
            if not accelerator.has_enough_devices(self.device, self.size):
                pytest.skip(f"needs {self.size} GPUs, or {accelerator.SHARING}=1")
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
            server.bind(address := f"{folder}/ranks")
            server.listen()
            start = partial(bm.launch, _serve, self.size, self.backend, self.device, (address,))
            options = {"timeout": _COLLECTIVE_SECONDS, **self.options}
            self._launched = ThreadPoolExecutor(1).submit(start, **options)
            while len(self._connections) < self.size:
                if connection.wait([server], 0.1):
                    self._connections.append(connection.Connection(server.accept()[0].detach()))
                    self.pids.append(self._connections[-1].recv())
                elif self._launched.done():
                    raise EOFError

    def close(self) -> BaseException | None:
        """End the ranks, and return the error that ended them first, if one did."""
        connections, self._connections, self.pids = self._connections, [], []
        launched, self._launched = self._launched, None
        for conn in connections:
            conn.close()
        return None if launched is None else launched.exception()

    def _kill(self) -> None:
        # When one rank dies, launch() ends the others, even those that wait in a collective.
        if self.pids and self._launched is not None and not self._launched.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pids[-1], signal.SIGKILL)
        self.close()


def _serve(address: str) -> None:
    """Run on each rank: execute the jobs that arrive at ``address`` until the connection closes."""
    with connection.Client(address) as conn, contextlib.suppress(EOFError, ConnectionError):
        conn.send(os.getpid())
        while True:
            conn.send(_run_job(conn.recv_bytes()))
    # Python would spend most of a second on collecting torch's modules as it exits.
    gc.freeze()


def _run_job(job: bytes) -> tuple[str | None, bool]:
    """Run a job. Return its failure message, if any, and whether the process can be reused."""
    try:
        function, args, kwargs = pickle.loads(job)
        function(*args, **kwargs)
    except (Exception, pytest.fail.Exception) as error:
        is_reusable = isinstance(error, AssertionError)
        cause = f"{'' if is_reusable else f'{type(error).__name__}: '}{error}"
        trace = "" if isinstance(error, Violation) else f"\n\n{traceback.format_exc()}"
        return f"Rank {bm.rank()} of {bm.world_size()}: {cause}{trace}", is_reusable
    return None, True
