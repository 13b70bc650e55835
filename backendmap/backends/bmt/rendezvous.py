"""Runs BMTrain's rendezvous on backendmap's store."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from backendmap.distributed.store import call_with_timeout
from backendmap.plugin import rendezvous


def make_rendezvous(timeout: timedelta) -> tuple[SimpleNamespace, dist.Store]:
    """Collective: return a ``dist`` with which BMTrain starts on backendmap's store, and the store.

    BMTrain's own rendezvous would read the last attempt's addresses after a restart by torchrun.
    """
    store, rank, size = rendezvous(timeout)
    starts = count()

    def next_rendezvous(*_: Any, **__: Any) -> Iterator[tuple[dist.Store, int, int]]:
        # Fresh keys for each start, or a second one would read the ids of the first.
        yield dist.PrefixStore(f"start{next(starts)}", store), rank, size

    def make_prefix_store(prefix: str, inner: dist.Store) -> SimpleNamespace:
        # BMTrain has just set the store's timeout to its own 30 minutes.
        store.set_timeout(timeout)
        prefixed = dist.PrefixStore(prefix, inner)
        return SimpleNamespace(
            get=partial(call_with_timeout, timeout, prefixed.get),
            set=partial(call_with_timeout, timeout, prefixed.set),
        )

    return SimpleNamespace(rendezvous=next_rendezvous, PrefixStore=make_prefix_store), store
