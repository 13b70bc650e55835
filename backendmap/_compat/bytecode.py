"""Scanning the bytecode of ``forward``, to find how it uses its submodules."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from types import CodeType, FunctionType


def forward_code_objects(
    cls: type, *, parents: bool = False
) -> Iterator[tuple[FunctionType, CodeType]]:
    """Yield the code of ``forward`` and of each method that it names, with its function.

    With ``parents``, a method that calls its own name on ``super()`` is followed there.
    """
    pending, seen = ["forward"], {"forward"}
    while pending:
        name = pending.pop()
        for method in (vars(base)[name] for base in cls.__mro__ if name in vars(base)):
            if isinstance(method, FunctionType):
                method = inspect.unwrap(method)
            if not isinstance(method, FunctionType):
                break
            for code in with_nested(method.__code__):
                yield method, code
                pending += set(code.co_names) - seen
                seen.update(code.co_names)
            if not (parents and {"super", name} <= set(method.__code__.co_names)):
                break


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of the functions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def _chains(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """Yield the instructions of each chain of attribute accesses."""
    instructions = (i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG")
    chains = groupby(instructions, lambda i: i.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return (list(chain) for is_access, chain in chains if is_access)


def _attribute_chains(cls: type) -> Iterator[str]:
    """Yield each chain of attribute accesses in the forward pass, as ".one.two."."""
    for _, code in forward_code_objects(cls, parents=True):
        yield from (f".{'.'.join(i.argval for i in chain)}." for chain in _chains(code))


def called_paths(code: CodeType) -> set[str]:
    """Return each dotted ``path`` for which the code has ``something.path(...)``."""
    return {
        ".".join(i.argval for i in chain)
        for chain in _chains(code)
        # From Python 3.12, LOAD_ATTR has a flag for a call, which its description shows.
        if chain[-1].opname == "LOAD_METHOD" or "NULL|self" in chain[-1].argrepr
    }


def has_branch(code: CodeType) -> bool:
    """Whether the code may skip some of its instructions, other than by an empty loop."""
    return any("_IF_" in instruction.opname for instruction in dis.get_instructions(code))


def assigns_attribute(code: CodeType, name: str) -> bool:
    """Whether the code has ``something.name = ...``, or spells the name as ``setattr`` takes it."""
    stores = (i.argval for i in dis.get_instructions(code) if i.opname == "STORE_ATTR")
    return name in stores or ("setattr" in code.co_names and name in code.co_consts)


def condition_operands(code: CodeType) -> Iterator[set[object]]:
    """Yield the names and the constants of each line that compares or branches."""
    lines: list[list[dis.Instruction]] = [[]]
    for instruction in dis.get_instructions(code):
        lines += [[]] if instruction.starts_line else []
        lines[-1].append(instruction)
    for line in lines:
        if any(i.opname in ("COMPARE_OP", "CONTAINS_OP") or "_IF_" in i.opname for i in line):
            loaded = (i.argval for i in line if "LOAD_" in i.opname)
            values = (v for x in loaded for v in (x if isinstance(x, tuple | frozenset) else [x]))
            yield {value for value in values if isinstance(value, str | int | float)}


@lru_cache(maxsize=1024)
def weights_read_directly(cls: type) -> frozenset[str]:
    """Return each dotted ``path`` for which the forward pass has ``self.path.weight`` or bias."""
    found = set()
    for chain in _attribute_chains(cls):
        for name in (".weight.", ".bias."):
            path, used, rest = chain.partition(name)
            if used and path and rest != "device.":
                found.add(path.strip("."))
    return frozenset(found)


@lru_cache(maxsize=1024)
def reads_directly(cls: type, path: str) -> bool:
    """Whether the forward pass has ``self.path``, for more than that tensor's metadata."""
    uses = (chain.partition(f".{path}.") for chain in _attribute_chains(cls))
    return any(used and rest not in ("device.", "dtype.", "shape.") for _, used, rest in uses)


@lru_cache(maxsize=1024)
def layers_never_called(cls: type) -> frozenset[str]:
    """Return the paths of ``weights_read_directly`` whose layer and parents are never used."""
    bare = {chain.strip(".") for chain in _attribute_chains(cls)}
    return frozenset(
        path
        for path in weights_read_directly(cls)
        if not any(path == used or path.startswith(f"{used}.") for used in bare)
    )


@lru_cache(maxsize=1024)
def layers_called_without_hooks(cls: type) -> frozenset[str]:
    """Return each dotted ``path`` for which the forward pass has ``self.path.forward``."""
    paths = (chain.partition(".forward.") for chain in _attribute_chains(cls))
    return frozenset(path.strip(".") for path, used, _ in paths if used and path)
