"""Whether a block may draw random numbers, as far as its code and its dropout rates show."""

from __future__ import annotations

import re

from torch import nn

from backendmap._compat import bytecode
from backendmap._compat.nn import DropoutBase

_RATE = re.compile("drop", re.IGNORECASE)
_DRAW = re.compile(r"^rand|bernoulli|multinomial|gumbel|rrelu|noise|^(normal|uniform)_?$")


def dropout_attributes(owner: nn.Module) -> list[tuple[nn.Module, str]] | None:
    """Return the dropout rates that, if all 0, mean no RNG use; None if it may be used anyway."""
    rates: list[tuple[nn.Module, str]] = []
    for module in owner.modules():
        if isinstance(module, DropoutBase):
            rates.append((module, "p"))
            continue
        codes = [code for _, code in bytecode.forward_code_objects(type(module), parents=True)]
        names = {name for code in codes for name in code.co_names}
        own = [n for n in names if _RATE.search(n) and isinstance(vars(module).get(n), int | float)]
        # Keywords, such as dropout_p, are among the constants.
        words = (w for c in codes for each in c.co_consts if type(each) is tuple for w in each)
        drops = {w for w in (*names, *words) if isinstance(w, str) and _RATE.search(w)}
        if any(map(_DRAW.search, names)) or (drops - module._modules.keys() and not own):
            return None
        rates += [(module, name) for name in own]
    return rates
