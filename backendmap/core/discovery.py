"""Finding a backend's declaration by name: built in, or else from an entry point."""

from __future__ import annotations

from backendmap.core.backend import Backend
from backendmap.core.imports import import_object
from backendmap.core.messages import format_choices

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NATIVE_BACKEND = "hf"
"""The backend of native PyTorch, relative to which every other backend is defined."""

BUILT_IN = {
    NATIVE_BACKEND: "backendmap.backends.hf.BACKEND",
    "bmt": "backendmap.backends.bmt.BACKEND",
}

loaded: dict[str, Backend] = {}

active_backend = NATIVE_BACKEND
"""The backend that ``init`` started in this process, if it was called."""


def backends() -> list[str]:
    """Return the names of the built-in backends and the installed plugins. Imports none.

    Returns:
        The built-in names, then those of the plugins in alphabetical order.
    """
    from backendmap.core import plugins

    return [*BUILT_IN, *sorted(plugins.scan_entry_points().keys() - BUILT_IN.keys())]


def get_backend(name: str) -> Backend:
    """Return the declaration of the backend called ``name``, importing no other plugin."""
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

    entry_points = plugins.scan_entry_points().get(name)
    if not entry_points:
        raise ValueError(unknown_backend(name))
    return plugins.load_plugin(name, entry_points)


def unknown_backend(name: object) -> str:
    """Return the error message for a name that no backend has."""
    known = backends()
    return f"Unknown backend {name!r}. {format_choices(name, known)}"
