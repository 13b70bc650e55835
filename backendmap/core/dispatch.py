"""Dispatch from an object to the backend that it belongs to."""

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
    """Return the library's shared mapping of a backend. Callers must not edit it."""
    return BackendMapping(name)


def known_backends() -> list[str]:
    """Return the built-in backends and the plugins loaded so far, the native backend first."""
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
    component = cls()
    component.backend = name
    return component


def backend_of(obj: object) -> str | None:
    """Return the most specific backend that knows the class of ``obj``, or None."""
    is_parameter = get_mapping(NATIVE_BACKEND).check_type(obj, "parameter")
    if is_parameter and _may_be_managed(obj):
        _load_plugins_in_use(len(sys.modules))
    # An import or a new plugin may invalidate a cached answer.
    key = type(obj), is_parameter, len(sys.modules), len(discovery.loaded)
    answer = _by_class.get(key)
    if answer is None:
        for base in type(obj).__mro__:
            _load_plugins_for(base.__module__)
        answer = trim_cache(_by_class)[key] = _depends_only_on_class(type(obj)), _best_backend(obj)
    return answer[1] if answer[0] else _best_backend(obj)


def _may_be_managed(parameter: Any) -> bool:
    """Whether a framework may have tagged a parameter, or may keep a float32 master copy of it."""
    return any(name[0] != "_" for name in vars(parameter)) or parameter.dtype.itemsize < 4


def _depends_only_on_class(cls: type) -> bool:
    """Whether no backend inspects instances of ``cls``, beyond torch's own Parameter check."""
    parameter_meta = type(get_if_imported("torch.nn.Parameter"))
    for mapping in map(get_mapping, known_backends()):
        inspected = list(map(get_if_imported, mapping._declared._decide))
        for match in (mapping._match(cls, kind) for kind in mapping):
            needs_instance = (
                type(base) is not parameter_meta or base in inspected for base, _ in match.tests
            )
            if any(needs_instance) or not match.settled:
                return False
    return True


def _best_backend(obj: object) -> str | None:
    cls, native = type(obj), get_mapping(NATIVE_BACKEND)
    candidates = [
        (mro_distance(cls, base), name)
        for name in known_backends()[1:]
        if name not in BUILT_IN
        or not sys.modules.keys().isdisjoint(get_mapping(name)._declared._packages)
        for kind in get_mapping(name)
        if get_mapping(name).check_type(obj, kind)
        for base in get_mapping(name)._bases(obj, kind)
        # A backend that reuses a native class matches only the parameters that its `decide` picks.
        if not any(base in native._bases(obj, other) for other in native)
        or (
            kind == "parameter"
            and base in map(get_if_imported, get_mapping(name)._declared._decide)
        )
    ]
    if candidates:
        return min(candidates)[1]
    return NATIVE_BACKEND if any(native.check_type(obj, kind) for kind in native) else None


def kind_of(obj: object) -> str | None:
    """Return the kind of ``obj`` in the most specific backend that knows it, or None.

    No framework is imported. A plugin is, if it serves the package that defines the object's
    class: see docs/reference/plugins.md.

    Args:
        obj: any object, usually a module or a parameter.

    Returns:
        A kind such as "linear", "module" or "parameter"; None if no backend knows the object.
    """
    backend = backend_of(obj)
    return None if backend is None else get_mapping(backend).kind_of(obj)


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
            warnings.warn(f"{error} Its classes are treated as native ones.", stacklevel=2)
