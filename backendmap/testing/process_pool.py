"""Ranks that stay up from one check to the next, because starting them takes seconds."""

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
import torch

import backendmap as bm
from backendmap.distributed import accelerator
from backendmap.testing.asserts import Violation

# After one rank has failed, the others get this long. Any that is later waits for it in vain.
_GRACE_SECONDS = 5.0
_COLLECTIVE_SECONDS = 120.0


class RankPool:
    """Real processes, started on first use, and again after a check has left them out of step."""

    def __init__(self, backend: str, size: int, device: str, options: Mapping[str, Any]) -> None:
        self.backend, self.size, self.device, self.options = backend, size, device, dict(options)
        self._lines: list[connection.Connection] = []
        self._launched: Future[Any] | None = None
        self.pids: list[int] = []

    def run(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> str | None:
        """Call a function on every rank. Return what went wrong, or None."""
        job = pickle.dumps((function, args, kwargs))
        try:
            if not self._lines:
                self._start()
            for line in self._lines:
                line.send_bytes(job)
            return self._outcome()
        except (EOFError, OSError):
            return str(self.close() or "The ranks ended before the check did.")
        except BaseException:
            self._kill()
            raise

    def _outcome(self) -> str | None:
        waiting = list(self._lines)
        faults: list[str] = []
        trusted = True
        while waiting and (ready := connection.wait(waiting, _GRACE_SECONDS if faults else None)):
            for line in [line for line in waiting if line in ready]:
                waiting.remove(line)
                fault, sound = line.recv()
                trusted = trusted and sound
                faults += [fault] if fault else []
        if waiting or not trusted:
            self._kill()
        return faults[0] if faults else None

    def _start(self) -> None:
        if self.device == "cuda":
            assert torch.cuda.is_available(), "These tests need a GPU, and torch sees none."
            if not accelerator.has_enough_devices(self.size):
                pytest.skip(f"needs {self.size} GPUs, or {accelerator.SHARING}=1")
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
            server.bind(address := f"{folder}/ranks")
            server.listen()
            start = partial(bm.launch, _serve, self.size, self.backend, self.device, (address,))
            options = {"timeout": _COLLECTIVE_SECONDS, **self.options}
            self._launched = ThreadPoolExecutor(1).submit(start, **options)
            while len(self._lines) < self.size:
                if connection.wait([server], 0.1):
                    self._lines.append(connection.Connection(server.accept()[0].detach()))
                    self.pids.append(self._lines[-1].recv())
                elif self._launched.done():
                    raise EOFError

    def close(self) -> BaseException | None:
        """End the ranks, and return the error that ended them first, if one did."""
        lines, self._lines, self.pids = self._lines, [], []
        launched, self._launched = self._launched, None
        for line in lines:
            line.close()
        return None if launched is None else launched.exception()

    def _kill(self) -> None:
        # When one rank dies, launch() ends the others, even those that wait in a collective.
        if self.pids and self._launched is not None and not self._launched.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pids[-1], signal.SIGKILL)
        self.close()


def _serve(address: str) -> None:
    with connection.Client(address) as line, contextlib.suppress(EOFError, ConnectionError):
        line.send(os.getpid())
        while True:
            line.send(_attempt(line.recv_bytes()))
    # Python would spend most of a second on collecting torch's modules as it exits.
    gc.freeze()


def _attempt(job: bytes) -> tuple[str | None, bool]:
    """Return the fault, if any, and whether the process can be trusted with another job."""
    try:
        function, args, kwargs = pickle.loads(job)
        function(*args, **kwargs)
    except (Exception, pytest.fail.Exception) as error:
        sound = isinstance(error, AssertionError)
        cause = f"{'' if sound else f'{type(error).__name__}: '}{error}"
        trace = "" if isinstance(error, Violation) else f"\n\n{traceback.format_exc()}"
        return f"Rank {bm.rank()} of {bm.world_size()}: {cause}{trace}", sound
    return None, True
