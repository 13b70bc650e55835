"""The level of type checks, from the environment variable BACKENDMAP_CHECK."""

from __future__ import annotations

import os

VARIABLE = "BACKENDMAP_CHECK"
OFF, LOCAL, COLLECTIVE = "off", "local", "collective"

_LEVELS = {
    **dict.fromkeys((OFF, "0", "false", "no"), OFF),
    **dict.fromkeys((LOCAL, "", "1", "true", "yes", "on"), LOCAL),
    COLLECTIVE: COLLECTIVE,
}


def check_level() -> str:
    given = os.environ.get(VARIABLE, "")
    found = _LEVELS.get(given.strip().lower())
    if found is None:
        raise ValueError(f"Expected {VARIABLE} to be off, local or collective, found {given!r}.")
    return found
