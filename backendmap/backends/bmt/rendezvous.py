"""Where BMTrain's ranks find each other."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from backendmap.plugin import rendezvous


def make_rendezvous(timeout: timedelta) -> tuple[SimpleNamespace, dist.Store]:
    """Collective: return a ``dist`` with which BMTrain starts on backendmap's store, and the store.

    On its own, it would read the last attempt's addresses after torchrun has restarted the ranks.
    """
    store, rank, size = rendezvous(timeout)
    starts = count()

    def next_start(*_: Any, **__: Any) -> Iterator[tuple[dist.Store, int, int]]:
        # Fresh keys for each start, or a second one would read the ids of the first.
        yield dist.PrefixStore(f"start{next(starts)}", store), rank, size

    def under(prefix: str, inner: dist.Store) -> dist.Store:
        # BMTrain has just put its own half hour on the store.
        store.set_timeout(timeout)
        return dist.PrefixStore(prefix, inner)

    return SimpleNamespace(rendezvous=next_start, PrefixStore=under), store
