"""Refusing a full state dict in ``load_state_dict``, which takes this rank's shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from backendmap.model import module_state, traversal


def guard_load_state_dict(model: nn.Module) -> None:
    module_state.track(model, model.register_load_state_dict_pre_hook(_before_loading))


def iter_is_full(model: nn.Module, state: Mapping[str, Any], prefix: str = "") -> Iterator[bool]:
    """Yield for each split tensor that the state has whether it has all of it."""
    for ref in traversal.tensor_refs(model, aliases=True):
        value = state.get(prefix + ref.path)
        if isinstance(value, torch.Tensor) and ref.is_tp_sharded:
            whole = ref.piece().shape
            if whole != (ref.backend_and_piece(tp_local=True)[1] or ref.raw).shape:
                yield value.shape == whole


def _before_loading(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    if any(iter_is_full(model, state, prefix)):
        raise ValueError(
            "The state is that of the whole model, and load_state_dict() takes this rank's parts. "
            "Use load_full_state_dict(model, state)."
        )
