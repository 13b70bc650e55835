"""Warnings, on rank 0, of what a plan leaves whole and of what its proof did not see."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn

from backendmap.core import fqn
from backendmap.distributed import state
from backendmap.model import module_state, signature
from backendmap.model.integration import is_library_model
from backendmap.parallel.resolve import LEFT_OUT, ResolvedPlan


def warn_about_plan(resolved: ResolvedPlan) -> None:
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
            f"{fqn.display_name(linears[0])}: {scheme.whole[linears[0]]}."
        )
    for sentence in sentences if state.rank() == 0 else ():
        warnings.warn(sentence, stacklevel=3)


def warn_on_unvalidated_args(model: nn.Module, resolved: ResolvedPlan) -> None:
    """Warn once of each optional argument that a call sets, and no example did.

    Not for transformers: most of its calls set some, and the proof adds those that change paths.
    """
    if is_library_model(model) or not resolved.scheme.blocks or resolved.inputs is None:
        return
    hook = _Watch(set(resolved.arguments))
    handle = model.register_forward_pre_hook(hook, with_kwargs=True)
    module_state.track(model, handle)


class _Watch:
    def __init__(self, known: set[str]) -> None:
        self._known = known

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        for name in signature.enabled_optional_args(
            model, signature.bind_arguments(model, args, kwargs)
        ):
            if name not in self._known and state.rank() == 0:
                self._known.add(name)
                warnings.warn(
                    f"The plan was proven without the argument {name!r}. Code that runs only with "
                    "it sees one rank's heads, and may give wrong numbers. Put it among the "
                    "example_inputs of parallelize().",
                    stacklevel=1,
                )
