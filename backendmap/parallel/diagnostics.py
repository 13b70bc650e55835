"""Warnings about layers that stay replicated, and about code that was not validated."""

from __future__ import annotations

import warnings

from backendmap.core import fqn
from backendmap.distributed import state
from backendmap.parallel.resolve import LEFT_OUT, ResolvedPlan


def warn_about_plan(resolved: ResolvedPlan) -> None:
    """Warn of each validation run that failed, and of linears that unexpectedly stay replicated."""
    sentences = list(resolved.warnings)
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
        warnings.warn(sentence, stacklevel=4)
