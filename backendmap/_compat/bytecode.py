"""Scanning the bytecode of ``forward``, to find how it uses its submodules."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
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
            for code in _with_nested(method.__code__):
                yield method, code
                pending += set(code.co_names) - seen
                seen.update(code.co_names)
            if not (parents and {"super", name} <= set(method.__code__.co_names)):
                break


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _attribute_chains(cls: type) -> Iterator[str]:
    """Yield each chain of attribute accesses in the forward pass, as ".one.two."."""
    for _, code in forward_code_objects(cls, parents=True):
        instructions = (
            instruction
            for instruction in dis.get_instructions(code)
            if instruction.opname != "EXTENDED_ARG"
        )
        names = (
            i.argval if i.opname in ("LOAD_ATTR", "LOAD_METHOD") else " " for i in instructions
        )
        yield from ".".join(names).split()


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
