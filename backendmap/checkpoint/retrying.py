"""Starting a load again when another process has saved over what it was reading."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from backendmap.checkpoint.io import visibility
from backendmap.core.errors import CheckpointError
from backendmap.core.paths import AnyPath, RemotePath
from backendmap.distributed.consensus import all_reduce_max, collective_check, hash_repr
from backendmap.distributed.process_group import LOST_CONTACT, Group

T = TypeVar("T")

_MAX_SAVES = 20


def retry_if_replaced(
    marker: AnyPath, attempt: Callable[[], T], groups: Sequence[Group] = (), action: str = ""
) -> T:
    """Collective: call ``attempt``, and again if it fails because a save has replaced ``marker``.

    ``attempt`` must raise on all ranks or on none. It is also repeated for a while if the ranks
    see different versions of a ``marker`` that is new.
    """
    groups, saves = list(groups), 0
    with collective_check(groups, action, ""):
        deadline, version = visibility.new_deadline(), visibility.get_version(marker)
    while True:
        try:
            return attempt()
        except Exception as error:
            if LOST_CONTACT in str(error):
                raise
            # Another request to a store that has failed would take as long to fail.
            is_down = isinstance(marker, RemotePath) and type(error) in (OSError, PermissionError)
            before, contents, is_recent = version, 0, False
            with collective_check(groups, action, ""):
                if not is_down:
                    visibility.refresh(marker)
                    version = visibility.get_version(marker)
                    is_recent = visibility.is_recent(marker)
                    contents = _hash_contents(marker) if groups and version else 0
            is_late = time.monotonic() > deadline
            flags = [is_down, version != before, is_recent, is_late, contents, -contents]
            failed, replaced, recent, late, highest, lowest = all_reduce_max(groups, flags)
            if failed or not (replaced or (highest != -lowest and recent and not late)):
                raise
            if not replaced:
                visibility.pause(marker)
            elif (saves := saves + 1) >= _MAX_SAVES and late:
                raise CheckpointError(
                    f"{marker.parent} was saved over {saves} times while it was being read. "
                    "Have the writer save each step to a folder of its own, with keep_last."
                ) from error


def _hash_contents(marker: AnyPath) -> int:
    """Return a number that is the same on all nodes that see the same version of a file."""
    try:
        status = marker.stat()
    except FileNotFoundError:
        return 0
    return hash_repr((status.st_size, status.st_mtime))
