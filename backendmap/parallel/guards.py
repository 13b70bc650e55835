"""Methods that would take a rank's part of the model for all of it, and so refuse."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from backendmap.core.pretrained import is_transformers_model
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import cuts, traversal


def guard_full_model_methods(model: nn.Module, grid: ParallelDims) -> None:
    cuts.mark(model, grid).hooks.append(model.register_load_state_dict_pre_hook(_before_loading))
    for _, module in traversal.named_modules(model):
        if is_transformers_model(module):
            cuts.override(module, grid, "save_pretrained", partial(_save, module))
            cuts.override(module, grid, "resize_token_embeddings", _resize)


def _are_whole(model: nn.Module, state: Mapping[str, Any], prefix: str = "") -> Iterator[bool]:
    """Yield for each split tensor that the state has whether it has all of it."""
    for slot in traversal.tensor_refs(model, aliases=True):
        value = state.get(prefix + slot.path)
        if isinstance(value, torch.Tensor) and cuts.is_tp_sharded(slot.layer, slot.name):
            whole = slot.piece().shape
            if whole != (slot.kept_here()[1] or slot.raw).shape:
                yield value.shape == whole


def _before_loading(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    if any(_are_whole(model, state, prefix)):
        raise ValueError(
            "The state is that of the whole model, and load_state_dict() takes this rank's parts. "
            "Use load_full_state_dict(model, state)."
        )


def _save(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = kwargs.get("state_dict")
    if state is None or not all(_are_whole(model, state)):
        raise NotImplementedError(
            "Each rank holds only a part of this model. Call full_state_dict(model) on all ranks, "
            "and pass the result as state_dict=."
        )
    return type(model).save_pretrained(model, *args, **kwargs)


def _resize(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "Each rank holds only a part of this model. Resize its embeddings before parallelize()."
    )
