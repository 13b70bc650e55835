"""Work that goes on beside training, one job at a time, and that must end before its rank does."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future


class _Job(Future[None]):
    # Whether the program has asked how it ended.
    is_seen = False
    failure: BaseException | None = None

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error


_last: tuple[threading.Thread, _Job] | None = None


def submit(title: str, work: Callable[[], None]) -> Future[None]:
    global _last
    job = _Job()
    job.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            job.failure = error
            job.set_exception(error)
            # Nobody may ever ask the future.
            warnings.warn(f"{title} failed: {error}", RuntimeWarning, stacklevel=1)
        else:
            job.set_result(None)

    # Python waits for it before it exits.
    thread = threading.Thread(target=run, name=title, daemon=False)
    thread.start()
    _last = thread, job
    return job


def wait() -> None:
    # A callback of the future runs in the job's own thread.
    if _last is not None and _last[0] is not threading.current_thread():
        _last[0].join()


def has_failed() -> bool:
    """Wait for the last job, and say whether it raised."""
    wait()
    return _last is not None and _last[1].failure is not None


def clear() -> None:
    """Say that later work has made up for the last job."""
    global _last
    _last = None


def finish() -> None:
    """Wait for the last job, and raise what it did, unless the program has seen that."""
    if has_failed() and _last is not None and not _last[1].is_seen:
        _last[1].result()
