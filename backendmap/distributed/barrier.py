"""A barrier on the store, which checks that all ranks have made a call without a collective.

A collective that is matched with a different one on the other ranks may abort the process.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from backendmap.distributed import background, state
from backendmap.distributed.store import call_with_timeout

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
    background.raise_lost_contact()
    rank, size = state.rank(), state.world_size()
    limit = _TIMEOUT_FRACTION * store.timeout
    add, check = (partial(call_with_timeout, limit, call) for call in (store.add, store.check))
    key = f"barrier/{add(f'barrier/rank{rank}', 1)}"
    start, pause = time.monotonic(), 5e-5
    arrived = add(key, 1)
    while arrived < size:
        waited = time.monotonic() - start
        gave_up = waited > limit.total_seconds() or (waited > 0.05 and check([_EXITED_KEY]))
        if (arrived := add(key, 0)) < size and gave_up:
            add(key, -1)
            add(f"barrier/rank{rank}", -1)
            raise RuntimeError(
                f"Only {arrived} of {size} ranks called {action} within {waited:.0f} s. All ranks "
                "must call it, not rank 0 alone. If they all do, this rank has lost contact with "
                "another, which may have died or frozen: look at the other ranks' output and "
                "nodes. Nothing was changed."
            )
        time.sleep(pause if arrived < size else 0)
        pause = min(1.2 * pause, 0.1)


@contextmanager
def after_first_rank(action: str) -> Iterator[None]:
    """Have the other ranks leave the body only once rank 0 has. That never waits for them."""
    if not (state.world_groups() and state.has_shared_store()):
        yield
        return
    store, rank = state.shared_store(), state.rank()
    ask = partial(call_with_timeout, store.timeout)
    key, outcome = f"{action}/done{ask(store.add, f'{action}/rank{rank}', 1)}", "failed"
    try:
        yield
        outcome = "done"
    finally:
        if rank == 0:
            ask(store.set, key, outcome)
    if ask(store.get, key) != b"done":
        raise RuntimeError(f"{action} has failed on rank 0. Look at that rank's output.")


def mark_exited() -> None:
    """Record that this rank will reach no further ``monitored_barrier``."""
    with suppress(RuntimeError):
        if state.world_groups():
            store = state.shared_store()
            call_with_timeout(store.timeout, store.set, _EXITED_KEY, "")
