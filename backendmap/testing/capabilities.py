"""The registry of checks, by ability. Modules add theirs with the ``check`` decorator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from backendmap.core.discovery import get_backend
from backendmap.registry.layers import REGISTRIES

if TYPE_CHECKING:
    from backendmap.testing.suite import Conformance

Check = Callable[["Conformance"], None]

# Each ability, and what a Backend must declare to have it.
NEEDS = {
    "laziness": None,
    "type_checks": None,
    "build": "a layer",
    "read_write": "a layer",
    "forward": "a layer",
    "shards": "a layer",
    "ties": "a linear",
    "frozen": "a linear",
    "training": "a linear",
    "convert": "a runtime",
    "checkpoint": "a linear",
    "adapters": "a linear",
}
WITHOUT_RANKS = {"laziness"}

CHECKS: dict[str, list[Check]] = defaultdict(list)


def check(ability: str) -> Callable[[Check], Check]:
    """Return a decorator that registers a function as a check of ``ability``."""

    def add(function: Check) -> Check:
        assert ability in NEEDS
        CHECKS[ability].append(function)
        return function

    return add


def undeclared_reason(backend: str, ability: str) -> str | None:
    """Return why the backend's declaration gives it no such ability, or None if it does."""
    declared = get_backend(backend)
    has = {
        None: True,
        "a layer": any(kind in REGISTRIES for kind in declared._classes),
        "a linear": "linear" in declared._classes,
        "a runtime": "runtime" in declared._parts,
    }
    return None if has[NEEDS[ability]] else f"the backend does not declare {NEEDS[ability]}"
