"""Rebuilds a class that derives from BMTrain's, with the same methods, on torch's bases."""

from __future__ import annotations

import types
from functools import cache
from typing import Any

import bmtrain as bmt
from torch import nn

from backendmap.plugin import get_if_imported

# The state_dict() of this class goes through BMTrain, and is empty on every rank but rank 0.
_BASE_MODEL = "model_center.model.basemodel.BaseModel"


@cache
def rebase_class(cls: type, bmt_base: type | None, replacement: type | None) -> type:
    """Return ``cls`` rebuilt on torch's bases, or ``cls`` itself if it has no BMTrain base.

    The methods stay the same. Among the bases, ``replacement`` takes the place of ``bmt_base``.
    """
    if cls is bmt_base and replacement is not None:
        return replacement
    if cls is bmt.DistributedModule or cls is get_if_imported(_BASE_MODEL):
        return nn.Module
    bases = tuple(rebase_class(base, bmt_base, replacement) for base in cls.__bases__)
    if bases == cls.__bases__:
        return cls
    # nn.Module may now come twice, or before one of its own subclasses.
    unique = list(dict.fromkeys(bases))
    kept = tuple(b for b in unique if not any(o is not b and issubclass(o, b) for o in unique))
    cell = types.CellType()
    members = {
        name: _rebind(member, cls, cell)
        for name, member in vars(cls).items()
        if name not in ("__dict__", "__weakref__", "_abc_impl")
    }

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        if type(self) is not rebased:
            return object.__reduce_ex__(self, protocol)  # type: ignore[return-value]
        return new_rebased_instance, (cls, bmt_base, replacement), self.__getstate__()

    members |= {"__qualname__": cls.__qualname__, "__reduce_ex__": reduce}
    rebased: type = type(cls)(cls.__name__, kept, members)
    cell.cell_contents = rebased
    return rebased


def new_rebased_instance(cls: type, bmt_base: type | None, replacement: type | None) -> object:
    """Return an uninitialised instance of a rebased class.

    Pickled models name this function; see ``_compat/pickles.py``.
    """
    return object.__new__(rebase_class(cls, bmt_base, replacement))


def _rebind(member: Any, cls: type, cell: types.CellType) -> Any:
    """Return a method whose ``super()`` starts from the class in ``cell``, not from ``cls``."""
    if isinstance(member, property):
        fget, fset, fdel = (_rebind(f, cls, cell) for f in (member.fget, member.fset, member.fdel))
        return property(fget, fset, fdel)
    if isinstance(member, classmethod | staticmethod):
        return type(member)(_rebind(member.__func__, cls, cell))
    if not isinstance(member, types.FunctionType):
        return member
    closure = tuple(_rebind_cell(old, member, cls, cell) for old in member.__closure__ or ())
    code, names = member.__code__, member.__globals__
    if "super" in code.co_names and names.get(cls.__name__) is cls:  # super(Name, self)
        names = _GlobalsOverlay(names, cls.__name__, cell)
    copy = types.FunctionType(code, names, member.__name__, member.__defaults__, closure)
    copy.__kwdefaults__ = member.__kwdefaults__
    vars(copy).update(vars(member))
    return copy


def _rebind_cell(
    old: types.CellType, owner: Any, cls: type, cell: types.CellType
) -> types.CellType:
    try:
        value = old.cell_contents
    except ValueError:
        return old
    if value is cls:
        return cell
    # A decorator, such as torch.no_grad(), keeps the method in its closure.
    if value is getattr(owner, "__wrapped__", old):
        return types.CellType(_rebind(value, cls, cell))
    return old


class _GlobalsOverlay(dict[str, Any]):
    """A module's globals, in which the name of a class resolves to its rebased class."""

    def __init__(self, names: dict[str, Any], name: str, cell: types.CellType) -> None:
        super().__init__({key: names[key] for key in ("__builtins__", "__name__") if key in names})
        self._names, self._name, self._cell = names, name, cell

    def __missing__(self, key: str) -> Any:
        return self._cell.cell_contents if key == self._name else self._names[key]
