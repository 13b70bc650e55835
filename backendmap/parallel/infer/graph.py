"""Reading the dataflow of a trace from the autograd graph."""

from __future__ import annotations

from collections.abc import Container, Iterable
from itertools import compress
from typing import Any

INPUT = "<input>"


class Graph:
    """Finds the leaves that autograd nodes depend on.

    ``leaves`` names the leaf tensors, by id. Any other leaf is ``INPUT``.
    """

    def __init__(self, leaves: dict[int, str]) -> None:
        self._leaves = leaves
        self._names = list(dict.fromkeys([INPUT, *leaves.values()]))
        self._bits = {name: 1 << index for index, name in enumerate(self._names)}
        self._known: dict[Any, int] = {}

    def leaf(self, node: Any) -> str | None:
        """Return the name of the leaf whose gradient a node accumulates; None for other nodes."""
        variable = getattr(node, "variable", None)
        return None if variable is None else self._leaves.get(id(variable), INPUT)

    def origins(self, nodes: Iterable[Any]) -> list[str]:
        """Return the leaves that these nodes depend on."""
        bits = 0
        for node in filter(None, nodes):
            bits |= self._origin_bits(node)
        flags = f"{bits:b}"[::-1].encode().replace(b"0", b"\0")
        return list(compress(self._names, flags))

    def _origin_bits(self, start: Any) -> int:
        known, pending = self._known, [start]
        while pending:
            node = pending[-1]
            next_nodes = _next_nodes(node)
            unknown = [other for other in next_nodes if other not in known]
            if unknown:
                pending += unknown
                continue
            name = self.leaf(node)
            bits = 0 if name is None else self._bits[name]
            for other in next_nodes:
                bits |= known[other]
            known[pending.pop()] = bits
        return known[start]


def _next_nodes(node: Any) -> list[Any]:
    return [other for other, _ in node.next_functions if other is not None]


def upstream(starts: Iterable[Any], stops: Container[Any]) -> list[Any]:
    """Return the nodes that lead to ``starts``, up to and with those in ``stops``."""
    seen = dict.fromkeys(node for node in starts if node is not None)
    pending = list(seen)
    while pending:
        node = pending.pop()
        for other in () if node in stops else _next_nodes(node):
            if other not in seen:
                seen[other] = None
                pending.append(other)
    return list(seen)
