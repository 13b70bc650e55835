"""Backends from entry points. This module is imported only for a name that is not built in."""

from __future__ import annotations

import re
import sys
import warnings
from functools import lru_cache

import importlib_metadata as metadata

from backendmap.core.backend import Backend
from backendmap.core.errors import PluginError

GROUP = "backendmap.backends"


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def scan_entry_points() -> dict[str, list[metadata.EntryPoint]]:
    """Return the entry points that claim each name. Imports none of them."""
    claims: dict[str, list[metadata.EntryPoint]] = {}
    seen = set()
    for distribution in metadata.distributions():
        # One at a time, because `entry_points()` fails as a whole on one damaged file.
        try:
            if GROUP not in (distribution.read_text("entry_points.txt") or ""):
                continue
            name = _canonical(distribution.name)
            entries = distribution.entry_points.select(group=GROUP)
        except Exception as error:
            where = getattr(distribution, "_path", "an installed distribution")
            warnings.warn(
                f"Skipped the entry points of {where}, which cannot be read: {error!r}. "
                "Reinstall it.",
                stacklevel=2,
            )
            continue
        if name not in seen:
            seen.add(name)
            for entry in entries:
                claims.setdefault(entry.name, []).append(entry)
    return claims


def distribution_of(entry: metadata.EntryPoint) -> str:
    """Return the name and version of the distribution that declares ``entry``."""
    assert entry.dist is not None
    return f"{entry.dist.name} {entry.dist.version}"


def load_plugin(name: str, claims: list[metadata.EntryPoint]) -> Backend:
    """Import the one plugin that claims ``name``, and check what it declares."""
    if len(claims) > 1:
        rivals = " and ".join(sorted(distribution_of(entry) for entry in claims))
        raise PluginError(f"Backend {name!r} is claimed by {rivals}. Uninstall all but one.")
    (entry,) = claims
    subject = f"Backend {name!r} from {distribution_of(entry)}"
    try:
        value = entry.load()
    except (Exception, SystemExit) as error:
        raise PluginError(f"{subject} {_diagnosis(entry, error)}") from error
    try:
        return value if isinstance(value, Backend) else Backend(value)
    except (TypeError, ValueError) as error:
        raise PluginError(
            f"{subject} is invalid: {entry.value} must be a Backend or a dict. {error}"
        ) from error


def _diagnosis(entry: metadata.EntryPoint, error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        module = entry.value.partition(":")[0].strip()
        if f"{module}.".startswith(f"{error.name}."):
            return f"is stale: its module {module} is gone. Reinstall or uninstall the plugin."
        return f"failed to import, because its dependency {error.name} is missing. Install that."
    return f"failed to import {entry.value}. {type(error).__name__}: {error}"


def plugins_for_package(package: str) -> list[str]:
    """Return the plugins that are named after ``package``, ship it or require it."""
    return [name for name, packages in _served(tuple(sys.path)).items() if package in packages]


def packages_served() -> set[str]:
    return set().union(*_served(tuple(sys.path)).values())


@lru_cache(maxsize=1)
def _served(search_path: tuple[str, ...]) -> dict[str, set[str]]:
    served: dict[str, set[str]] = {}
    for name, claims in scan_entry_points().items():
        packages = served[name] = {name}
        for entry in claims:
            assert entry.dist is not None
            packages.add(re.split(r"[.:\s]", entry.value)[0])
            for requirement in (entry.dist.name, *(entry.dist.requires or ())):
                packages |= _shipped_by(re.split(r"[^\w.-]", requirement)[0], search_path)
    return served


@lru_cache(maxsize=256)
def _shipped_by(name: str, search_path: tuple[str, ...]) -> set[str]:
    try:
        distribution = metadata.distribution(name)
        declared = (distribution.read_text("top_level.txt") or "").split()
        return set(declared or (p.parts[0].removesuffix(".py") for p in distribution.files or ()))
    except (metadata.PackageNotFoundError, OSError, ValueError):
        return set()
