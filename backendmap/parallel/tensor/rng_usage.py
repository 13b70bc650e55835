"""Whether a block may draw random numbers, as far as its code and its dropout rates show."""

from __future__ import annotations

import re
from types import CodeType

from torch import nn

from backendmap._compat import bytecode, closures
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
        if _draws(codes, module, has_rate=bool(own)):
            return None
        for function in closures.free_functions(module):
            codes = closures.code_objects(function)
            # It may be passed the module's rate.
            takes_rate = any(map(_RATE.search, function.__code__.co_varnames))
            if _draws(codes, module, has_rate=bool(own) and takes_rate):
                return None
        rates += [(module, name) for name in own]
    return rates


def _draws(codes: list[CodeType], module: nn.Module, *, has_rate: bool) -> bool:
    """Whether this code names a random function, or a dropout whose rate cannot be read."""
    names = {name for code in codes for name in code.co_names}
    # Keywords, such as dropout_p, are among the constants.
    words = (w for c in codes for each in c.co_consts if type(each) is tuple for w in each)
    drops = {w for w in (*names, *words) if isinstance(w, str) and _RATE.search(w)}
    return any(map(_DRAW.search, names)) or bool(drops - module._modules.keys() and not has_rate)
