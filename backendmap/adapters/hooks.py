"""Forward hooks that add adapters' deltas to the output of any class of layer.

A linear that ``parallelize`` has sharded adds them itself, and so needs no extra collective.
Pickled models name ``before`` and ``after``.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap.adapters import base_weight, shadows
from backendmap.adapters.layers import BIAS, Lora
from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed import autograd
from backendmap.model import adapter_state, module_state
from backendmap.model.adapter_state import FeatureShard, LayerCall
from backendmap.model.description import is_transposed
from backendmap.model.storage import ParamRef


def register_hooks(layer: nn.Module) -> None:
    """Register ``before`` and ``after`` on a layer, unless it has them."""
    hooks = adapter_state.ensure_adapter_state(layer).hooks
    if not hooks:
        hooks.append(layer.register_forward_pre_hook(before))
        # Run first: a later hook may free the weights, and a user's should see the adapted output.
        options = {"with_kwargs": True, "prepend": True, "always_call": True}
        hooks.append(layer.register_forward_hook(after, **options))


def adds_its_bias(layer: nn.Module) -> bool:
    """Whether the layer runs ``nn.Linear.forward``, which also adds a bias attached later."""
    return type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)


def _has_style(layer: nn.Module) -> bool:
    """Whether ``tp`` shards the layer. One in an expert that ``ep`` has placed runs whole."""
    sharding = module_state.get_partition(layer, "weight")
    return sharding is not None and sharding[1].axis == "tp"


def before(layer: nn.Module, _: object) -> None:
    """Forward pre-hook: adapt parameters, and hide a BitFit bias that the layer is not to add."""
    shadows.shadow_parameters(layer)
    # Another class may ignore a bias that it was not made with, or take it for a local shard.
    state = adapter_state.ensure_adapter_state(layer)
    if BIAS not in state.additions or _has_style(layer):
        return
    if not (adds_its_bias(layer) and state.is_active(BIAS)):
        vars(layer)["bias"] = None


def after(layer: nn.Module, args: Any, *rest: Any) -> Any:
    """Forward hook: restore what `before` has hidden, and add the deltas to the output."""
    state = adapter_state.ensure_adapter_state(layer)
    was_hidden = BIAS in state.additions and vars(layer).get("bias", ...) is None
    if was_hidden:  # torch 2.11 cannot compile pop.
        del vars(layer)["bias"]
    try:
        # After an exception, torch passes no keywords.
        has_failed = len(rest) < 2 or rest[1] is None
        result = None if has_failed else _add_deltas(layer, args, rest[0], rest[1], was_hidden)
    finally:
        replaced = shadows.restore_parameters(layer)
    if replaced and not has_failed:
        raise NotImplementedError(
            f"A hook of this {type(layer).__name__} has replaced {replaced[0]}, and with it the "
            "LoRA's delta. Register that hook before you add the LoRA."
        )
    return result


def _add_deltas(layer: Any, args: Any, kwargs: Any, result: Any, was_hidden: bool) -> Any:
    """Return the layer's result with its adapters' deltas, or None if it is to stay as it is."""
    # A bias that was not hidden is in the output already.
    active = adapter_state.ensure_adapter_state(layer).active_on_output()
    adapters = [each for each in active if each.kind != BIAS or was_hidden]
    loras = [each for each in adapters if isinstance(each, Lora)]
    is_embedding = any(lora.is_lookup for lora in loras)
    if not adapters or (_has_style(layer) and not is_embedding):
        return None
    x = args[0] if args else next(iter(kwargs.values()))
    # Some frameworks return the bias separately.
    is_pair = (
        type(result) is tuple and len(result) == 2 and dispatch.backend_of(layer) != NATIVE_BACKEND
    )
    output = result[0] if is_pair else result
    shard = _feature_shard(layer, x, output, is_embedding)
    call = LayerCall(output if is_embedding else None)
    if any(lora.use_dora for lora in loras) and not (is_embedding or is_pair or shard):
        call = LayerCall(output, None if was_hidden else base_weight.read_bias(layer))
    for adapter in adapters:
        if shard is None:
            delta = adapter.delta(layer, x, None, call)
        elif shard.is_row:
            partial_sum = adapter.delta(layer, x, shard, call)
            delta = autograd.reduce_from_tp_region(partial_sum, shard.group)
        else:
            delta = adapter.delta(layer, autograd.copy_to_tp_region(x, shard.group), shard, call)
        output = (output + delta).to(output.dtype)
    return (output, result[1]) if is_pair else output


def _feature_shard(
    layer: nn.Module, x: Any, output: Any, is_embedding: bool
) -> FeatureShard | None:
    """Return this rank's features in this call, if the layer's own framework has sharded them."""
    state = adapter_state.ensure_adapter_state(layer)
    rows, columns = state.shape
    if _is_local(x) and _is_local(output):
        if is_embedding and output.shape == (*x.shape, columns):
            return None
        if is_embedding and _has_style(layer) and output.shape[:-1] == x.shape:
            # Such as T5's bias of each head.
            state.share = state.share or _build_feature_shard(layer, False, 1)
            return state.share
        if not is_embedding and x.shape[:-1] == output.shape[:-1]:
            is_row, is_column = x.shape[-1] != columns, output.shape[-1] != rows
            if not (is_row or is_column):
                return None
            dim = int(is_row != is_transposed(ParamRef("", layer, "weight")))
            shard = state.share = state.share or _build_feature_shard(layer, is_row, dim)
            if shard is not None and is_row != is_column and is_row == shard.is_row:
                return shard
    shapes = [tuple(v.shape) if _is_local(v) else type(v).__name__ for v in (x, output)]
    raise NotImplementedError(
        f"An adapter cannot follow this {type(layer).__name__}, which has a weight of "
        f"{state.shape} and turned {shapes[0]} into {shapes[1]}. Its input and output must be "
        "ordinary tensors with the same tokens. Leave it out of the targets, or shard the "
        "native model with parallelize()."
    )


def _is_local(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not hasattr(value, "device_mesh")


def _build_feature_shard(layer: nn.Module, is_row: bool, dim: int) -> FeatureShard | None:
    """Collective: find this rank's features along ``dim`` of the weight.

    The piece's last axis shards the features. Its other axes shard only their storage.
    """
    piece = ParamRef("", layer, "weight").piece()
    if not piece.axes:
        return None
    *others, group = piece.axes
    with torch.inference_mode(False):
        flags = torch.zeros(piece.shape[dim], dtype=torch.int32, device=group.device)
        for box, _ in piece.parts:
            flags[box.index[dim]] = 1
        for other in others:
            other.all_reduce(flags, "max")
        (features,) = flags.nonzero().T
    first = int(features[0]) if len(features) else 0
    return FeatureShard(group, is_row, partial(_select_features, features), first, len(flags))


def _select_features(features: torch.Tensor, full: torch.Tensor, dim: int) -> torch.Tensor:
    return full.index_select(dim, features)
