"""What the models of transformers need beyond their plan: masks, caches and logits."""

from __future__ import annotations

import inspect
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from backendmap._compat.compile import dynamo_disable
from backendmap.core import fqn
from backendmap.core.imports import isinstance_by_name
from backendmap.integrations.transformers import masks
from backendmap.integrations.transformers.models import is_transformers_model
from backendmap.model import containers, module_state, signature, traversal
from backendmap.parallel.context import tensor
from backendmap.parallel.context.plan import GATHERED, TOKENWISE, CPInput, CPOutput, CPPlan, ParamId
from backendmap.parallel.context.seq_layout import FEWEST_PER_RANK
from backendmap.parallel.context.state import CPState, ForwardState

_LAYER = "transformers.modeling_layers.GradientCheckpointingLayer"
_IMPLEMENTATION = "_attn_implementation_internal"
# What the code of a state-space layer or of linear attention names.
_RECURRENCE = re.compile(r"recurrent_state|linear_cache|ssm_state|(\b|_)scan(\b|_)")


def outermost_models(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield, with its name, each model of transformers that is not inside another."""
    found: list[str] = []
    for name, module in traversal.named_modules(model):
        if is_transformers_model(module) and not any(fqn.is_within(name, outer) for outer in found):
            found.append(name)
            yield name, module


def _get_decoder(model: Any) -> nn.Module:
    # Some models call their head "decoder".
    found = model.get_decoder()
    return found if any(isinstance_by_name(module, _LAYER) for module in found.modules()) else model


def _has_token_loss(model: nn.Module) -> bool:
    """Whether a model ends in transformers' common next-token loss, which shifts no logits."""
    if "loss_function" not in _code_names(type(model).forward):
        return False
    is_causal = getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss"
    return is_causal and signature.get_method(model, "generate") is not None


def _find_layer_lists(owner: Any) -> list[nn.Module]:
    """Return the lists of layers in a model's decoder."""
    lists = [m for m in _get_decoder(owner).modules() if isinstance(m, nn.ModuleList) and len(m)]

    def having(is_layer: Callable[[nn.Module], bool]) -> list[nn.Module]:
        return [each for each in lists if all(map(is_layer, map(traversal.unwrap, each)))]

    def takes_mask(layer: nn.Module) -> bool:
        return "attention_mask" in signature.positional_names(layer)[1:]

    # The layers of a few older models have no base class of transformers'.
    return having(lambda layer: isinstance_by_name(layer, _LAYER)) or having(takes_mask)[:1]


def _code_names(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {*code.co_names, *code.co_varnames} if code else set()


def _is_recurrent(module: nn.Module) -> bool:
    return any(map(_RECURRENCE.search, _code_names(type(module).forward)))


def default_cp_plan(model: nn.Module) -> CPPlan:
    """Return a plan that shards only the layers' hidden states, after positions and masks exist."""
    plan: CPPlan = {}
    gathered: dict[str, str] = {}
    for prefix, owner in outermost_models(model):
        decoder, lists = set(_get_decoder(owner).modules()), _find_layer_lists(owner)
        layers = [traversal.unwrap(layer) for each in lists for layer in each.children()]
        inside = {module for layer in layers for module in layer.modules()} - set(layers)
        for own, module in traversal.named_modules(owner):
            name = traversal.join_name(prefix, own) if own else prefix
            if module not in decoder or any(fqn.is_within(name, outer) for outer in gathered):
                continue
            if isinstance(module, nn.ModuleList):
                if module in lists:
                    plan[f"{name}.*"] = {ParamId(index=0): CPInput(1)}
                    if not _has_token_loss(owner):
                        plan[f"{name}.{len(module) - 1}"] = [CPOutput(1)]
            elif own.endswith(".experts") and not isinstance(module, nn.ModuleDict):
                plan[name] = TOKENWISE
            elif module in inside and _is_recurrent(module):
                plan[name], gathered[name] = GATHERED, type(module).__name__
    if gathered:
        warnings.warn(
            f"{', '.join(dict.fromkeys(gathered.values()))} carries a state along the sequence, "
            "so under cp each rank runs it on all tokens, and only the rest of the model is "
            "sharded. With activation checkpointing, a rank holds those of one layer at a time.",
            stacklevel=1,
        )
    return plan


@dataclass
class _RestoreAttention:
    """A handle whose removal restores a config's attention implementation."""

    config: Any
    original: str | None

    def remove(self) -> None:
        vars(self.config)[_IMPLEMENTATION] = self.original


def _needs_more_than_sdpa(eager: Any) -> bool:
    # Some versions of transformers have "sdpa" drop a soft cap in silence.
    return bool(_code_names(eager) & {"softcap", "sinks"})


def _get_substitute(model: Any, name: str | None) -> str | None:
    """Return the attention that means the same, and that context parallelism overrides.

    None for a user's own or a hand-written one, which stays, and whose operations are checked.
    """
    # These import transformers.
    from backendmap.integrations.transformers import eager_attention, flash_attention

    own = {type(m) for m in model.modules() if vars(m).get("config") is model.config}
    functions = set(filter(None, map(eager_attention.find_eager_function, own)))
    if name in (None, "eager", "flex_attention"):
        # What a subclass's own forward pass gives the interface cannot be known.
        unknown = (cls for cls in own if not eager_attention.find_eager_function(cls))
        bases = (base for cls in unknown for base in cls.__mro__ if issubclass(base, nn.Module))
        inherited = set(filter(None, map(eager_attention.find_eager_function, bases)))
        if model._supports_sdpa and not any(map(_needs_more_than_sdpa, functions | inherited)):
            return "sdpa"
        if functions and not inherited:
            eager_attention.register()
            return eager_attention.NAME
    elif flash_attention.is_flash(str(name)) and (model._supports_sdpa or functions):
        flash_attention.register()
        return flash_attention.NAME
    return None


def install_cp_hooks(model: nn.Module, cp_state: CPState) -> None:
    """Hook masks, caches and outputs, and switch the attention. Call it after the plan's hooks."""
    for _, owner in outermost_models(model):
        hook = _ModelHook(cp_state)
        layers = {layer for each in _find_layer_lists(owner) for layer in each.children()}
        for _, module in traversal.named_modules(owner):
            if is_transformers_model(module):
                module_state.track(
                    module,
                    module.register_forward_pre_hook(hook.before, with_kwargs=True),
                    module.register_forward_hook(hook.after, always_call=True),
                )
                original = vars(module.config).get(_IMPLEMENTATION)
                if name := _get_substitute(module, original):
                    module_state.track(module, _RestoreAttention(module.config, original))
                    vars(module.config)[_IMPLEMENTATION] = name
                if original in (None, "eager"):
                    hook.eager_configs.append(module.config)
            elif module in layers or isinstance_by_name(module, _LAYER):
                module_state.track(
                    module, module.register_forward_pre_hook(_drop_cache, with_kwargs=True)
                )


def _cache_class() -> type:
    return sys.modules["transformers.cache_utils"].Cache


@dynamo_disable
def _drop_cache(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    # The model still makes a cache, because its masks depend on whether it does.
    if any(isinstance(value, tensor.SeqShardedTensor) for value in (*args, *kwargs.values())):
        return containers.map_tensors(lambda _: None, (args, kwargs), _cache_class())
    return None


class _ModelHook:
    """The hooks on one model of transformers and on the models inside it.

    They start and stop lazy masks, suspend the plan for a call with a cache, and gather outputs.
    """

    def __init__(self, cp_state: CPState) -> None:
        self.eager_configs: list[Any] = []
        self._cp_state = cp_state
        self._call: ForwardState | None = None
        self._outer: nn.Module | None = None
        self._arguments: dict[str, Any] = {}
        self._was_sharding = True

    @dynamo_disable
    def before(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self._cp_state.call
        if call is None:
            return None
        if self._outer is None or self._call is not call:
            self._call, self._outer, self._was_sharding = call, model, call.shards_inputs
            self._arguments = arguments = signature.bind_arguments(model, args, kwargs)
            if arguments.get("use_cache") or any(
                isinstance(v, _cache_class()) for v in arguments.values()
            ):
                call.shards_inputs = False
        shortest = FEWEST_PER_RANK * self._cp_state.group.size if call.shards_inputs else math.inf
        masks.start_lazy_masks(masks.MaskOptions(self.eager_configs, shortest))
        if call.shards_inputs:
            return None
        return containers.map_tensors(tensor.full_tensor, (args, kwargs))

    @dynamo_disable
    def after(self, model: nn.Module, args: Any, output: Any) -> Any:
        arguments, call = self._arguments, self._call
        if call is None:
            return None
        shards_inputs = call.shards_inputs
        if model is self._outer:
            self._call, self._outer, self._arguments = None, None, {}
            call.shards_inputs = self._was_sharding
            masks.stop_lazy_masks()
        if not (shards_inputs and any(layout.is_sharded for layout in call.layouts)):
            return None
        output = containers.map_tensors(lambda _: None, output, _cache_class())
        values = list((containers.get_items(output) or {}).values())
        logits_to_keep = arguments.get("logits_to_keep")
        if self._outer is not None:  # The last hidden states go on to the head.
            sharded = [] if torch.is_tensor(logits_to_keep) or logits_to_keep else values[:1]
        else:  # The logits follow the loss.
            sharded = values[1:2] if arguments.get("labels") is not None else []
            call.sharded_outputs += sharded
        return containers.map_tensors(
            lambda t: t if any(t is k for k in sharded) else tensor.full_tensor(t), output
        )
