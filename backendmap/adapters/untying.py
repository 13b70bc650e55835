"""Giving some layers of a tied weight their own, for a merge that makes them differ."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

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


def untie(refs: list[ParamRef]) -> None:
    """Give these layers one new parameter with the values that they have."""
    with torch.inference_mode(False):
        own = nn.Parameter(refs[0].raw.detach().clone(), refs[0].raw.requires_grad)
    for ref in refs:
        ref.replace(own)
    sharded_param.mark_tp_shards(refs)


def forget_ties(model: nn.Module, untied: list[str]) -> None:
    """Keep transformers from tying these weights again, here or after a ``save_pretrained``.

    One flag stands for all of a model's ties. So the others end too, or ``save_pretrained`` would
    leave out tensors that ``from_pretrained`` no longer fills in.
    """
    modules: dict[str, Any] = {
        name: module
        for name, module in traversal.named_modules(model)
        if vars(module).get("all_tied_weights_keys")
    }
    declared = {
        name: [
            (traversal.join_name(name, target), traversal.join_name(name, source))
            for target, source in module.all_tied_weights_keys.items()
        ]
        for name, module in modules.items()
    }
    configs = {
        id(modules[name].config)
        for name, pairs in declared.items()
        if any(target in untied or source in untied for target, source in pairs)
    }
    refs = {ref.path: ref for ref in traversal.parameter_refs(model)}
    for name, module in modules.items():
        if id(module.config) not in configs:
            continue
        module.config.tie_word_embeddings, module.all_tied_weights_keys = False, {}
        for ref in (refs[target] for target, _ in declared[name] if target in refs):
            if sum(each.raw is ref.raw for each in refs.values()) > 1:
                untie([ref])
