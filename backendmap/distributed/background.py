"""Background jobs, such as an asynchronous save. One runs at a time, and ends before its rank."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future

from backendmap.distributed.process_group import LOST_CONTACT


class _Job(Future[None]):
    # Whether the program has retrieved the result or the exception.
    is_seen = False
    failure: BaseException | None = None

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error


_last_job: tuple[threading.Thread, _Job] | None = None


def submit(title: str, work: Callable[[], None]) -> Future[None]:
    """Run ``work`` in a new thread, and return its future. A failure also gives a warning."""
    global _last_job
    job = _Job()
    job.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            job.failure = error
            job.set_exception(error)
            # The caller might never check the future.
            warnings.warn(f"{title} failed: {error}", RuntimeWarning, stacklevel=1)
        else:
            job.set_result(None)

    # Not a daemon, so that Python waits for the job before it exits.
    thread = threading.Thread(target=run, name=title, daemon=False)
    thread.start()
    _last_job = thread, job
    return job


def wait() -> None:
    """Block until the last job has ended."""
    # A callback of the future runs in the job's own thread.
    if _last_job is not None and _last_job[0] is not threading.current_thread():
        _last_job[0].join()


def has_failed() -> bool:
    """Wait for the last job, and return whether it raised."""
    wait()
    return _last_job is not None and _last_job[1].failure is not None


def raise_lost_contact() -> None:
    """Raise the last job's error if it has lost a rank, so that nothing waits for that again."""
    if _last_job is not None and LOST_CONTACT in str(_last_job[1].failure):
        _last_job[1].result()


def clear() -> None:
    """Forget the last job, once later work has superseded it."""
    global _last_job
    _last_job = None


def finish() -> None:
    """Wait for the last job, and raise its error unless the program has already retrieved it."""
    if has_failed() and _last_job is not None and not _last_job[1].is_seen:
        _last_job[1].result()
