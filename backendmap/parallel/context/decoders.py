"""What the models of transformers need beyond their plan: masks, caches and logits."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from backendmap.core.paths import is_a
from backendmap.core.pretrained import is_pretrained
from backendmap.model import cuts, tree
from backendmap.parallel import calls, patterns
from backendmap.parallel.context import formulas, nests, part
from backendmap.parallel.context.plan import TOKENWISE, CPInput, CPOutput, ParamId, Plan
from backendmap.parallel.context.team import Call, Team
from backendmap.parallel.patterns import PlanError

_LAYER = "transformers.modeling_layers.GradientCheckpointingLayer"
_IMPLEMENTATION = "_attn_implementation_internal"


def outermost(model: nn.Module) -> Iterator[tuple[str, Any]]:
    found: list[str] = []
    for name, module in tree.modules(model):
        if is_pretrained(module) and not any(patterns.is_within(name, outer) for outer in found):
            found.append(name)
            yield name, module


def _decoder_of(model: Any) -> nn.Module:
    # Some models call their head "decoder".
    found = model.get_decoder()
    return found if any(is_a(module, _LAYER) for module in found.modules()) else model


def _has_token_loss(model: nn.Module) -> bool:
    """Whether it ends in transformers' common loss for the next token, which shifts no logits."""
    if "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
        return False
    is_causal = getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss"
    return is_causal and calls.method(model, "generate") is not None


def plan_for(model: nn.Module) -> Plan:
    """Split the hidden states alone, at the layers. Positions and masks are made before that."""
    plan: Plan = {}
    for prefix, owner in outermost(model):
        decoder = set(_decoder_of(owner).modules())
        for own, module in tree.modules(owner):
            name = tree.join(prefix, own) if own else prefix
            if module not in decoder:
                continue
            if isinstance(module, nn.ModuleList) and len(module):
                if all(is_a(tree.unwrap(layer), _LAYER) for layer in module):
                    plan[f"{name}.*"] = {ParamId(index=0): CPInput(1)}
                    if not _has_token_loss(owner):
                        plan[f"{name}.{len(module) - 1}"] = [CPOutput(1)]
            elif own.endswith(".experts") and not isinstance(module, nn.ModuleDict):
                plan[name] = TOKENWISE
    return plan


def check(model: nn.Module, split: set[str]) -> None:
    """Refuse at once what the first call would. ``split`` are the modules whose input is."""
    for prefix, owner in outermost(model):
        layers = [(n, m) for n, m in tree.modules(model) if n in split and is_a(m, _LAYER)]
        layers = [(name, layer) for name, layer in layers if patterns.is_within(name, prefix)]
        if layers and not getattr(_decoder_of(owner), "_supports_sdpa", True):
            raise PlanError(
                prefix,
                f"{type(owner).__name__} has no attention by scaled_dot_product_attention, which "
                "is what context parallelism takes over. Use tp or dp for it.",
            )
        for name, layer in layers:
            for own, module in tree.modules(layer):
                if isinstance(module, nn.Conv1d) and module.kernel_size != (1,):
                    raise PlanError(
                        tree.join(name, own),
                        "it is a convolution over the sequence, which context parallelism cannot "
                        "split. Use tp or dp for this model.",
                    )


@dataclass
class _Switched:
    config: Any
    earlier: str | None

    def remove(self) -> None:
        vars(self.config)[_IMPLEMENTATION] = self.earlier


def install(model: nn.Module, team: Team) -> None:
    """Call it after the plan's own hooks are in place."""
    for _, owner in outermost(model):
        watch = _Watch(team)
        for _, module in tree.modules(owner):
            hooks = cuts.mark(module, team.grid).hooks
            if is_pretrained(module):
                hooks += [
                    module.register_forward_pre_hook(watch.before, with_kwargs=True),
                    module.register_forward_hook(watch.after, always_call=True),
                ]
                settings = vars(module.config)
                if module._supports_sdpa and settings.get(_IMPLEMENTATION) != "sdpa":
                    hooks.append(_Switched(module.config, settings.get(_IMPLEMENTATION)))
                    settings[_IMPLEMENTATION] = "sdpa"
            elif is_a(module, _LAYER):
                hooks.append(module.register_forward_pre_hook(_without_cache, with_kwargs=True))


def _cache_class() -> type:
    return sys.modules["transformers.cache_utils"].Cache


@calls.untraced
def _without_cache(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    # The model still makes one, because its masks depend on whether it does.
    if any(isinstance(value, part.Part) for value in (*args, *kwargs.values())):
        return nests.mapped(lambda _: None, (args, kwargs), _cache_class())
    return None


class _Watch:
    """The calls of one model, and of the models inside it."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._call: Call | None = None
        self._outer: nn.Module | None = None
        self._given: dict[str, Any] = {}
        self._did_split = True

    @calls.untraced
    def before(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self._team.call
        if call is None:
            return None
        if self._outer is None or self._call is not call:
            self._call, self._outer, self._did_split = call, model, call.splits
            self._given = given = calls.arguments(model, args, kwargs)
            if given.get("use_cache") or any(isinstance(v, _cache_class()) for v in given.values()):
                call.splits = False
        if not call.splits:
            formulas.end()
            return nests.mapped(part.gathered, (args, kwargs))
        axes = filter(None, map(part.axis_of, calls.tensors_in((args, kwargs))))
        formulas.begin({axis.tokens.local: axis.tokens.total for axis in axes})
        return None

    @calls.untraced
    def after(self, model: nn.Module, args: Any, output: Any) -> Any:
        given, call = self._given, self._call
        if call is None:
            return None
        splits = call.splits
        if model is self._outer:
            self._call, self._outer, self._given, call.splits = None, None, {}, self._did_split
            formulas.end()
        if not (splits and any(tokens.is_split for tokens in call.seen)):
            return None
        output = nests.mapped(lambda _: None, output, _cache_class())
        values = list((nests.items(output) or {}).values())
        keeps = given.get("logits_to_keep")
        if self._outer is not None:  # The last hidden states go on to the head.
            kept = [] if torch.is_tensor(keeps) or keeps else values[:1]
        else:  # The logits follow the loss.
            kept = values[1:2] if given.get("labels") is not None else []
            call.kept += kept
        return nests.mapped(lambda t: t if any(t is k for k in kept) else part.gathered(t), output)
