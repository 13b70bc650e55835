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
    """What a backend calls its classes. Making one imports nothing.

    Args:
        classes: kind to the canonical class, or its dotted path.
        also: kind to the dotted paths of further classes of that kind. One ``*`` in a path
            stands for any text, and is matched against where a class is defined.
        decide: for a class that serves several kinds, its dotted path to a function that
            returns the kind of an instance, or None for one that is not the backend's.
        wraps_torch: whether the backend makes subclasses of plain layers. If so, an object that
            is both its ``module`` and a plain linear is its ``linear``, and so on.
        packages: import name to pip name, for what the backend needs installed.
        implementations: a registry's key, such as "linear", to names and dotted paths.
        storage: the dotted path of a subclass of ``backendmap.plugin.Storage``.
        runtime: the dotted path of ``backendmap.plugin.Runtime``, or of a subclass.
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
        self._also = {kind: self._further(kind, paths) for kind, paths in (also or {}).items()}
        self._decide = {qualified_name(path): choose for path, choose in (decide or {}).items()}
        self._wraps = wraps_torch
        self._packages = dict(packages or {})
        self._implementations = {
            key: _offered(key, paths) for key, paths in (implementations or {}).items()
        }
        parts = {"storage": storage, "runtime": runtime}
        self._parts = {
            which: qualified_name(path) for which, path in parts.items() if path is not None
        }

    def _further(self, kind: str, paths: Iterable[str]) -> tuple[str, ...]:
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


def _offered(key: str, paths: Mapping[str, str]) -> dict[str, str]:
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
    if not isinstance(kind, str) or not kind:
        raise TypeError(f'Expected a kind such as "linear", found {kind!r}.')
    return kind
