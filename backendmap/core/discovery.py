"""From a backend's name to its declaration: built in, or else an entry point."""

from __future__ import annotations

from backendmap.core.backend import Backend
from backendmap.core.imports import import_object
from backendmap.core.messages import format_choices

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NATIVE_BACKEND = "hf"
"""The backend of plain PyTorch, on which every other one is defined."""

BUILT_IN = {
    NATIVE_BACKEND: "backendmap.backends.hf.BACKEND",
    "bmt": "backendmap.backends.bmt.BACKEND",
}

loaded: dict[str, Backend] = {}

active_backend = NATIVE_BACKEND
"""The backend that ``init`` started in this process, if it was called."""


def backends() -> list[str]:
    """Return the names of the built-in backends and the installed plugins. Imports none."""
    from backendmap.core import plugins

    return [*BUILT_IN, *sorted(plugins.scan_entry_points().keys() - BUILT_IN.keys())]


def get_backend(name: str) -> Backend:
    """Return the backend called ``name``, importing no other."""
    if not isinstance(name, str):
        raise ValueError(unknown_backend(name))
    if name not in loaded:
        loaded.setdefault(name, _load(name))
    return loaded[name]


def import_required(path: str) -> Any:
    """Import a name of torch or transformers, or raise with the command that installs it."""
    return import_object(path, NATIVE_BACKEND, get_backend(NATIVE_BACKEND)._packages)


def _load(name: str) -> Backend:
    if name in BUILT_IN:
        return import_object(BUILT_IN[name], name, {})

    from backendmap.core import plugins

    claims = plugins.scan_entry_points().get(name)
    if not claims:
        raise ValueError(unknown_backend(name))
    return plugins.load_plugin(name, claims)


def unknown_backend(name: object) -> str:
    known = backends()
    return f"Unknown backend {name!r}. {format_choices(name, known)}"
