"""Finding out whether all ranks have made a call, without a collective.

A collective that meets another one, in which the other ranks are, may abort the process.
"""

from __future__ import annotations

import time
from contextlib import suppress

from backendmap.distributed import state

# The absent ranks wait in some collective. This rank knows the cause, so it should speak first.
_SHARE_OF_TIMEOUT = 0.8
_LEFT = "attendance/left"


def monitored_barrier(action: str) -> None:
    """Return when every rank has called this as often as this one, or raise."""
    try:
        store = state.shared_store() if state.world_groups() else None
    except RuntimeError:  # The user started the framework, and its next collective must do.
        store = None
    if store is None:
        return
    rank, size = state.rank(), state.world_size()
    key = f"attendance/{store.add(f'attendance/rank{rank}', 1)}"
    limit = _SHARE_OF_TIMEOUT * store.timeout.total_seconds()
    start, pause = time.monotonic(), 5e-5
    arrived = store.add(key, 1)
    while arrived < size:
        waited = time.monotonic() - start
        is_hopeless = waited > limit or (waited > 0.05 and store.check([_LEFT]))
        if (arrived := store.add(key, 0)) < size and is_hopeless:
            store.add(key, -1)
            store.add(f"attendance/rank{rank}", -1)
            raise RuntimeError(
                f"Only {arrived} of {size} ranks called {action} within {waited:.0f} s. All ranks "
                "must call it, not rank 0 alone. Nothing was changed."
            )
        time.sleep(pause if arrived < size else 0)
        pause = min(1.2 * pause, 0.1)


def mark_exited() -> None:
    """Say that this rank will answer no further roll call."""
    with suppress(RuntimeError):
        if state.world_groups():
            state.shared_store().set(_LEFT, "")
