"""The parts of error messages that list names, or suggest one."""

from __future__ import annotations

from collections.abc import Iterable

_SHOWN = 5


def format_choices(given: object, known: list[str]) -> str:
    """Return the sentences that list ``known`` and point at the one nearest to ``given``."""
    return f"Known: {', '.join(known) or 'none'}.{suggest(given, known)}"


def suggest(given: object, known: list[str]) -> str:
    """Return " Did you mean ...?" with the known name nearest to ``given``, or "" if none is."""
    from difflib import get_close_matches

    close = get_close_matches(str(given).strip().lower()[:200], known, n=1, cutoff=0.4)
    return f" Did you mean {close[0]!r}?" if close else ""


def format_names(names: Iterable[str]) -> str:
    """Return the first few names, quoted, and a count of the rest."""
    all_names = list(names)
    more = f" and {len(all_names) - _SHOWN} more" if len(all_names) > _SHOWN else ""
    return ", ".join(f"{name!r:.200}" for name in all_names[:_SHOWN]) + more
