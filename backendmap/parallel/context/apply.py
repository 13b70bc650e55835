"""Binding a ``cp_plan`` to a model's modules, and registering its hooks. Nothing communicates."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.core.messages import format_choices
from backendmap.model import module_state, traversal
from backendmap.model.integration import get_integrations, is_library_model
from backendmap.parallel.context.attention.registry import AttentionConfig, AttentionRegistry
from backendmap.parallel.context.hooks import (
    GatheredHook,
    GatherHook,
    SplitHook,
    TokenwiseHook,
    locate_argument,
)
from backendmap.parallel.context.plan import GATHERED, TOKENWISE, CPPlan, splits_output
from backendmap.parallel.context.root_hook import RootHook
from backendmap.parallel.context.state import CPState
from backendmap.registry.config import ConfigBundle


def check_attention(name: object, ranks: int) -> None:
    """Raise unless ``name`` is "auto" or an attention implementation that suits ``ranks``."""
    known = ["auto", *AttentionRegistry.names()]
    if name not in known:
        raise ValueError(f"Unknown attention {name!r:.40}. {format_choices(str(name), known)}")
    choice = AttentionRegistry.explain(ConfigBundle(name, AttentionConfig(ranks=ranks, heads=1)))
    if ranks > 1 and choice.chosen is None:
        raise ValueError(
            f'attention={name!r} cannot run: {choice.passed_over[str(name)]}. Pass "auto".'
        )


def bind_cp_plan(model: nn.Module, plan: CPPlan) -> list[tuple[str, Any]]:
    """Return each module's name with each of its entries, or raise if the plan does not fit."""
    modules = dict(traversal.named_modules(model, aliases=True))
    entries = []
    for pattern, entry in plan.items():
        names = fqn.match_pattern(pattern, modules)
        if not names:
            hint = format_choices(
                pattern, list(fqn.compress_to_patterns(dict.fromkeys(modules), modules))
            )
            raise ValueError(f"The cp_plan's {pattern!r:.80} matches no module. {hint}")
        for name in {id(modules[name]): name for name in names}.values():
            if type(modules[name]).forward is nn.Module.forward:
                raise PlanError(
                    name, "the cp_plan names it, but it is never called. Name its submodules."
                )
            for key, spec in entry.items() if isinstance(entry, dict) else ():
                if not splits_output(spec):
                    locate_argument(name, modules[name], key)
            entries.append((name, entry))
    if not any(isinstance(entry, dict) and entry for _, entry in entries):
        raise ValueError("The cp_plan splits nothing. Give it a {ParamId(...): CPInput(...)}.")
    return entries


def apply_cp(model: nn.Module, entries: list[tuple[str, Any]], cp_state: CPState) -> None:
    """Register the hooks of the entries that ``bind_cp_plan`` returned."""
    modules = dict(traversal.named_modules(model, aliases=True))
    root_hook = RootHook(model, cp_state)
    module_state.track(model, root_hook.grad_reducer)
    roots = [
        (n, module)
        for n, module in traversal.named_modules(model)
        if not n or is_library_model(module)
    ]

    def add_hooks(module: nn.Module, before: Any = None, after: Any = None, **options: Any) -> None:
        if before is not None:
            module_state.track(module, module.register_forward_pre_hook(before, with_kwargs=True))
        if after is not None:
            module_state.track(module, module.register_forward_hook(after, **options))

    tokenwise = [name for name, entry in entries if entry == TOKENWISE]
    # In the order in which hooks must run, on a module that has several.
    for name, module in roots:
        add_hooks(module, partial(root_hook.before, name))
    for name, entry in entries:
        if isinstance(entry, dict):
            split_hook = SplitHook(name, cp_state, modules[name], entry)
            add_hooks(modules[name], split_hook.before, split_hook.after)
        elif isinstance(entry, list):
            add_hooks(modules[name], after=GatherHook(name, cp_state, entry).after)
        elif entry == GATHERED:
            gathered_hook = GatheredHook(name, cp_state)
            add_hooks(modules[name], gathered_hook.before, gathered_hook.after)
    for name in tokenwise:
        tokenwise_hook = TokenwiseHook(name, cp_state)
        add_hooks(
            modules[name],
            tokenwise_hook.before,
            tokenwise_hook.after,
            prepend=True,
            always_call=True,
        )
    for integration in get_integrations():
        integration.install_cp_hooks(model, cp_state)
    for name, module in roots:
        add_hooks(module, after=partial(root_hook.after, name), always_call=True)
