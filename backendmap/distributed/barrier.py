"""A barrier on the store, which checks that all ranks have made a call without a collective.

A collective that is matched with a different one on the other ranks may abort the process.
"""

from __future__ import annotations

import time
from contextlib import suppress

from backendmap.distributed import state

# The absent ranks wait in some collective. This rank knows the cause, so it should time out first.
_TIMEOUT_FRACTION = 0.8
_EXITED_KEY = "barrier/exited"


def monitored_barrier(action: str) -> None:
    """Collective: wait until every rank has called this as often as this rank, or raise."""
    try:
        store = state.shared_store() if state.world_groups() else None
    except RuntimeError:  # The user started the framework: rely on its next collective.
        store = None
    if store is None:
        return
    rank, size = state.rank(), state.world_size()
    key = f"barrier/{store.add(f'barrier/rank{rank}', 1)}"
    limit = _TIMEOUT_FRACTION * store.timeout.total_seconds()
    start, pause = time.monotonic(), 5e-5
    arrived = store.add(key, 1)
    while arrived < size:
        waited = time.monotonic() - start
        gave_up = waited > limit or (waited > 0.05 and store.check([_EXITED_KEY]))
        if (arrived := store.add(key, 0)) < size and gave_up:
            store.add(key, -1)
            store.add(f"barrier/rank{rank}", -1)
            raise RuntimeError(
                f"Only {arrived} of {size} ranks called {action} within {waited:.0f} s. All ranks "
                "must call it, not rank 0 alone. Nothing was changed."
            )
        time.sleep(pause if arrived < size else 0)
        pause = min(1.2 * pause, 0.1)


def mark_exited() -> None:
    """Record that this rank will reach no further ``monitored_barrier``."""
    with suppress(RuntimeError):
        if state.world_groups():
            state.shared_store().set(_EXITED_KEY, "")
