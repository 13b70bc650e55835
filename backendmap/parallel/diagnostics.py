"""Warnings about layers that stay replicated, and about code that was not validated."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from backendmap.core import fqn
from backendmap.distributed import state
from backendmap.model import module_state, traversal
from backendmap.parallel.infer.user_code import is_user_code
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


def warn_of_later_hooks(model: nn.Module, resolved: ResolvedPlan) -> None:
    """Make the modules inside a block warn when the user hooks them, as no trace had that hook."""
    modules = dict(traversal.named_modules(model))
    for name, method in set(_hooks_that_see_shards(resolved)):
        module_state.patch_attr(modules[name], method, partial(_register, modules[name], method))


def _hooks_that_see_shards(resolved: ResolvedPlan) -> Iterator[tuple[str, str]]:
    """Yield each module and its method whose hook would run between a column and its row."""
    # Of a layer that runs several times, the first call.
    first = dict(reversed(resolved.spans))
    for block in resolved.bound_plan.blocks:
        if not all(name in first for name in block.layers):
            continue
        inside = range(min(first[c].start for c in block.columns) + 1, first[block.row].start + 1)
        for name, span in resolved.spans:
            if span.stop in inside:
                yield name, "register_forward_hook"
                yield name, "register_full_backward_hook"
                yield name, "register_full_backward_pre_hook"
            if span.start in inside and not any(fqn.is_within(c, name) for c in block.columns):
                yield name, "register_forward_pre_hook"
                yield name, "register_full_backward_hook"


def _register(module: nn.Module, method: str, hook: Any, *args: Any, **kwargs: Any) -> Any:
    if is_user_code(getattr(hook, "func", hook)):
        warnings.warn(
            f"This {type(module).__name__} is inside a tensor-parallel block, so its hook will see "
            "only this rank's features, and a mean or a norm of those is not the model's. Register "
            "the hook before parallelize(), which then shards the block only if that is sound.",
            stacklevel=2,
        )
    return getattr(type(module), method)(module, hook, *args, **kwargs)
