"""Standing in for functions that TRL's methods call by a global name, while such a method runs."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import trl

from backendmap.model import module_state


def replaced_globals(module: Any, **values: Any) -> AbstractContextManager[None]:
    """Return a context in which one of TRL's modules has other values for some of its names."""
    for name in values.keys() - vars(module).keys():
        raise NotImplementedError(
            f"{module.__name__} of TRL {trl.__version__} has no {name}, which backendmap "
            "must replace. Install trl==1.20.*."
        )
    return module_state.replaced_attrs(module, values)
