"""Warnings, on rank 0, about layers that stay replicated and code that was not validated."""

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
    """Warn of each validation run that failed, and of linears that unexpectedly stay replicated."""
    sentences = [
        f"{warning} Pass example_inputs on which the model trains." for warning in resolved.warnings
    ]
    bound_plan = resolved.bound_plan
    # If no block is sharded, any replicated linear is a surprise, unless the plan asks for that.
    report_all = not bound_plan.blocks and not (
        bound_plan.standalone and LEFT_OUT in bound_plan.replicated.values()
    )
    linears = [
        name
        for name, reason in bound_plan.replicated.items()
        if (report_all or "too few" in reason) and not resolved.model_info.is_a(name, "embedding")
    ]
    if linears:
        sentences.append(
            f"{len(linears)} linears stay replicated on every rank, such as "
            f"{fqn.display_name(linears[0])}: {bound_plan.replicated[linears[0]]}."
        )
    for sentence in sentences if state.rank() == 0 else ():
        warnings.warn(sentence, stacklevel=3)


def warn_on_unvalidated_args(model: nn.Module, resolved: ResolvedPlan) -> None:
    """Warn once of each optional argument that a call sets, and no example did.

    transformers models are exempt: most of their calls set some, and validation adds those that
    change the code path.
    """
    if is_library_model(model) or not resolved.bound_plan.blocks or resolved.inputs is None:
        return
    hook = _UnvalidatedArgsHook(set(resolved.arguments))
    handle = model.register_forward_pre_hook(hook, with_kwargs=True)
    module_state.track(model, handle)


class _UnvalidatedArgsHook:
    def __init__(self, known: set[str]) -> None:
        self._known = known

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        for name in signature.enabled_optional_args(
            model, signature.bind_arguments(model, args, kwargs)
        ):
            if name not in self._known and state.rank() == 0:
                self._known.add(name)
                warnings.warn(
                    f"The plan was validated without the argument {name!r}. Code that runs only "
                    "with it sees one rank's heads, and may give wrong numbers. Put it among the "
                    "example_inputs of parallelize().",
                    stacklevel=1,
                )
