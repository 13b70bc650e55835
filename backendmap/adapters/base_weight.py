"""A layer's own weight as an adapter finds it during a call, however a backend stores it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed import autograd
from backendmap.model import adapter_state, full_tensor, module_state, traversal
from backendmap.model.adapter_state import FeatureShard
from backendmap.model.description import describe, is_transposed
from backendmap.model.sharded_param import local_shards
from backendmap.model.storage import ParamRef


def _is_plain(ref: ParamRef) -> bool:
    """Whether a layer computes with a parameter as torch would store it, or its shard of ``tp``."""
    backend, piece = ref.backend_and_piece(tp_local=True)
    if piece is None:
        return True
    if piece._codec is not None:
        return False
    if piece.flat or backend == NATIVE_BACKEND:
        return True
    forms = [(view.shape, view.stride()) for _, view in piece.parts]
    is_whole = all(group.size == 1 for group in piece.axes)
    return is_whole and forms == [(ref.raw.shape, ref.raw.stride())]


def has_plain_parameters(layer: nn.Module) -> bool:
    """Whether an adapter can read and replace the layer's parameters as attributes, in a call."""
    return all(_is_plain(ref) for ref in traversal.own_parameters("", layer) if not ref.is_adapter)


def get_form(layer: nn.Module) -> tuple[bool, bool, float]:
    """Return whether the layer's parameters are plain, its weight is transposed, and its scale."""
    state = adapter_state.ensure_adapter_state(layer)
    # Kept, because torch.compile cannot follow the questions to a backend.
    if state.form is None:
        is_flipped = is_transposed(ParamRef("", layer, "weight"))
        state.form = has_plain_parameters(layer), is_flipped, describe(layer).scale
    return state.form


def read_local(layer: Any) -> torch.Tensor | None:
    """Collective if the backend gathers: return this rank's logical weight, if that is plain."""
    is_readable, is_flipped, scale = get_form(layer)
    if not is_readable:
        return None
    with local_shards(layer):
        # A view, which stays plain when the parameter is marked as a shard again.
        weight = layer.weight[:]
    weight = weight.T if is_flipped else weight
    return weight if scale == 1 else weight * scale


def read_bias(layer: Any) -> torch.Tensor | None:
    """Collective if the backend gathers: return this rank's bias, if the layer has one."""
    with local_shards(layer):
        bias = getattr(layer, "bias", None)
        return bias[:] if isinstance(bias, torch.Tensor) else None


def read(layer: Any, shard: FeatureShard | None, dim: int, *, needs_grad: bool) -> torch.Tensor:
    """Collective: return the logical weight, or its features along ``dim`` that ``shard`` has."""
    shape, weight = adapter_state.ensure_adapter_state(layer).shape, read_local(layer)
    sharding = module_state.get_partition(layer, "weight")
    if weight is not None and (shard is not None or weight.shape == shape):
        return weight
    _, is_flipped, scale = get_form(layer)
    if weight is not None and sharding is not None:
        dims, last = module_state.get_dims(layer), int(sharding[0] != is_flipped)
        assert dims is not None
        shards, group = weight.transpose(last, 1), dims.group("tp")
        return autograd.gather_from_tp_region(shards, sharding[1], group).transpose(last, 1)
    piece = ParamRef("weight", layer, "weight")._piece_in_stage()
    if needs_grad and piece.tensor.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            f"With use_dora, the weight of this {type(layer).__name__} cannot get its gradient. "
            "Keep it frozen."
        )
    full = full_tensor.gather_full_tensor(piece) * scale
    full = full.T if is_flipped else full
    return full if shard is None else shard.select(full, dim)
