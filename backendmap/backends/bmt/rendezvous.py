"""Where BMTrain's ranks find each other."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from datetime import timedelta
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from backendmap.distributed import state


def patch_rendezvous(timeout: timedelta) -> dist.Store:
    """Collective: have BMTrain start on backendmap's store, and return that.

    On its own, it would read the last attempt's addresses after torchrun has restarted the ranks.
    """
    store, rank, size = state.rendezvous(timeout)
    starts = count()

    def rendezvous(*_: Any, **__: Any) -> Iterator[tuple[dist.Store, int, int]]:
        # Fresh keys for each start, or a second one would read the ids of the first.
        yield dist.PrefixStore(f"start{next(starts)}", store), rank, size

    def under(prefix: str, inner: dist.Store) -> dist.Store:
        # BMTrain has just put its own half hour on the store.
        store.set_timeout(timeout)
        return dist.PrefixStore(prefix, inner)

    names = vars(sys.modules["bmtrain.init"])
    names["dist"] = SimpleNamespace(rendezvous=rendezvous, PrefixStore=under)
    return store
