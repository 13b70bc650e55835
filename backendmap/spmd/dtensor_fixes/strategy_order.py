"""Making torch's DTensor choose the same plan on every rank."""

from __future__ import annotations

from functools import cache
from typing import Any


@cache
def patch_strategy_order() -> None:
    """Sort the plans that DTensor derives from an operation's decomposition.

    It takes the first of the cheapest, in the order of a set. A pending sum hashes as text, which
    differs between processes, so the ranks would start different collectives. The change stays,
    because the backward pass runs after the view has closed.
    """
    from torch.distributed.tensor import _decompositions

    strategy: Any = _decompositions.DecompShardingStrategy
    unordered = strategy._get_candidate_placements

    def ordered(schema: Any) -> list[Any]:
        return sorted(unordered(schema), key=lambda plan: [_preference(entry) for entry in plan])

    strategy._get_candidate_placements = staticmethod(ordered)


def _preference(placement: Any) -> tuple[bool, bool, str]:
    """Shards first, and pending sums last."""
    if placement is None:
        return False, False, ""
    return placement.is_partial(), placement.is_replicate(), repr(placement)
