"""Printing for the commands. Text from users' files and packages is never read as markup."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

# What a missing package or a bad file raises. Any other error keeps its traceback.
FILE_ERRORS = (ImportError, OSError, TypeError, ValueError)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def escape(value: object, style: str = "") -> Text:
    """Return ``value`` as literal text: no markup is parsed, and control characters are escaped."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value)), style)


def print_line(value: object, style: str = "") -> None:
    Console(soft_wrap=True).print(escape(value, style))


def print_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*(Column(header, overflow="fold") for header in headers), box=None)
    for row in rows:
        table.add_row(*map(escape, row))
    # In a pipe there is no width to fit, and grep needs each name on one line.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def fail(message: object) -> NoReturn:
    """Print an error on one line of stderr, and exit with 1."""
    text = " ".join(str(message).split("\n"))
    Console(stderr=True, soft_wrap=True).print(escape(f"Error: {text}", "red"))
    raise typer.Exit(1)
