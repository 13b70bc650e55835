"""Warnings, on rank 0, of what a plan leaves whole and of what its proof did not see."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn

from backendmap.core.pretrained import is_pretrained
from backendmap.distributed import session
from backendmap.distributed.grid import Grid
from backendmap.model import cuts
from backendmap.parallel import calls, patterns
from backendmap.parallel.resolving import LEFT_OUT, Resolved


def announce(resolved: Resolved) -> None:
    sentences = [f"{gap} Pass example_inputs on which the model trains." for gap in resolved.gaps]
    scheme = resolved.scheme
    # With no block split, any linear is news, unless the plan asks for just that.
    all_news = not scheme.blocks and not (scheme.alone and LEFT_OUT in scheme.whole.values())
    linears = [
        name
        for name, why in scheme.whole.items()
        if (all_news or "too few" in why) and not resolved.inventory.is_a(name, "embedding")
    ]
    if linears:
        sentences.append(
            f"{len(linears)} linears stay whole on every rank, such as "
            f"{patterns.shown(linears[0])}: {scheme.whole[linears[0]]}."
        )
    for sentence in sentences if session.rank() == 0 else ():
        warnings.warn(sentence, stacklevel=3)


def watch_arguments(model: nn.Module, resolved: Resolved, grid: Grid) -> None:
    """Warn once of each optional argument that a call sets, and no example did.

    Not for transformers: most of its calls set some, and the proof adds those that change paths.
    """
    if is_pretrained(model) or not resolved.scheme.blocks or resolved.inputs is None:
        return
    hook = _Watch(set(resolved.arguments))
    handle = model.register_forward_pre_hook(hook, with_kwargs=True)
    cuts.mark(model, grid).hooks.append(handle)


class _Watch:
    def __init__(self, known: set[str]) -> None:
        self._known = known

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        for name in calls.set_in(model, calls.arguments(model, args, kwargs)):
            if name not in self._known and session.rank() == 0:
                self._known.add(name)
                warnings.warn(
                    f"The plan was proven without the argument {name!r}. Code that runs only with "
                    "it sees one rank's heads, and may give wrong numbers. Put it among the "
                    "example_inputs of parallelize().",
                    stacklevel=1,
                )
