"""The functions that a module's code may call, and the closures and globals that they name."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from backendmap._compat import bytecode
from backendmap._compat.nn import forward_hooks

MISSING = object()
_IMPORT = dis.opmap["IMPORT_NAME"]
_NOT_FOLLOWED = {"torch", "numpy", "backendmap", *sys.stdlib_module_names}


def code_objects(function: FunctionType) -> list[CodeType]:
    """Return a function's code, and that of the functions that it defines."""
    return list(bytecode.with_nested(function.__code__))


def has_import(function: FunctionType) -> bool:
    """Whether a function has an ``import`` statement, whose module is not among its globals."""
    return any(_IMPORT in code.co_code[::2] for code in code_objects(function))


def named_slots(function: FunctionType) -> Iterator[tuple[Any, str]]:
    """Yield the cells, modules and classes whose attributes the function names, with each name."""
    yield from ((cell, "cell_contents") for cell in function.__closure__ or ())
    names = sorted({name for code in code_objects(function) for name in code.co_names})
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    holders: list[Any] = [module] * (module is not None)
    for holder in holders:
        for name in filter(vars(holder).__contains__, names):
            yield holder, name
            value = vars(holder)[name]
            if isinstance(value, type | ModuleType) and holder is module and is_followed(value):
                holders += [value] * (value not in holders)


def read_slot(holder: Any, name: str) -> Any:
    """Return an attribute or a cell's value, or ``MISSING``."""
    if isinstance(holder, CellType):
        with suppress(ValueError):  # It is empty.
            return holder.cell_contents
        return MISSING
    return getattr(holder, "__dict__", {}).get(name, getattr(type(holder), name, MISSING))


def is_followed(value: Any) -> bool:
    """Whether a function, class or module is outside torch, numpy and the standard library."""
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(name).partition(".")[0] not in _NOT_FOLLOWED


def _functions_in(values: Iterable[Any]) -> Iterator[FunctionType]:
    for value in values:
        if isinstance(value, MethodType | staticmethod | classmethod):
            yield from _functions_in([value.__func__])
        elif isinstance(value, partial):
            yield from _functions_in([value.func])
        elif isinstance(value, FunctionType):
            yield from [value] * is_followed(value)
        elif isinstance(value, type) and hasattr(value, "backward") and is_followed(value):
            yield from _functions_in(getattr(value, name, None) for name in ("forward", "backward"))


def _with_callees(functions: Iterable[FunctionType]) -> list[FunctionType]:
    found = list(dict.fromkeys(functions))
    for function in found:
        values = (read_slot(*slot) for slot in named_slots(function))
        found += [each for each in dict.fromkeys(_functions_in(values)) if each not in found]
    return found


@lru_cache(maxsize=1024)
def methods_and_callees(cls: type) -> tuple[list[FunctionType], list[FunctionType]]:
    """Return ``forward`` with the methods that it names, and the functions that those may call."""
    pairs = bytecode.forward_code_objects(cls, parents=True)
    methods = list(dict.fromkeys(_functions_in(method for method, _ in pairs)))
    return methods, _with_callees(methods)[len(methods) :]


def attached_functions(module: nn.Module, *, hooks: bool = True) -> list[FunctionType]:
    """Return the functions in a module's attributes and hooks, and those that they may call."""
    values = (*vars(module).values(), *(forward_hooks(module) if hooks else ()))
    return _with_callees(_functions_in(filter(callable, values)))
