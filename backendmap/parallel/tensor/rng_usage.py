"""Whether a block may draw random numbers, as far as its code and its dropout rates show."""

from __future__ import annotations

import re
from functools import lru_cache
from types import FunctionType
from typing import NamedTuple

from torch import nn

from backendmap._compat import closures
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
        cls: type = type(module)
        methods, callees = closures.methods_and_callees(cls)
        own = [
            name
            for name in sorted({n for method in methods for n in _read_code(method).rates})
            if isinstance(vars(module).get(name), int | float)
        ]
        for function in (*methods, *callees, *closures.attached_functions(module)):
            code = _read_code(function)
            has_rate = own and (function in methods or code.takes_rate)
            if code.draws or (code.rates - module._modules.keys() and not has_rate):
                return None
        rates += [(module, name) for name in own]
    return rates


class _Code(NamedTuple):
    """Whether a function names a random function or has an argument for a rate, and its rates."""

    draws: bool
    takes_rate: bool
    rates: set[str]


@lru_cache(maxsize=1024)
def _read_code(function: FunctionType) -> _Code:
    codes = closures.code_objects(function)
    names = {name for code in codes for name in code.co_names}
    # Keywords, such as dropout_p, are among the constants.
    words = (w for c in codes for each in c.co_consts if type(each) is tuple for w in each)
    return _Code(
        any(map(_DRAW.search, names)),
        any(map(_RATE.search, function.__code__.co_varnames)),
        {w for w in (*names, *words) if isinstance(w, str) and _RATE.search(w)},
    )
