"""The declaration of a backend."""

from __future__ import annotations

from collections.abc import Mapping

from backendmap.core.imports import qualified_name
from backendmap.core.kinds import NORMS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any


class Backend:
    """The declaration of a backend: its classes, storage and runtime. Imports nothing.

    Args:
        classes: maps each kind to its canonical class, or to that class's dotted path.
        also: maps a kind to the dotted paths of further classes of that kind. One ``*`` in a path
            stands for any text, and is matched against where a class is defined.
        decide: for a class that serves several kinds, maps its dotted path to a function that
            returns the kind of an instance, or None for one that is not the backend's.
        wraps_torch: whether the backend subclasses torch's own layers. If so, an object that is
            both its ``module`` and a native linear is its ``linear``, and so on.
        packages: maps import names to pip names, for the packages that the backend needs.
        implementations: maps a registry's key, such as "linear", to ``{name: dotted path}``.
        storage: the dotted path of a subclass of ``backendmap.plugin.Storage``.
        runtime: the dotted path of ``backendmap.plugin.Runtime``, or of a subclass.

    Raises:
        TypeError: ``classes`` is not a mapping, or is empty with no ``implementations``; or a kind,
            a class or a table of implementations is malformed.
        ValueError: a dotted path is malformed, ``also`` has a kind that ``classes`` lacks, or
            norms are listed under another key than "norm".
    """

    # Not a dataclass: importing `dataclasses` would double the time to make a mapping.
    __slots__ = (
        "_also",
        "_classes",
        "_decide",
        "_implementations",
        "_packages",
        "_parts",
        "_wraps",
    )

    def __init__(
        self,
        classes: Mapping[str, str | type],
        *,
        also: Mapping[str, Iterable[str]] | None = None,
        decide: Mapping[str, Callable[[Any], str | None]] | None = None,
        wraps_torch: bool = False,
        packages: Mapping[str, str] | None = None,
        implementations: Mapping[str, Mapping[str, str]] | None = None,
        storage: str | None = None,
        runtime: str | None = None,
    ) -> None:
        if not isinstance(classes, Mapping) or not (classes or implementations):
            raise TypeError(f'Expected a dict {{kind: "dotted.path"}}, found {classes!r}.')
        self._classes = {
            normalize_kind(kind): target if isinstance(target, type) else qualified_name(target)
            for kind, target in classes.items()
        }
        self._also = {
            kind: self._normalize_also(kind, paths) for kind, paths in (also or {}).items()
        }
        self._decide = {qualified_name(path): choose for path, choose in (decide or {}).items()}
        self._wraps = wraps_torch
        self._packages = dict(packages or {})
        self._implementations = {
            key: _normalize_implementations(key, paths)
            for key, paths in (implementations or {}).items()
        }
        components = {"storage": storage, "runtime": runtime}
        self._parts = {
            which: qualified_name(path) for which, path in components.items() if path is not None
        }

    def _normalize_also(self, kind: str, paths: Iterable[str]) -> tuple[str, ...]:
        if kind not in self._classes:
            raise ValueError(
                f"`also` names the kind {kind!r}, which `classes` lacks. Add it there."
            )
        listed = [paths] if isinstance(paths, str) else paths
        return tuple(
            path if isinstance(path, str) and path.count("*") == 1 else qualified_name(path)
            for path in listed
        )

    def __repr__(self) -> str:
        return f"Backend({self._classes!r})"


def _normalize_implementations(key: str, paths: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(paths, Mapping) or not all(
        isinstance(name, str) and name and "." not in name for name in paths
    ):
        raise TypeError(
            f'Expected implementations[{key!r}] to be a dict {{name: "dotted.path"}} whose names '
            f"have no dot, found {paths!r}."
        )
    if key in NORMS:
        raise ValueError(f'Implementations of {key!r} belong under the key "norm". Move them.')
    return {name: qualified_name(path) for name, path in paths.items()}


def normalize_kind(kind: object) -> str:
    """Return ``kind``, or raise a TypeError unless it is a non-empty string."""
    if not isinstance(kind, str) or not kind:
        raise TypeError(f'Expected a kind such as "linear", found {kind!r}.')
    return kind
