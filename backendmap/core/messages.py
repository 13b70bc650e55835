"""The parts of error messages that list names, or suggest one."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

_SHOWN = 5
_COMPARED = 1000


def format_choices(given: object, known: list[str]) -> str:
    """Return the sentences that list ``known`` and point at the one nearest to ``given``."""
    return f"Known: {', '.join(known) or 'none'}.{suggest(given, known)}"


def suggest(given: object, known: list[str]) -> str:
    """Return " Did you mean ...?" with the known name nearest to ``given``, or "" if none is."""
    from difflib import get_close_matches

    close = get_close_matches(str(given).strip().lower()[:200], known, n=1, cutoff=0.4)
    return f" Did you mean {close[0]!r}?" if close else ""


def point_out_misspelling(wanted: list[str], keys: Iterable[object]) -> str:
    """Return a sentence on the key that looks like one of ``wanted``, or "" if none does."""
    from difflib import get_close_matches

    for key in islice(keys, _COMPARED):
        if close := get_close_matches(str(key).strip().lower()[:200], wanted, n=1, cutoff=0.75):
            return f" Found the key {key!r:.80}. Did you mean {close[0]!r}?"
    return ""


def format_names(names: Iterable[str]) -> str:
    """Return the first few names, quoted, and a count of the rest."""
    all_names = list(names)
    more = f" and {len(all_names) - _SHOWN} more" if len(all_names) > _SHOWN else ""
    return ", ".join(f"{name!r:.200}" for name in all_names[:_SHOWN]) + more
