"""Lists and dicts that a layer changes for its caller. FSDP2 gives the layer copies of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from backendmap._compat.compile import dynamo_disable

Mutable = list[Any] | dict[Any, Any]


def write_back_arguments(layer: nn.Module) -> list[RemovableHandle]:
    """Hook a layer, after ``fully_shard``, so that its caller sees what it does to such copies."""
    hooks = _Hooks()
    return [
        layer.register_forward_pre_hook(hooks.note_given, with_kwargs=True, prepend=True),
        layer.register_forward_pre_hook(hooks.note_copies, with_kwargs=True),
        layer.register_forward_hook(hooks.write_back, prepend=True),
    ]


class _Hooks:
    def __init__(self) -> None:
        self._given: list[Mutable] = []
        self._copies: list[tuple[Mutable, Mutable, list[Any]]] = []

    @dynamo_disable
    def note_given(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._given = list(_iter_mutables((*args, *kwargs.values())))

    @dynamo_disable
    def note_copies(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        given, self._given = self._given, []
        copies = list(_iter_mutables((*args, *kwargs.values()))) if given else []
        # A user's hook in between may have passed other arguments altogether.
        is_copy = [(type(c), len(c)) for c in copies] == [(type(g), len(g)) for g in given]
        pairs = zip(given, copies, strict=True) if is_copy else ()
        self._copies = [(own, copy, _values(copy)) for own, copy in pairs if copy is not own]

    @dynamo_disable
    def write_back(self, *_: object) -> None:
        copies, self._copies = self._copies, []
        originals = {
            id(item): original
            for own, _, before in copies
            for item, original in zip(before, _values(own), strict=False)
        }
        for own, copy, before in copies:
            if list(map(id, _values(copy))) == list(map(id, before)):
                continue
            values = [originals.get(id(item), item) for item in _values(copy)]
            if isinstance(own, list):
                own[:] = values
            else:
                own.clear()
                own.update(zip(copy, values, strict=True))


def _values(mutable: Any) -> list[Any]:
    return list(mutable.values() if isinstance(mutable, dict) else mutable)


def _iter_mutables(values: Any) -> Iterator[Mutable]:
    for value in values:
        if isinstance(value, list | dict | tuple):
            if not isinstance(value, tuple):
                yield value
            yield from _iter_mutables(_values(value))
