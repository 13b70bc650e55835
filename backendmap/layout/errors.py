"""The error of everything that concerns layouts."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager


class LayoutError(ValueError):
    """A layout is malformed, or a tensor does not have the layout that was stated."""


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80
_BRIEF.maxlist = _BRIEF.maxtuple = 12


def short_repr(value: object) -> str:
    """Return the repr of a user's value, cut to a length that suits a message."""
    return _BRIEF.repr(value)


@contextmanager
def error_context(where: str) -> Iterator[None]:
    """Put ``where`` before the message of a LayoutError."""
    try:
        yield
    except LayoutError as error:
        error.args = (f"{where}: {error}",)
        raise
