"""The versions of torch and transformers that the tests run against. Nothing here imports them."""

from __future__ import annotations

import re

# For each package, the oldest and the newest (major, minor).
TESTED = {"torch": ((2, 11), (2, 16)), "transformers": ((5, 16), (5, 27))}


def release(version: str) -> tuple[int, ...]:
    """Return a version's (major, minor), or nothing if it has none."""
    found = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, found.groups() if found else ()))


def is_tested(package: str, version: str) -> bool:
    """Whether a version is in the tested range. ``2.13.0a0+abc`` and ``2.13.1`` count as 2.13."""
    oldest, newest = TESTED[package]
    return oldest <= release(version) <= newest


def tested_range(package: str) -> str:
    """Return the tested range as text, such as "2.11 to 2.16"."""
    return " to ".join(f"{major}.{minor}" for major, minor in TESTED[package])
