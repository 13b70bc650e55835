"""Which backend an object belongs to, across all of them."""

from __future__ import annotations

import sys
import warnings
from functools import cache, lru_cache

from backendmap.core import discovery
from backendmap.core.discovery import BUILT_IN, NATIVE_BACKEND
from backendmap.core.errors import PluginError
from backendmap.core.imports import get_if_imported, import_object
from backendmap.core.mapping import BackendMapping, trim_cache
from backendmap.core.type_check import mro_distance

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

_by_class: dict[tuple[type, bool, int, int], tuple[bool, str | None]] = {}


@cache
def get_mapping(name: str) -> BackendMapping:
    """Return the library's own mapping of a backend, which nobody edits."""
    return BackendMapping(name)


def known_backends() -> list[str]:
    """Return the built-in backends and the plugins loaded so far, the plain one first."""
    return list(dict.fromkeys([*BUILT_IN, *discovery.loaded]))


@cache
def get_component(name: str, which: Literal["storage", "runtime"]) -> Any:
    """Return a backend's storage or runtime, importing its framework; None if it has none."""
    declared = discovery.get_backend(name)
    path = declared._parts.get(which)
    if path is None:
        return None
    cls = import_object(path, name, declared._packages)
    interface = f"backendmap.plugin.{which.title()}"
    if not (isinstance(cls, type) and issubclass(cls, discovery.import_required(interface))):
        raise PluginError(
            f"Backend {name!r} is invalid: its {which}, {path}, must be a subclass of {interface}."
        )
    made = cls()
    made.backend = name
    return made


def backend_of(obj: object) -> str | None:
    """Return the most specific backend that knows the class of ``obj``, or None."""
    is_parameter = get_mapping(NATIVE_BACKEND).check_type(obj, "parameter")
    if is_parameter and any(name[0] != "_" for name in vars(obj)):
        # A framework has marked it, and its class does not say which.
        _load_plugins_in_use(len(sys.modules))
    # An import or a new plugin may overturn an answer.
    key = type(obj), is_parameter, len(sys.modules), len(discovery.loaded)
    answer = _by_class.get(key)
    if answer is None:
        for base in type(obj).__mro__:
            _load_plugins_for(base.__module__)
        answer = trim_cache(_by_class)[key] = _class_decides(type(obj)), _claimant(obj)
    return answer[1] if answer[0] else _claimant(obj)


def _class_decides(cls: type) -> bool:
    """Whether no backend looks at an instance, beyond torch's own test for a parameter."""
    torchs = type(get_if_imported("torch.nn.Parameter"))
    for own in map(get_mapping, known_backends()):
        looked_at = list(map(get_if_imported, own._declared._decide))
        for match in (own._match(cls, kind) for kind in own):
            asked = (type(base) is not torchs or base in looked_at for base, _ in match.tests)
            if any(asked) or not match.settled:
                return False
    return True


def _claimant(obj: object) -> str | None:
    cls, plain = type(obj), get_mapping(NATIVE_BACKEND)
    claims = [
        (mro_distance(cls, base), name)
        for name in known_backends()[1:]
        if name not in BUILT_IN
        or not sys.modules.keys().isdisjoint(get_mapping(name)._declared._packages)
        for kind in get_mapping(name)
        if get_mapping(name).check_type(obj, kind)
        for base in get_mapping(name)._bases(obj, kind)
        # A backend that reuses a plain class has a claim only on the parameters that it picks.
        if not any(base in plain._bases(obj, other) for other in plain)
        or (
            kind == "parameter"
            and base in map(get_if_imported, get_mapping(name)._declared._decide)
        )
    ]
    if claims:
        return min(claims)[1]
    return NATIVE_BACKEND if any(plain.check_type(obj, kind) for kind in plain) else None


def kind_of(obj: object) -> str | None:
    """Return the kind of ``obj`` in the most specific backend that knows it, or None.

    No framework is imported. A plugin is, if it serves the package that defines the object's
    class: see docs/backends.md.
    """
    owner = backend_of(obj)
    return None if owner is None else get_mapping(owner).kind_of(obj)


@lru_cache(maxsize=1)
def _load_plugins_in_use(imported: int) -> None:
    from backendmap.core import plugins

    for package in plugins.packages_served():
        if package in sys.modules:
            _load_plugins_for(package)


@cache
def _load_plugins_for(module: str) -> None:
    package = str(module).partition(".")[0]
    if package in ("builtins", "__main__", "backendmap") or any(
        package in discovery.get_backend(name)._packages for name in BUILT_IN
    ):
        return

    from backendmap.core import plugins

    for name in plugins.plugins_for_package(package):
        try:
            discovery.get_backend(name)
        except PluginError as error:
            warnings.warn(f"{error} Its classes are taken for plain ones.", stacklevel=2)
