"""Making torch's DTensor choose the same sharding strategy on every rank.

For a decomposed operator it takes the first of the cheapest strategies, in the order of a set.
``Partial`` hashes as text, which differs between processes, so the ranks would start different
collectives. DTensor has no hook for this, so it is patched: from the start of a global view to
the end of the backward pass through what it computed.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch

from backendmap._compat.autograd import queue_callback
from backendmap._compat.dtensor import sort_decomposition_strategies
from backendmap._compat.pytree import tree_leaves


class StrategyPatch:
    """The patch is in place for as long as anything holds this object."""

    _current: weakref.ref[StrategyPatch] | None = None

    def __init__(self) -> None:
        weakref.finalize(self, sort_decomposition_strategies(_preference))

    @classmethod
    def acquire(cls) -> StrategyPatch:
        patch = None if cls._current is None else cls._current()
        if patch is None:
            patch = cls()
            cls._current = weakref.ref(patch)
        return patch

    def __call__(self) -> None:
        """Do nothing: autograd holds a callback until its pass has ended or raised."""


def patch_in_backward(result: object) -> None:
    """Have a backward pass hold the patch, from when it reaches a tensor of ``result``."""
    for leaf in tree_leaves(result) if torch.is_grad_enabled() else ():
        if isinstance(leaf, torch.Tensor) and (node := leaf.grad_fn) is not None:
            node.register_prehook(partial(_hold, []))


def patch_until_backward(result: torch.Tensor) -> torch.Tensor:
    """Have a result's graph hold the patch until a backward pass reaches it, or it is freed.

    So the patch also covers the loss that is computed from the result, outside the view.
    """
    if (node := result.grad_fn) is not None:
        node.register_prehook(partial(_hold, [StrategyPatch.acquire()]))
    return result


def _hold(held: list[StrategyPatch], _: object) -> None:
    queue_callback(patch := StrategyPatch.acquire())
    # With create_graph, a later pass may start at a node that has no hook.
    held[:] = [patch] if torch.is_grad_enabled() else []


def _preference(placements: Any) -> list[tuple[bool, bool, str]]:
    """Sort shards first, and partial placements last."""
    return [
        (False, False, "") if each is None else (each.is_partial(), each.is_replicate(), repr(each))
        for each in placements
    ]
