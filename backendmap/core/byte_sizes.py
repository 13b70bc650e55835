"""Numbers of bytes, as people type and read them."""

from __future__ import annotations

import math
import re

_SIZE = re.compile(
    r"(\d{1,18}(?:\.\d{0,15})?|\.\d{1,15})(e\+?\d{1,2})?\s*(?:([kmgt])(i)?)?(b|bytes?)?"
)


def parse_bytes(size: object, name: str) -> int:
    """Return the bytes of a number, or of a text such as "80GB", "80 g" or "80GiB".

    GB and G are 10⁹ bytes, and GiB and Gi are 2³⁰. ``name`` is the argument's, for the error.
    """
    number = size if isinstance(size, int | float) and not isinstance(size, bool) else 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        power = "bkmgt".index(match[3] or "b")
        number = float(match[1] + (match[2] or "")) * (1024 if match[4] else 1000) ** power
    if not 1 <= number < math.inf:
        raise ValueError(
            f'Expected {name} as a number and a unit, such as "5GB", "1.5GiB" or "200MB", found '
            f"{size!r:.40}."
        )
    return round(number)


def format_bytes(count: float, *, up: bool = False) -> str:
    """Return a size in decimal units, such as "1.5 GB"; with ``up``, one that is no smaller."""
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    tenths = (math.ceil if up else round)(10 * count / 1000**power)
    return f"{tenths / 10:.1f} {' kMGT'[power]}B" if power else f"{count:.0f} B"
