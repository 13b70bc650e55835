"""Symbolic sizes such as "batch" and "2 * n + 1". They are parsed here, never run as Python."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple, NoReturn

from backendmap.layout.chunking import ChunkPath, chunk_range
from backendmap.layout.errors import LayoutError, short_repr

MAX_TEXT = 200

_TOKEN = re.compile(r"[0-9]+|[^\W\d]\w*|//|\S")
_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%"}


def _divide_exactly(dividend: int, divisor: int) -> int:
    if dividend % divisor:
        raise ArithmeticError
    return dividend // divisor


_APPLY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide_exactly,
    "//": operator.floordiv,
    "%": operator.mod,
}


class Operation(NamedTuple):
    """A binary arithmetic operation on two sizes."""

    sign: str
    left: Size
    right: Size


Size = int | str | Operation
"""A number, a symbol, or arithmetic on two sizes."""


@lru_cache(maxsize=1024)
def parse_size(text: str) -> Size:
    """Return the size that a text stands for, or raise a LayoutError."""
    # Without the spaces, which `format_size` adds.
    if (length := len(text) - text.count(" ")) > MAX_TEXT:
        raise LayoutError(f"Expected a size of at most {MAX_TEXT} characters, found {length}.")
    tokens = _TOKEN.findall(text.lstrip("\ufeff"))

    def refuse(place: str = "") -> NoReturn:
        raise LayoutError(
            f"Cannot read the size {short_repr(text)}{place}. "
            "Use names, integers, parentheses and + - * / // %."
        ) from None

    # Python parses a placeholder for each atom, since it would refuse "in" or "007" as one.
    atoms: dict[str, Size] = {}
    for index, token in enumerate(tokens):
        if (is_number := token.isascii() and token.isdigit()) or token.isidentifier():
            tokens[index] = f"atom{index}"
            atoms[tokens[index]] = int(token) if is_number else token
        elif token not in (*_APPLY, "(", ")"):
            refuse(f" at {token!r}")

    def convert(node: ast.expr) -> Size:
        if isinstance(node, ast.BinOp):
            return Operation(_SIGNS[type(node.op)], convert(node.left), convert(node.right))
        return atoms[node.id] if isinstance(node, ast.Name) else refuse()

    try:
        return convert(ast.parse(" ".join(tokens), mode="eval").body)
    except (SyntaxError, MemoryError):  # The parser raises MemoryError if nested too deeply.
        refuse()


def format_size(size: Size, level: int = 0) -> str:
    """Return a size's canonical text, parenthesised if its precedence is below ``level``."""
    if not isinstance(size, Operation):
        return str(size)
    own = int(size.sign not in "+-")
    text = f"{format_size(size.left, own)} {size.sign} {format_size(size.right, own + 1)}"
    return f"({text})" if own < level else text


def symbols_in(size: Size) -> Iterator[str]:
    """Yield each use of a symbol."""
    if isinstance(size, Operation):
        yield from symbols_in(size.left)
        yield from symbols_in(size.right)
    elif isinstance(size, str):
        yield size


def evaluate(size: Size, values: Mapping[str, int]) -> int | None:
    """Return a size's value; None if a symbol has none. Raise ArithmeticError if no integer."""
    if not isinstance(size, Operation):
        return values.get(size) if isinstance(size, str) else size
    left, right = evaluate(size.left, values), evaluate(size.right, values)
    return None if left is None or right is None else _APPLY[size.sign](left, right)


def solve(size: Size, total: int, values: Mapping[str, int]) -> tuple[str, int] | None:
    """Return the one unknown symbol and the value that makes the size ``total``.

    Return None if that fixes no value. Raise an ArithmeticError if no non-negative integer fits.
    """
    while isinstance(size, Operation):
        left, right = evaluate(size.left, values), evaluate(size.right, values)
        known = right if left is None else left
        if known is None or size.sign in ("//", "%") or (size.sign == "*" and known == 0):
            return None
        if size.sign == "+":
            total -= known
        elif size.sign == "*":
            total = _divide_exactly(total, known)
        elif size.sign == "-":
            total = total + known if left is None else known - total
        elif left is None:
            total *= known
        elif known == 0:
            return None
        else:
            total = _divide_exactly(known, total)
        size = size.left if left is None else size.right
    if total < 0:
        raise ArithmeticError
    return str(size), total


class Constraint(NamedTuple):
    """The requirement that one dimension of a tensor has a symbolic size.

    Attributes:
        where: the tensor's name in error messages.
        size: the declared global size of dimension ``dim``.
        found: the actual size, which is that of the local shard if there is a ``chunk_path``.
    """

    where: str
    dim: int
    size: Size
    found: int
    chunk_path: ChunkPath = ()


class ShapeEnv:
    """The symbols of one call. The order of constraints affects only which one an error names."""

    def __init__(self) -> None:
        self.values: dict[str, int] = {}
        self._origins: dict[str, str] = {}
        self._unsolved: list[Constraint] = []

    def add_constraints(self, constraints: list[Constraint]) -> None:
        """Bind the symbols that these and earlier constraints fix; raise if one is violated."""
        waiting = sorted(
            [*self._unsolved, *constraints],
            key=lambda constraint: isinstance(constraint.size, tuple),
        )
        while len(self._solve_pass(waiting)) < len(waiting):
            waiting = self._unsolved
        # The value of a size may stay unknown; it must still be the same wherever it occurs.
        first: dict[tuple[Size, ChunkPath], Constraint] = {}
        for constraint in self._unsolved:
            earlier = first.setdefault((constraint.size, constraint.chunk_path), constraint)
            if earlier.found != constraint.found:
                raise self._make_error(constraint, f", which is {earlier.found} in {earlier.where}")

    def _solve_pass(self, constraints: list[Constraint]) -> list[Constraint]:
        self._unsolved = [
            constraint for constraint in constraints if not self._try_solve(constraint)
        ]
        return self._unsolved

    def _try_solve(self, constraint: Constraint) -> bool:
        try:
            global_size = evaluate(constraint.size, self.values)
            unknown = global_size is None and not constraint.chunk_path
            solved = solve(constraint.size, constraint.found, self.values) if unknown else None
        except ArithmeticError:
            raise self._make_error(constraint, " in integers") from None
        if solved is not None:
            self.values[solved[0]], self._origins[solved[0]] = solved[1], constraint.where
        elif global_size is None:
            return False
        elif (
            global_size < 0
            or chunk_range(global_size, constraint.chunk_path)[1] != constraint.found
        ):
            value = "" if isinstance(constraint.size, int) else f" = {global_size}"
            local = (
                f", of which this rank holds {chunk_range(global_size, constraint.chunk_path)[1]}"
                if constraint.chunk_path
                else ""
            )
            raise self._make_error(constraint, value + local)
        return True

    def _make_error(self, constraint: Constraint, detail: str) -> LayoutError:
        bound = [name for name in dict.fromkeys(symbols_in(constraint.size)) if name in self.values]
        origins = "".join(f" {n} is {self.values[n]} in {self._origins[n]}." for n in bound)
        hint = "Shard it as torch.chunk does" if constraint.chunk_path else "Correct the tensor"
        return LayoutError(
            f"{constraint.where}: expected dimension {constraint.dim} to be "
            f"{format_size(constraint.size)}{detail}, found {constraint.found}.{origins} "
            f"{hint}, or change the annotation."
        )
