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


def _divide(whole: int, by: int) -> int:
    if whole % by:
        raise ArithmeticError
    return whole // by


_APPLY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "//": operator.floordiv,
    "%": operator.mod,
}


class Operation(NamedTuple):
    sign: str
    left: Size
    right: Size


Size = int | str | Operation
"""A number, a symbol, or arithmetic on two sizes."""


@lru_cache(maxsize=1024)
def parse_size(text: str) -> Size:
    """Return the size that a text stands for, or raise a LayoutError."""
    # Without the spaces, which the usual spelling adds.
    if (length := len(text) - text.count(" ")) > MAX_TEXT:
        raise LayoutError(f"Expected a size of at most {MAX_TEXT} characters, found {length}.")
    tokens = _TOKEN.findall(text.lstrip("\ufeff"))

    def refuse(place: str = "") -> NoReturn:
        raise LayoutError(
            f"Cannot read the size {short_repr(text)}{place}. "
            "Use names, whole numbers, parentheses and + - * / // %."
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
    except (SyntaxError, MemoryError):  # The second is the parser's word for too deep a nesting.
        refuse()


def format_size(size: Size, level: int = 0) -> str:
    """Return a size in its usual spelling, to stand beside operators of ``level``."""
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
    """Return a size's value; None if a symbol has none. An ArithmeticError if it is not whole."""
    if not isinstance(size, Operation):
        return values.get(size) if isinstance(size, str) else size
    left, right = evaluate(size.left, values), evaluate(size.right, values)
    return None if left is None or right is None else _APPLY[size.sign](left, right)


def solve(size: Size, total: int, values: Mapping[str, int]) -> tuple[str, int] | None:
    """Return the one unknown symbol and the value that makes the size ``total``.

    None if that does not fix a value. An ArithmeticError if no whole number, 0 or more, does it.
    """
    while isinstance(size, Operation):
        left, right = evaluate(size.left, values), evaluate(size.right, values)
        known = right if left is None else left
        if known is None or size.sign in ("//", "%") or (size.sign == "*" and known == 0):
            return None
        if size.sign == "+":
            total -= known
        elif size.sign == "*":
            total = _divide(total, known)
        elif size.sign == "-":
            total = total + known if left is None else known - total
        elif left is None:
            total *= known
        elif known == 0:
            return None
        else:
            total = _divide(known, total)
        size = size.left if left is None else size.right
    if total < 0:
        raise ArithmeticError
    return str(size), total


class Constraint(NamedTuple):
    """That dimension ``dim`` of ``where`` has ``size``, of which the cuts leave ``found``."""

    where: str
    dim: int
    size: Size
    found: int
    cuts: ChunkPath = ()


class ShapeEnv:
    """The symbols of one call. The order of the claims decides only which one an error blames."""

    def __init__(self) -> None:
        self.values: dict[str, int] = {}
        self._origins: dict[str, str] = {}
        self._open: list[Constraint] = []

    def settle(self, claims: list[Constraint]) -> None:
        """Bind what these and the earlier claims fix, and raise if any of them is false."""
        waiting = sorted([*self._open, *claims], key=lambda claim: isinstance(claim.size, tuple))
        while len(self._open_after(waiting)) < len(waiting):
            waiting = self._open
        # The value of a size may stay unknown; it must still be the same wherever it stands.
        first: dict[tuple[Size, ChunkPath], Constraint] = {}
        for claim in self._open:
            earlier = first.setdefault((claim.size, claim.cuts), claim)
            if earlier.found != claim.found:
                raise self._error(claim, f", which is {earlier.found} in {earlier.where}")

    def _open_after(self, claims: list[Constraint]) -> list[Constraint]:
        self._open = [claim for claim in claims if not self._decide(claim)]
        return self._open

    def _decide(self, claim: Constraint) -> bool:
        try:
            whole = evaluate(claim.size, self.values)
            unknown = whole is None and not claim.cuts
            solved = solve(claim.size, claim.found, self.values) if unknown else None
        except ArithmeticError:
            raise self._error(claim, " in whole numbers") from None
        if solved is not None:
            self.values[solved[0]], self._origins[solved[0]] = solved[1], claim.where
        elif whole is None:
            return False
        elif whole < 0 or chunk_range(whole, claim.cuts)[1] != claim.found:
            value = "" if isinstance(claim.size, int) else f" = {whole}"
            part = (
                f", of which this rank holds {chunk_range(whole, claim.cuts)[1]}"
                if claim.cuts
                else ""
            )
            raise self._error(claim, value + part)
        return True

    def _error(self, claim: Constraint, detail: str) -> LayoutError:
        bound = [name for name in dict.fromkeys(symbols_in(claim.size)) if name in self.values]
        origins = "".join(f" {n} is {self.values[n]} in {self._origins[n]}." for n in bound)
        hint = "Split it as torch.chunk does" if claim.cuts else "Correct the tensor"
        return LayoutError(
            f"{claim.where}: expected dimension {claim.dim} to be {format_size(claim.size)}{detail}, "
            f"found {claim.found}.{origins} {hint}, or change the annotation."
        )
