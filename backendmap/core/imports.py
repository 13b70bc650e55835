"""Dotted paths: importing what one names, or looking it up without importing anything."""

from __future__ import annotations

import sys

from backendmap.core.errors import BackendImportError, BackendNotInstalledError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

_ModuleType = type(sys)

ABSENT = object()
"""The path's module is not imported. That holds until ``sys.modules`` changes."""
PENDING = object()
"""The module is there, but the name is not: it is half imported, or binds names lazily."""


def qualified_name(target: str | type) -> str:
    """Return the dotted path of a class, or check and normalise one given as text."""
    if isinstance(target, type):
        return f"{target.__module__}.{target.__qualname__}"
    if not isinstance(target, str):
        raise TypeError(
            f"Expected a class or its dotted path, found an instance of {type(target).__name__}. "
            "Pass its type()."
        )
    path = target.strip().replace(":", ".")
    parts = path.split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise ValueError(f'Expected a dotted path such as "package.Class", found {target!r}.')
    return path


def _namespace(holder: object) -> Mapping[str, Any]:
    # Lazy modules import on any ordinary attribute access, `__dict__` included.
    if issubclass(type(holder), _ModuleType):
        return object.__getattribute__(holder, "__dict__")
    return getattr(holder, "__dict__", {})


def get_if_imported(path: str) -> object:
    """Return the object at a dotted path if it is already imported. Never imports or raises.

    Args:
        path: a dotted path such as "torch.nn.Linear".

    Returns:
        The object, or a sentinel that is neither None nor a class: ``ABSENT`` if its module is not
            imported, and ``PENDING`` if the module is imported but does not have the name yet.
    """
    parts = path.split(".")
    for module_length in range(len(parts) - 1, 0, -1):
        found = sys.modules.get(".".join(parts[:module_length]))
        if found is not None:
            break
    else:
        return ABSENT
    for position in range(module_length, len(parts)):
        names = _namespace(found)
        if parts[position] not in names:
            submodule = "__path__" in names and position < len(parts) - 1
            return ABSENT if submodule else PENDING
        found = names[parts[position]]
    return found


def isinstance_by_name(obj: object, path: str) -> bool:
    """Whether the type of ``obj`` is a subclass of the class at a dotted path. Never imports.

    Args:
        obj: any object.
        path: a dotted path such as "torch.nn.Linear".

    Returns:
        The result of ``issubclass(type(obj), cls)``; False if the class is not imported.
    """
    cls = get_if_imported(path)
    return isinstance(cls, type) and issubclass(type(obj), cls)


def is_lazy_export(path: str, cls: type) -> bool:
    """Whether ``path`` names ``cls`` through a package that binds its exports on first use."""
    package, _, name = path.rpartition(".")
    module = sys.modules.get(package)
    return (
        cls.__qualname__ == name
        and str(cls.__module__).startswith(package + ".")
        and (hasattr(type(module), "__getattr__") or "__getattr__" in _namespace(module))
        and not getattr(_namespace(module).get("__spec__"), "_initializing", False)
    )


def _import(path: str) -> Any:
    # From the top down, so that threads take Python's import locks in one order.
    name, *rest = path.split(".")
    __import__(name)
    found = sys.modules[name]
    for position, part in enumerate(rest, 1):
        name = f"{name}.{part}"
        if position < len(rest) and (name in sys.modules or not hasattr(found, part)):
            __import__(name)
            found = sys.modules[name]
        else:
            found = getattr(found, part)
    return found


def import_object(path: str, backend: str, packages: Mapping[str, str]) -> Any:
    """Import what ``path`` names; ``packages`` maps the backend's imports to their pip names."""
    top = path.partition(".")[0]
    try:
        return _import(path)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing is not None and (missing == top or missing in packages):
            raise _not_installed_error(missing, backend, packages) from error
        from backendmap.core.nccl import explain_import_error

        culprit = _innermost_package(error, packages) or top
        raise BackendImportError(
            f"Backend {backend!r}: {culprit} is installed but failed to import {path}. "
            f"{type(error).__name__}: {error}{explain_import_error(error)}",
            name=culprit,
        ) from error


def _not_installed_error(
    missing: str, backend: str, packages: Mapping[str, str]
) -> BackendNotInstalledError:
    from importlib.util import find_spec

    wanted = [
        requirement
        for name, requirement in packages.items()
        if name == missing or (sys.modules.get(name) is None and find_spec(name) is None)
    ]
    command = " ".join(wanted if missing in packages else [missing.replace("_", "-")])
    return BackendNotInstalledError(
        f"Backend {backend!r} needs {missing}, which is not installed. Run: pip install {command}",
        name=missing,
    )


def _innermost_package(error: BaseException, packages: Mapping[str, str]) -> str | None:
    culprit, trace = None, error.__traceback__
    while trace is not None:
        top = trace.tb_frame.f_globals.get("__name__", "").partition(".")[0]
        if top in packages:
            culprit = top
        trace = trace.tb_next
    return culprit
