"""Views that had to be copies: a slice along a sharded dimension shares no memory with its base."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.pytree import tree_leaves
from backendmap.layout.errors import LayoutError
from backendmap.spmd import spec

_VIEWS = re.compile(
    r"select|narrow|unbind|chunk|(tensor_|[hvd])?split(_with_sizes)?|(linalg_)?diagonal"
    r"|view(_as)?|unflatten|unfold|squeeze|expand(_as)?|broadcast_to|as_strided"
)
_VIEWS_IF_CONTIGUOUS = {"reshape", "reshape_as", "flatten", "ravel"}


def storage_key(tensor: torch.Tensor) -> torch.UntypedStorage:
    """Return what a DTensor shares with its views, also on a rank that holds no element."""
    return spec.to_local(tensor).untyped_storage()


class AliasGuard:
    """Refuses a kernel that would get other values in one process, where they are views."""

    def __init__(self) -> None:
        self._copies: WeakSet[torch.UntypedStorage] = WeakSet()
        self._outdated: WeakSet[torch.UntypedStorage] = WeakSet()
        self._copies_of: WeakKeyDictionary[Any, WeakSet[Any]] = WeakKeyDictionary()

    def note_result(self, name: str, args: Any, result: Any) -> None:
        if not (args and is_dtensor(args[0]) and _gives_views(name, args)):
            return
        base = storage_key(args[0])
        made = set(map(storage_key, filter(is_dtensor, tree_leaves(result)))) - {base}
        if not made:
            return
        self._copies.update(made)
        for root in [base, *(root for root, copies in self._copies_of.items() if base in copies)]:
            self._copies_of.setdefault(root, WeakSet()).update(made)

    def note_write(self, name: str, tensor: torch.Tensor) -> None:
        memory = storage_key(tensor)
        if memory in self._copies:
            raise LayoutError(
                f"In the global view, {name} would write into a slice or reshape that had to be "
                "gathered, so the change would not reach the tensor that it came from. Assign to "
                "that tensor, as in x[0] = x[0] + 1, or clone() the slice first."
            )
        self._outdated.update(self._copies_of.get(memory, ()))

    def check_current(self, tensors: Iterable[torch.Tensor]) -> None:
        distributed = filter(is_dtensor, tensors)
        if self._outdated and any(storage_key(tensor) in self._outdated for tensor in distributed):
            raise LayoutError(
                "In the global view, a slice or reshape had to be gathered, and so misses a later "
                "change in place to the tensor that it came from. Take it after the change, or "
                "clone() it to keep the old values."
            )


def _gives_views(name: str, args: Any) -> bool:
    if name == "__getitem__":
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        return all(entry is None or isinstance(entry, int | slice | type(...)) for entry in index)
    if name in _VIEWS_IF_CONTIGUOUS:
        return args[0].is_contiguous()
    return _VIEWS.fullmatch(name) is not None
