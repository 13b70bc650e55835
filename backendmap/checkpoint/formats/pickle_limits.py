"""Limits on a pickle's memory and time. One that runs no code can still ask for much of both."""

from __future__ import annotations

import mmap
import pickletools
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from backendmap.checkpoint.io.reader import FileReader
from backendmap.core import parse_limit
from backendmap.core.paths import AnyPath

# A pickle nests a few levels for each of its values' levels, and a few more for a tensor.
_MAX_DEPTH = 100
_OPCODE_BYTES = 96
_PUTS = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}
_GETS = {"GET", "BINGET", "LONG_BINGET", "DUP"}
_UPDATES = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}


@dataclass(slots=True)
class _Value:
    """A value on the unpickler's stack. ``size`` counts a shared item each time that it occurs."""

    size: int
    depth: int = 0
    is_shared: bool = False


def read_pickle(reader: FileReader, start: int, length: int) -> tuple[bytes, int]:
    """Return a pickle's bytes, and about how many its values take. Raise if that is too many."""
    parse_limit.check_memory(reader.path, parse_limit.COPIES * length)
    data = bytes(reader.read(start, length))
    try:
        return data, _measure(reader.path, data)
    except RecursionError:
        raise reader.corrupt("its values are nested too deeply, or contain themselves") from None
    except LookupError:
        raise reader.corrupt("its pickle refers to a value that it does not hold") from None


def _measure(path: AnyPath, data: bytes) -> int:
    """Follow the unpickler's stack without building anything, and return the values' size."""
    stack: list[_Value] = []
    marks: list[int] = []
    memo: dict[object, _Value] = {}
    total = limit = 0
    for opcode, argument, _ in pickletools.genops(data):
        size = _OPCODE_BYTES + (len(argument) if isinstance(argument, str | bytes) else 0)
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name in _PUTS:
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name in _GETS:
            value = stack[-1] if argument is None else memo[argument]
            value.is_shared, size = True, value.size
            stack.append(value)
        else:
            items = _pop_operands(opcode, stack, marks)
            value = items.pop(0) if opcode.name in _UPDATES else _Value(size)
            for item in items:
                value.size += item.size
                value.depth = max(value.depth, item.depth + 1)
            # Only a value that contains itself is referred to before it is complete.
            if value.is_shared or value.depth > _MAX_DEPTH:
                raise RecursionError
            if opcode.stack_after:
                stack.append(value)
        if (total := total + size) > limit:
            limit = parse_limit.check_memory(path, total)
    return total


def _pop_operands(
    opcode: pickletools.OpcodeInfo, stack: list[_Value], marks: list[int]
) -> list[_Value]:
    if pickletools.markobject in opcode.stack_before:
        start = marks.pop() - opcode.stack_before.index(pickletools.markobject)
    else:
        start = len(stack) - len(opcode.stack_before)
    items = stack[start:]
    del stack[start:]
    return items


@contextmanager
def limit_memory(path: AnyPath, expected: int = 0) -> Iterator[None]:
    """Raise if the body allocates far more than ``expected`` bytes, as ``bytearray(n)`` can.

    The limit holds for the whole process, which suits the command line: nothing else opens pickles.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux":
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = data_pages * mmap.PAGESIZE + max(parse_limit.base_limit(), expected)
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    except MemoryError:
        raise parse_limit.too_large(path) from None
