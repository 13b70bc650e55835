"""What the models of transformers need beyond their plan: masks, caches and logits."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from backendmap._compat.compile import dynamo_disable
from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.core.imports import isinstance_by_name
from backendmap.integrations.transformers import masks
from backendmap.integrations.transformers.models import is_transformers_model
from backendmap.model import containers, module_state, signature, traversal
from backendmap.parallel.context import tensor
from backendmap.parallel.context.plan import TOKENWISE, CPInput, CPOutput, CPPlan, ParamId
from backendmap.parallel.context.seq_layout import FEWEST_PER_RANK
from backendmap.parallel.context.state import CPState, ForwardState

_LAYER = "transformers.modeling_layers.GradientCheckpointingLayer"
_IMPLEMENTATION = "_attn_implementation_internal"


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
    if "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
        return False
    is_causal = getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss"
    return is_causal and signature.get_method(model, "generate") is not None


def default_cp_plan(model: nn.Module) -> CPPlan:
    """Return a plan that shards only the layers' hidden states, after positions and masks exist."""
    plan: CPPlan = {}
    for prefix, owner in outermost_models(model):
        decoder = set(_get_decoder(owner).modules())
        for own, module in traversal.named_modules(owner):
            name = traversal.join_name(prefix, own) if own else prefix
            if module not in decoder:
                continue
            if isinstance(module, nn.ModuleList) and len(module):
                if all(isinstance_by_name(traversal.unwrap(layer), _LAYER) for layer in module):
                    plan[f"{name}.*"] = {ParamId(index=0): CPInput(1)}
                    if not _has_token_loss(owner):
                        plan[f"{name}.{len(module) - 1}"] = [CPOutput(1)]
            elif own.endswith(".experts") and not isinstance(module, nn.ModuleDict):
                plan[name] = TOKENWISE
    return plan


def check_cp_support(model: nn.Module, split: set[str]) -> None:
    """Raise now if the first call would. ``split`` names the modules with sharded inputs."""
    for prefix, owner in outermost_models(model):
        layers = [
            (n, m)
            for n, m in traversal.named_modules(model)
            if n in split and isinstance_by_name(m, _LAYER)
        ]
        layers = [(name, layer) for name, layer in layers if fqn.is_within(name, prefix)]
        if layers and not getattr(_get_decoder(owner), "_supports_sdpa", True):
            raise PlanError(
                prefix,
                f"{type(owner).__name__} has no attention by scaled_dot_product_attention, which "
                "is what context parallelism overrides. Use tp or dp for it.",
            )
        for name, layer in layers:
            for own, module in traversal.named_modules(layer):
                if isinstance(module, nn.Conv1d) and module.kernel_size != (1,):
                    raise PlanError(
                        traversal.join_name(name, own),
                        "it is a convolution over the sequence, which context parallelism cannot "
                        "shard. Use tp or dp for this model.",
                    )


@dataclass
class _RestoreAttention:
    """A handle whose removal restores a config's attention implementation."""

    config: Any
    original: str | None

    def remove(self) -> None:
        vars(self.config)[_IMPLEMENTATION] = self.original


def _get_substitute(name: str | None) -> str | None:
    """Return the attention that means the same and calls ``scaled_dot_product_attention``.

    None for a user's own, which stays, and whose operations are checked as all others are.
    """
    if name in (None, "eager", "flex_attention"):
        return "sdpa"
    from backendmap.integrations.transformers import flash_attention  # It imports transformers.

    if flash_attention.is_flash(str(name)):
        flash_attention.register()
        return flash_attention.NAME
    return None


def install_cp_hooks(model: nn.Module, cp_state: CPState) -> None:
    """Hook masks, caches and outputs, and switch the attention. Call it after the plan's hooks."""
    for _, owner in outermost_models(model):
        hook = _ModelHook(cp_state)
        for _, module in traversal.named_modules(owner):
            if is_transformers_model(module):
                module_state.track(
                    module,
                    module.register_forward_pre_hook(hook.before, with_kwargs=True),
                    module.register_forward_hook(hook.after, always_call=True),
                )
                original = vars(module.config).get(_IMPLEMENTATION)
                if module._supports_sdpa and (name := _get_substitute(original)):
                    module_state.track(module, _RestoreAttention(module.config, original))
                    vars(module.config)[_IMPLEMENTATION] = name
                    if original in (None, "eager"):
                        hook.eager_configs.append(module.config)
            elif isinstance_by_name(module, _LAYER):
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
            self._call, self._outer, self._arguments, call.shards_inputs = (
                None,
                None,
                {},
                self._was_sharding,
            )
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
