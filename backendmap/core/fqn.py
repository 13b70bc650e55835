"""Patterns of module names: "" is the model itself, and * is one whole segment."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

ValueT = TypeVar("ValueT")


class PlanError(ValueError):
    """A plan would make one module compute wrong numbers."""

    def __init__(self, module: str, cause: str) -> None:
        super().__init__(module, cause)
        self.module, self.cause = module, cause

    def __str__(self) -> str:
        return f"{display_name(self.module)}: {self.cause}"


def display_name(name: str) -> str:
    return name or "the model"


def match_pattern(pattern: str, names: Iterable[str]) -> list[str]:
    if "*" not in pattern:
        return [pattern] if pattern in names else []
    steps = ("[^.]+" if step == "*" else re.escape(step) for step in pattern.split("."))
    return list(filter(re.compile(r"\.".join(steps)).fullmatch, names))


def compress_to_patterns(values: Mapping[str, ValueT], names: Iterable[str]) -> dict[str, ValueT]:
    """Return the same table, with one pattern wherever all that it matches have one value."""
    known = dict.fromkeys(names)
    alike: dict[str, bool] = {}
    table: dict[str, ValueT] = {}
    for name, value in values.items():
        # All indices; failing that the first alone, which usually counts the layers.
        for pattern in (wildcard_indices(name), wildcard_indices(name, 1), name):
            if pattern not in alike:
                found = match_pattern(pattern, known)
                alike[pattern] = (len(found) > 1 or pattern == name) and all(
                    other in values and values[other] == value for other in found
                )
            if alike[pattern] and values[name] == table.get(pattern, value):
                table[pattern] = value
                break
    return table


def parent_name(name: str, levels: int = 1) -> str:
    steps = name.split(".")
    return ".".join(steps[: max(len(steps) - levels, 0)])


def is_within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(outer + ".")


def relative_name(name: str, outer: str) -> str:
    return name[len(outer) + 1 :] if outer else name


def wildcard_indices(name: str, count: int = 0) -> str:
    """Return the name with * for each index, or for the first ``count``."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=count)
