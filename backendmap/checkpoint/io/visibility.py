"""Waiting for a file that another node has just written, which NFS and its like show late."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from backendmap.core.paths import AnyPath, RemoteStatus

VARIABLE = "BACKENDMAP_FILE_WAIT"
HINT = f"If that is slow to show new files, set {VARIABLE} to more seconds."

_DEFAULT_SECONDS = 5
# How long NFS may cache a folder's contents, and as much again for clocks that differ.
_RECENT_SECONDS = 120
_PAUSE_SECONDS = 0.1


def new_deadline() -> float:
    """Return the ``time.monotonic()`` until which a wait that starts now may last."""
    text = os.environ.get(VARIABLE, "").strip() or str(_DEFAULT_SECONDS)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return time.monotonic() + float(text)
    raise ValueError(f"Expected {VARIABLE} as a number of seconds, found {text!r:.40}.")


def get_version(path: AnyPath) -> object:
    """Return a value that changes whenever a file is replaced, or None if there is none."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if isinstance(status, RemoteStatus):
        return status.version
    return status.st_ino, status.st_mtime_ns, status.st_size


def is_recent(path: AnyPath) -> bool:
    """Whether a file is so new that another node may not see it yet."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return time.time() - path.stat().st_mtime < _RECENT_SECONDS
    return False


def refresh(path: AnyPath) -> None:
    """Have NFS drop what it has cached of a file's folders, as it does when they are opened."""
    for folder in (path.parent.parent, path.parent) if isinstance(path, Path) else ():
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def pause(path: AnyPath) -> None:
    """Wait a moment before the next look at a file."""
    time.sleep(_PAUSE_SECONDS)
    refresh(path)


def wait_for(path: AnyPath, is_there: Callable[[], bool], deadline: float) -> bool:
    """Look at a file until ``is_there`` or the deadline, and return whether it is."""
    while not is_there():
        if time.monotonic() >= deadline:
            return False
        pause(path)
    return True
