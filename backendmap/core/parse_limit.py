"""The limit on the memory that parsing a file may take. A few bytes can make a large object."""

from __future__ import annotations

import os

from backendmap.core.errors import CheckpointError
from backendmap.core.paths import AnyPath

VARIABLE = "BACKENDMAP_PARSE_MIB"

_DEFAULT_MIB = 384
# The index of a large checkpoint may take this fraction of the checkpoint's size.
_DATA_FRACTION = 1 / 64
# What each mark costs in Python objects, with the copies that validation makes.
_JSON_BYTES = {b"{": 160, b"[": 160, b":": 160, b",": 50, b'"': 30}
# As it is read, as text and as values.
COPIES = 3


def too_large(path: AnyPath) -> CheckpointError:
    """Return the error for a file that takes too much memory to parse."""
    return CheckpointError(
        f"{path} would take too much memory to parse, so it is probably corrupt. If it is intact, "
        f"set {VARIABLE} to more MiB than {base_limit() >> 20}."
    )


def base_limit() -> int:
    """Return the bytes that parsing any file may take."""
    text = os.environ.get(VARIABLE, "").strip() or str(_DEFAULT_MIB)
    if not text.isdecimal():
        raise ValueError(f"Expected {VARIABLE} as a whole number of MiB, found {text!r:.40}.")
    return int(text) << 20


def check_memory(path: AnyPath, needed: int) -> int:
    """Raise if a file may not take ``needed`` bytes to parse. Return a number that it may take."""
    limit = base_limit()
    if needed > limit:
        sizes = (file.stat().st_size for file in path.parent.iterdir() if file.is_file())
        limit = int(_DATA_FRACTION * sum(sizes))
        if needed > limit:
            raise too_large(path)
    return limit


def check_json(path: AnyPath, data: bytes | bytearray) -> None:
    """Raise if a file's JSON could take too much memory. Marks inside strings count too."""
    # One wide character makes each of its string's take four bytes.
    width = 1 if data.isascii() and b"\\u" not in data else 4
    objects = sum(cost * data.count(mark) for mark, cost in _JSON_BYTES.items())
    check_memory(path, COPIES * width * len(data) + objects)
