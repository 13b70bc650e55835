"""References to meshes, such as "mesh[0]", for types that are written before any mesh exists."""

from __future__ import annotations

import atexit
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from backendmap.core.imports import isinstance_by_name
from backendmap.core.messages import format_choices
from backendmap.layout.errors import LayoutError, short_repr
from backendmap.layout.mesh import TORCH_MESH, Mesh

_REFERENCE = re.compile(r"([^\W\d]\w{0,99})\s*(?:\[\s*([0-9]{1,9})\s*\])?")

_active_scope: ContextVar[Mapping[str, Mesh]] = ContextVar("meshes")
# The main thread's scopes, innermost last. On a GPU, autograd recomputes in a thread of its own.
_main_thread_scopes: list[Mapping[str, Mesh]] = [{}]


@contextmanager
def mesh_scope(**meshes: Any) -> Iterator[None]:
    """Context manager: name meshes, so that types and operations within can refer to them.

    Scopes nest. A thread that has opened none sees the main thread's.

    Args:
        **meshes: a ``Mesh`` or torch's ``DeviceMesh``, or a list of them, for each name.
            ``mesh=[a, b]`` gives the references "mesh[0]" and "mesh[1]", and ``tp=c`` gives "tp".

    Yields:
        None. The references hold until the ``with`` block ends.

    Raises:
        LayoutError: a value is not a mesh.
    """
    outer = _current_scope()
    table = {key: mesh for key, mesh in outer.items() if key.partition("[")[0] not in meshes}
    for name, given in meshes.items():
        if isinstance(given, list | tuple):
            table |= {f"{name}[{number}]": as_mesh(mesh) for number, mesh in enumerate(given)}
        else:
            table[name] = table[f"{name}[0]"] = as_mesh(given)
    shared = _main_thread_scopes if threading.current_thread() is threading.main_thread() else []
    shared.append(table)
    token = _active_scope.set(table)
    try:
        yield
    finally:
        _active_scope.reset(token)
        shared[:] = [other for other in shared if other is not table]


def _current_scope() -> Mapping[str, Mesh]:
    in_main = threading.current_thread() is threading.main_thread()
    return _active_scope.get({} if in_main else _main_thread_scopes[-1])


@lru_cache(maxsize=256)
def normalize_reference(text: str) -> str:
    """Return a mesh reference in its canonical spelling, or raise if it is malformed."""
    found = _REFERENCE.fullmatch(text.lstrip("\ufeff").strip())
    if found is None:
        raise LayoutError(
            f'Expected a mesh, or a reference to one such as "mesh[0]", found {short_repr(text)}.'
        )
    if found[1] in ("R", "S", "P"):
        raise LayoutError(
            f"Expected a mesh, found the placement {short_repr(text)}. Put the mesh before it, or "
            f"write placement={short_repr(text)}."
        )
    return found[1] if found[2] is None else f"{found[1]}[{int(found[2])}]"


def as_mesh(given: object) -> Mesh:
    """Return the mesh that a Mesh, torch's DeviceMesh or a reference stands for."""
    if isinstance(given, Mesh):
        return given
    if isinstance(given, str):
        key, table = normalize_reference(given), _current_scope()
        if key not in table:
            name = key.partition("[")[0]
            known = any(other.partition("[")[0] == name for other in table)
            hint = "" if known else f" Make the call inside `with mesh_scope({name}=[...]):`."
            raise LayoutError(
                f"No open scope has the mesh {key!r}. {format_choices(key, list(table))}{hint}"
            )
        return table[key]
    if not isinstance_by_name(given, TORCH_MESH):
        raise LayoutError(f"Expected a mesh from device_mesh(), found {short_repr(given)}.")
    return _from_torch(given, id(given))


@lru_cache(maxsize=256)
def _from_torch(mesh: Any, _identity: int) -> Mesh:
    """Convert a DeviceMesh, cached by identity: equal ones may have different process groups."""
    return Mesh.from_torch(mesh)


# The cached DeviceMeshes hold process groups, which must be destroyed before the interpreter is.
atexit.register(_from_torch.cache_clear)
