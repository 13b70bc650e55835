"""Names of modules and weights without their indices."""

import re


def folded(name: str, count: int = 0) -> str:
    """Return the name with * for each index, or for the first ``count``."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=count)
