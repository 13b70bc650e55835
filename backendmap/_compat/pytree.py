"""torch's pytrees, which have no public module without the optional package optree."""

from typing import TYPE_CHECKING

from backendmap._compat.features import SHARDING, find

if TYPE_CHECKING:
    from torch.utils._pytree import (
        keystr,
        tree_flatten,
        tree_flatten_with_path,
        tree_leaves,
        tree_map,
        tree_map_only,
        tree_unflatten,
    )

__all__ = [
    "keystr",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

globals().update({name: find(f"torch.utils._pytree:{name}", SHARDING) for name in __all__})
