"""Finding the modules of a ``cp_plan``, and putting its hooks on them. Nothing communicates."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap.core.hints import choices
from backendmap.core.pretrained import is_pretrained
from backendmap.model import cuts, tree
from backendmap.parallel import calls, patterns
from backendmap.parallel.context import decoders, entries, part
from backendmap.parallel.context.attention.choice import AttentionConfig, AttentionRegistry
from backendmap.parallel.context.boundary import Boundary
from backendmap.parallel.context.plan import Plan, splits_output
from backendmap.parallel.context.team import Team
from backendmap.parallel.passes import in_backward
from backendmap.parallel.patterns import PlanError
from backendmap.registry.config import ConfigBundle


def check_attention(name: object, ranks: int) -> None:
    known = ["auto", *AttentionRegistry.names()]
    if name not in known:
        raise ValueError(f"Unknown attention {name!r:.40}. {choices(str(name), known)}")
    choice = AttentionRegistry.explain(ConfigBundle(name, AttentionConfig(ranks=ranks, heads=1)))
    if ranks > 1 and choice.chosen is None:
        raise ValueError(
            f'attention={name!r} cannot run: {choice.passed_over[str(name)]}. Pass "auto".'
        )


def bound(model: nn.Module, plan: Plan) -> list[tuple[str, Any]]:
    """Return each module's name with each of its entries, or raise if the plan does not fit."""
    modules = dict(tree.modules(model, aliases=True))
    found = []
    for pattern, entry in plan.items():
        names = patterns.matching(pattern, modules)
        if not names:
            close = choices(pattern, list(patterns.compressed(dict.fromkeys(modules), modules)))
            raise ValueError(f"The cp_plan's {pattern!r:.80} matches no module. {close}")
        for name in {id(modules[name]): name for name in names}.values():
            if type(modules[name]).forward is nn.Module.forward:
                raise PlanError(
                    name, "the cp_plan names it, but it is never called. Name its parts."
                )
            for key, spec in entry.items() if isinstance(entry, dict) else ():
                if not splits_output(spec):
                    entries.located(name, modules[name], key)
            found.append((name, entry))
    split = {name for name, entry in found if isinstance(entry, dict) and entry}
    if not split:
        raise ValueError("The cp_plan splits nothing. Give it a {ParamId(...): CPInput(...)}.")
    decoders.check(model, split)
    return found


def apply(model: nn.Module, found: list[tuple[str, Any]], team: Team) -> None:
    modules = dict(tree.modules(model, aliases=True))
    boundary = Boundary(model, team)
    cuts.mark(model, team.grid).hooks.append(boundary.averaging)
    ends = [(n, module) for n, module in tree.modules(model) if not n or is_pretrained(module)]

    def hook(module: nn.Module, before: Any = None, after: Any = None, **options: Any) -> None:
        hooks = cuts.mark(module, team.grid).hooks
        if before is not None:
            hooks.append(module.register_forward_pre_hook(before, with_kwargs=True))
        if after is not None:
            hooks.append(module.register_forward_hook(after, **options))

    tokenwise = [name for name, entry in found if isinstance(entry, str)]
    # In the order in which hooks must run, on a module that has several.
    for name, module in tree.modules(model):
        if not any(name != outer and patterns.is_within(name, outer) for outer in tokenwise):
            hook(module, _watch_again)
    for name, module in ends:
        hook(module, partial(boundary.before, name))
    for name, entry in found:
        if isinstance(entry, dict):
            split = entries.Split(name, team, modules[name], entry)
            hook(modules[name], split.before, split.after)
        elif isinstance(entry, list):
            hook(modules[name], after=entries.Gather(name, team, entry).after)
    for name in tokenwise:
        vouched = entries.Tokenwise(name, team)
        hook(modules[name], vouched.before, vouched.after, prepend=True, always_call=True)
    decoders.install(model, team)
    for name, module in ends:
        hook(module, after=partial(boundary.after, name), always_call=True)


def _watch_again(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """A checkpoint's inputs lose their class in saved-tensor hooks, such as those that offload."""
    if not torch.compiler.is_compiling() and in_backward():
        for tensor in calls.tensors_in((args, kwargs)):
            part.watched(tensor)
