"""Fully qualified module names, and patterns: "" is the root module, and * is one segment."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping
from typing import TypeVar

ValueT = TypeVar("ValueT")


class PlanError(ValueError):
    """A parallel plan would make one module compute wrong results."""

    def __init__(self, module: str, cause: str) -> None:
        super().__init__(module, cause)
        self.module, self.cause = module, cause

    def __str__(self) -> str:
        return f"{display_name(self.module)}: {self.cause}"


def display_name(name: str) -> str:
    """Return a module's name for a message: "the model" for the root module."""
    return name or "the model"


def match_pattern(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the names that match a pattern."""
    if "*" not in pattern:
        return [pattern] if pattern in names else []
    segments = ("[^.]+" if segment == "*" else re.escape(segment) for segment in pattern.split("."))
    return list(filter(re.compile(r"\.".join(segments)).fullmatch, names))


def compress_to_patterns(values: Mapping[str, ValueT], names: Iterable[str]) -> dict[str, ValueT]:
    """Return ``values`` with one pattern in place of its matches, wherever they share a value."""
    known = dict.fromkeys(names)
    is_uniform: dict[str, bool] = {}
    table: dict[str, ValueT] = {}
    for name, value in values.items():
        # All indices; failing that the first alone, which usually counts the layers.
        for pattern in (wildcard_indices(name), wildcard_indices(name, 1), name):
            if pattern not in is_uniform:
                found = match_pattern(pattern, known)
                is_uniform[pattern] = (len(found) > 1 or pattern == name) and all(
                    other in values and values[other] == value for other in found
                )
            if is_uniform[pattern] and values[name] == table.get(pattern, value):
                table[pattern] = value
                break
    return table


def parent_name(name: str, levels: int = 1) -> str:
    """Return the name of the ancestor ``levels`` up, or "" for the root module."""
    segments = name.split(".")
    return ".".join(segments[: max(len(segments) - levels, 0)])


def with_parents(name: str) -> list[str]:
    """Return a name, and those of all its ancestors up to the root module's."""
    return [parent_name(name, levels) for levels in range(name.count(".") + 2)]


def is_within(name: str, outer: str) -> bool:
    """Whether ``name`` is the module ``outer`` or one of its descendants."""
    return not outer or name == outer or name.startswith(outer + ".")


def find_parent(name: str, among: Container[str]) -> str | None:
    """Return the module or its nearest ancestor that is among these, other than the root."""
    parents = (parent_name(name, up) for up in range(name.count(".") + 1))
    return next((parent for parent in parents if parent in among), None)


def relative_name(name: str, outer: str) -> str:
    """Return ``name`` without the prefix of its ancestor ``outer``."""
    return name[len(outer) + 1 :] if outer else name


def wildcard_indices(name: str, count: int = 0) -> str:
    """Return the name with * for each index, or for the first ``count``."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=count)
