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


def _canonicalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def scan_entry_points() -> dict[str, list[metadata.EntryPoint]]:
    """Return the installed entry points, by backend name. Imports none of them."""
    by_name: dict[str, list[metadata.EntryPoint]] = {}
    seen = set()
    for distribution in metadata.distributions():
        # One at a time, because `entry_points()` fails altogether on one damaged file.
        try:
            if GROUP not in (distribution.read_text("entry_points.txt") or ""):
                continue
            name = _canonicalize_name(distribution.name)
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
                by_name.setdefault(entry.name, []).append(entry)
    return by_name


def distribution_of(entry: metadata.EntryPoint) -> str:
    """Return the name and version of the distribution that declares ``entry``."""
    assert entry.dist is not None
    return f"{entry.dist.name} {entry.dist.version}"


def load_plugin(name: str, entries: list[metadata.EntryPoint]) -> Backend:
    """Import the one plugin that claims ``name``, and validate its declaration."""
    if len(entries) > 1:
        distributions = " and ".join(sorted(distribution_of(entry) for entry in entries))
        raise PluginError(f"Backend {name!r} is claimed by {distributions}. Uninstall all but one.")
    (entry,) = entries
    subject = f"Backend {name!r} from {distribution_of(entry)}"
    try:
        value = entry.load()
    except (Exception, SystemExit) as error:
        raise PluginError(f"{subject} {_describe_load_error(entry, error)}") from error
    try:
        return value if isinstance(value, Backend) else Backend(value)
    except (TypeError, ValueError) as error:
        raise PluginError(
            f"{subject} is invalid: {entry.value} must be a Backend or a dict. {error}"
        ) from error


def _describe_load_error(entry: metadata.EntryPoint, error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        module = entry.value.partition(":")[0].strip()
        if f"{module}.".startswith(f"{error.name}."):
            return f"is stale: its module {module} is gone. Reinstall or uninstall the plugin."
        return f"failed to import, because its dependency {error.name} is missing. Install that."
    return f"failed to import {entry.value}. {type(error).__name__}: {error}"


def plugins_for_package(package: str) -> list[str]:
    """Return the plugins that are named after ``package``, ship it or require it."""
    return [
        name
        for name, packages in _packages_by_plugin(tuple(sys.path)).items()
        if package in packages
    ]


def packages_served() -> set[str]:
    """Return the packages that any installed plugin is named after, ships or requires."""
    return set().union(*_packages_by_plugin(tuple(sys.path)).values())


@lru_cache(maxsize=1)
def _packages_by_plugin(search_path: tuple[str, ...]) -> dict[str, set[str]]:
    served: dict[str, set[str]] = {}
    for name, entries in scan_entry_points().items():
        packages = served[name] = {name}
        for entry in entries:
            assert entry.dist is not None
            packages.add(re.split(r"[.:\s]", entry.value)[0])
            for requirement in (entry.dist.name, *(entry.dist.requires or ())):
                packages |= _top_level_packages(re.split(r"[^\w.-]", requirement)[0], search_path)
    return served


@lru_cache(maxsize=256)
def _top_level_packages(name: str, search_path: tuple[str, ...]) -> set[str]:
    try:
        distribution = metadata.distribution(name)
        declared = (distribution.read_text("top_level.txt") or "").split()
        return set(declared or (p.parts[0].removesuffix(".py") for p in distribution.files or ()))
    except (metadata.PackageNotFoundError, OSError, ValueError):
        return set()
