"""Scans the bytecode of a forward pass for ``isinstance`` tests against BMTrain's classes."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import bmtrain as bmt

from backendmap._compat import bytecode

# A model that is converted from BMTrain has no instances of these.
_BMT_CLASSES = (
    bmt.DistributedModule,
    bmt.DistributedParameter,
    bmt.Block,
    bmt.TransformerBlockList,
)


@cache
def find_isinstance_target(cls: type) -> type | None:
    """Return a class of BMTrain that ``forward``, or a method it calls, passes to isinstance."""
    for method, code in bytecode.forward_code_objects(cls):
        for value in _isinstance_arguments(
            code, {**method.__globals__, **_get_closure_vars(method)}
        ):
            if isinstance(value, type) and issubclass(value, _BMT_CLASSES):
                return value
    return None


def _get_closure_vars(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # An empty cell.
            found[name] = cell.cell_contents
    return found


def _isinstance_arguments(code: CodeType, names: dict[str, Any]) -> Iterator[object]:
    inside, value = False, None
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            inside |= instruction.argval == "isinstance"
            value = names.get(instruction.argval)
        elif instruction.opname == "LOAD_ATTR" and isinstance(value, ModuleType):
            value = vars(value).get(instruction.argval)
        elif instruction.opname.startswith("CALL"):
            inside = False
        if inside:
            yield from value if isinstance(value, tuple) else (value,)
