"""Giving some layers of a tied weight their own, for a merge that makes them differ."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from backendmap.core import fqn
from backendmap.model import pp_shards, sharded_param, traversal
from backendmap.model.storage import ParamRef


def check_can_untie(ref: ParamRef, other: ParamRef) -> None:
    """Raise if a backend or a pipeline keeps the weight, and would not follow a new one."""
    if ref.backend_and_piece(tp_local=True)[1] is not None or pp_shards.is_staged(ref):
        raise NotImplementedError(
            f"modules_to_save or trainable_token_indices has set {ref.path} apart from "
            f"{other.path}, and a merge cannot untie them while a backend or a pipeline keeps "
            'them. Call convert(model, to="hf") first, or untie them before you shard the model.'
        )


def untie(model: nn.Module, refs: list[ParamRef]) -> None:
    """Give these layers one new parameter with the values that they have."""
    with torch.inference_mode(False):
        own = nn.Parameter(refs[0].raw.detach().clone(), refs[0].raw.requires_grad)
    for ref in refs:
        ref.replace(own)
    sharded_param.mark_tp_shards(refs)
    for name, module in traversal.named_modules(model):
        _forget_ties(module, {fqn.relative_name(r.path, name) for r in refs if _is_inside(r, name)})


def _is_inside(ref: ParamRef, name: str) -> bool:
    return not name or ref.path.startswith(f"{name}.")


def _forget_ties(module: Any, names: set[str]) -> None:
    """Keep transformers from tying the weights again, here or after a ``save_pretrained``."""
    declared = vars(module).get("all_tied_weights_keys") or {}
    if any(names & {target, source} for target, source in declared.items()):
        module.config.tie_word_embeddings, module.all_tied_weights_keys = False, {}
