"""From a backend's name to its declaration: built in, or else an entry point."""

from __future__ import annotations

from backendmap.core.backend import Backend
from backendmap.core.hints import choices
from backendmap.core.paths import resolve

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PLAIN = "hf"
"""The backend of plain PyTorch, on which every other one is defined."""

BUILT_IN = {
    PLAIN: "backendmap.backends.hf.BACKEND",
    "bmt": "backendmap.backends.bmt.BACKEND",
}

loaded: dict[str, Backend] = {}

started = PLAIN
"""The backend that ``init`` started in this process, if it was called."""


def backends() -> list[str]:
    """Return the names of the built-in backends and the installed plugins. Imports none."""
    from backendmap.core import plugins

    return [*BUILT_IN, *sorted(plugins.scan().keys() - BUILT_IN.keys())]


def declaration(name: str) -> Backend:
    """Return the backend called ``name``, importing no other."""
    if not isinstance(name, str):
        raise ValueError(unknown_backend(name))
    if name not in loaded:
        loaded.setdefault(name, _load(name))
    return loaded[name]


def needed(path: str) -> Any:
    """Import a name of torch or transformers, or raise with the command that installs it."""
    return resolve(path, PLAIN, declaration(PLAIN)._packages)


def _load(name: str) -> Backend:
    if name in BUILT_IN:
        return resolve(BUILT_IN[name], name, {})

    from backendmap.core import plugins

    claims = plugins.scan().get(name)
    if not claims:
        raise ValueError(unknown_backend(name))
    return plugins.load(name, claims)


def unknown_backend(name: object) -> str:
    known = backends()
    return f"Unknown backend {name!r}. {choices(name, known)}"
