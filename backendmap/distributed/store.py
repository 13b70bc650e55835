"""A time limit for calls that use the store, such as those that form a group.

A ``TCPStore`` limits how long it waits for a key, but waits forever for its host to answer.
"""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from backendmap.distributed.accelerator import started_device_index
from backendmap.distributed.process_group import LOST_CONTACT, explain_lost_contact

T = TypeVar("T")

# Lets a call's own timeout, which may count whole seconds, end it first. A thread that is left
# behind aborts the process if it returns while Python shuts down.
_GRACE_SECONDS = 1.5
_RETRY_SECONDS = 0.2


def call_with_timeout(
    timeout: timedelta, function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    """Call a function that waits for other ranks, and raise if it loses one or takes too long.

    Nothing interrupts a call to the store, so it runs in a thread that Python's exit ignores.
    """
    outcome: Future[T] = Future()
    # Each thread has its own current device.
    index = started_device_index()

    def run() -> None:
        try:
            with torch.accelerator.device_index(index), explain_lost_contact():
                result = function(*args, **kwargs)
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(timeout.total_seconds() + _GRACE_SECONDS)
    if not outcome.done():
        raise dist.DistStoreError(
            f"{LOST_CONTACT} A rank, or the process that hosts the store, has not answered for "
            f"{timeout.total_seconds():g} s."
        )
    return outcome.result()


def wait_for_host(host: str, port: int, timeout: timedelta) -> None:
    """Wait until a store listens there. torch's own client would try for twice the timeout."""
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        try:
            socket.create_connection((host, port), timeout.total_seconds()).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise dist.DistNetworkError(
                    f"{LOST_CONTACT} Rank 0 is not at {host}:{port}, which MASTER_ADDR and "
                    f"MASTER_PORT name: {error}"
                ) from None
        time.sleep(_RETRY_SECONDS)


def new_gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Collective: return a gloo process group that torch.distributed does not know of."""
    return call_with_timeout(timeout, dist.ProcessGroupGloo, store, rank, size, timeout)
