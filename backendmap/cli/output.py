"""Printing for the commands. Text from users' files and packages is never read as markup."""

from __future__ import annotations

import json
import logging
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

# What a missing package or a bad file raises. Any other error keeps its traceback.
FILE_ERRORS = (ImportError, OSError, TypeError, ValueError)

# For each category of memory, in the order of an estimate's: letters need no colour or Unicode.
BAR_MARKS = ("W", "blue"), ("G", "cyan"), ("O", "magenta"), ("A", "green"), ("B", "yellow")

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def escape(value: object, style: str = "") -> Text:
    """Return ``value`` as literal text: no markup is parsed, and control characters are escaped."""
    return Text(_escape_controls(str(value)), style)


def _escape_controls(text: str, kept: str = "") -> str:
    return "".join(c if c.isprintable() or c in kept else repr(c)[1:-1] for c in text)


@contextmanager
def escape_diagnostics() -> Iterator[None]:
    """Escape control characters in all logs, warnings and tracebacks, which may quote a file."""
    make_record, format_warning = logging.getLogRecordFactory(), warnings.formatwarning
    escape_lines = partial(_escape_controls, kept="\n\t")

    def format_error(*error: Any) -> str:
        return escape_lines("".join(traceback.format_exception(*error)))

    def make_escaped_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        # Handlers call this later, and report a message whose arguments do not fit.
        get_message = record.getMessage
        vars(record)["getMessage"] = lambda: escape_lines(get_message())
        if record.exc_info:
            record.exc_text = format_error(*record.exc_info)
        return record

    logging.setLogRecordFactory(make_escaped_record)
    warnings.formatwarning = lambda *args, **kwargs: escape_lines(format_warning(*args, **kwargs))
    try:
        yield
    except typer.Exit:
        raise
    except Exception:
        sys.excepthook = lambda *error: sys.stderr.write(format_error(*error))
        raise
    finally:
        logging.setLogRecordFactory(make_record)
        warnings.formatwarning = format_warning


def print_line(value: object, style: str = "") -> None:
    Console(soft_wrap=True).print(escape(value, style))


def draw_bar(parts: Sequence[float], whole: float, width: int) -> Text:
    """Return a bar in which each part has its share of ``whole``, and a mark of its own."""
    bar, ends = Text(), accumulate(parts)
    for end, (mark, style) in zip(ends, BAR_MARKS, strict=False):
        bar.append(mark * (round(width * end / whole) - len(bar)), style)
    return bar.append("." * (width - len(bar)), "dim")


def print_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*(Column(header, overflow="fold") for header in headers), box=None)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else escape(cell) for cell in row))
    # In a pipe there is no width to fit, and grep needs each name on one line.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def fail(message: object) -> NoReturn:
    """Print an error on one line of stderr, and exit with 1."""
    text = " ".join(str(message).split("\n"))
    Console(stderr=True, soft_wrap=True).print(escape(f"Error: {text}", "red"))
    raise typer.Exit(1)
