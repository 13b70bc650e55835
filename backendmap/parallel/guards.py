"""Refusing a full state dict in ``load_state_dict``, which takes this rank's shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from backendmap.model import module_state, traversal


def guard_load_state_dict(model: nn.Module) -> None:
    """Make the model's ``load_state_dict`` raise if it is given full tensors for sharded ones."""
    module_state.track(model, model.register_load_state_dict_pre_hook(_before_loading))


def iter_is_full(model: nn.Module, state: Mapping[str, Any], prefix: str = "") -> Iterator[bool]:
    """Yield, for each tensor-parallel tensor in ``state``, whether it has the global shape."""
    for ref in traversal.tensor_refs(model, aliases=True):
        value = state.get(prefix + ref.path)
        if isinstance(value, torch.Tensor) and ref.is_tp_sharded:
            global_shape = ref.piece().shape
            if global_shape != (ref.backend_and_piece(tp_local=True)[1] or ref.raw).shape:
                yield value.shape == global_shape


def _before_loading(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    if any(iter_is_full(model, state, prefix)):
        raise ValueError(
            "The state dict has full tensors, and load_state_dict() takes this rank's shards. "
            "Use load_full_state_dict(model, state)."
        )
