"""LayoutError, and the formatting of its messages."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager


class LayoutError(ValueError):
    """A layout is malformed, or a tensor does not have the declared layout."""


_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = _SHORT_REPR.maxother = 80
_SHORT_REPR.maxlist = _SHORT_REPR.maxtuple = 12


def short_repr(value: object) -> str:
    """Return the repr of a user's value, truncated to a length that suits a message."""
    return _SHORT_REPR.repr(value)


@contextmanager
def error_context(where: str) -> Iterator[None]:
    """Put ``where`` before the message of a LayoutError."""
    try:
        yield
    except LayoutError as error:
        error.args = (f"{where}: {error}",)
        raise
