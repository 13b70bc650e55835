"""Stored tensors of layers that the model's library has since renamed, or fused into one parameter.

Under transformers 4, each expert of a Mixtral had three linears, and each of those its own LoRA.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from backendmap.adapters import peft_format
from backendmap.adapters.layers import LORA_BIAS, MAGNITUDE
from backendmap.adapters.replacements import TOKENS
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.core import fqn
from backendmap.model import traversal
from backendmap.model.integration import get_integration

Factors = dict[str, torch.Tensor]


class Conversion(NamedTuple):
    """What the model has for the stored layers that it lacks.

    Attributes:
        renamed: the new name of each layer that has only been renamed.
        fused: the factors for each parameter that others were fused into.
        sources: the stored layers that those are made of.
    """

    renamed: dict[str, str]
    fused: dict[str, Factors]
    sources: set[str]


def rename_tensors(
    model: nn.Module, stored: Mapping[str, LazyTensor]
) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Return the tensors, under today's keys unless they are a LoRA's, and their old names."""
    names = {ref.path for ref in traversal.tensor_refs(model, aliases=True)}
    modules = dict(traversal.named_modules(model, aliases=True))
    renamed: dict[str, LazyTensor] = {}
    unknown: dict[bool, dict[str, LazyTensor]] = {False: {}, True: {}}
    for key, tensor in stored.items():
        path, name, is_embedding = peft_format.parse_key(key)
        path, is_tokens = peft_format.unnest(path, modules)[0], name == TOKENS
        own = traversal.join_name(path, "weight" if is_tokens else name)
        is_lora = is_embedding is not None or name in (MAGNITUDE, LORA_BIAS)
        # BitFit may have added a bias.
        if is_lora or own in names or (name == "bias" and path in modules):
            renamed[key] = tensor
        else:
            unknown[is_tokens][own] = tensor
    root = modules[""]
    old_names: dict[str, str] = {}
    for is_tokens, tensors in unknown.items():
        mapped = get_integration(root).map_checkpoint_keys(root, names, tensors) if tensors else {}
        olds = {id(tensor): name for name, tensor in tensors.items()}
        for name, tensor in mapped.items():
            layer, old = fqn.parent_name(name), olds.get(id(tensor), name)
            old_names |= {name: old, layer: fqn.parent_name(old)}
            key = peft_format.tokens_key(layer) if is_tokens else peft_format.PREFIX + name
            renamed[key] = tensor
    return renamed, old_names


def convert_layers(model: nn.Module, stored: Mapping[str, LazyTensor]) -> Conversion:
    """Map the factors of unknown layers as the library would map those layers' weights."""
    modules = dict(traversal.named_modules(model, aliases=True))
    unknown: dict[str, dict[str, LazyTensor]] = {"lora_A": {}, "lora_B": {}}
    for key, tensor in stored.items():
        path, name, is_embedding = peft_format.parse_key(key)
        if is_embedding is not None and peft_format.unnest(path, modules)[0] not in modules:
            unknown[name][f"{path}.weight"] = tensor
    if not all(unknown.values()):
        return Conversion({}, {}, set())
    stacks = {ref.path for ref in traversal.parameter_refs(model) if len(ref.piece().shape) == 3}
    layers = {
        f"{peft_format.nest(path, depth)}.weight"
        for path, module in modules.items()
        for depth in range(len(module._parameters))
    }
    root = modules[""]
    a, b = (
        get_integration(root).map_checkpoint_keys(root, stacks | layers, tensors)
        for tensors in unknown.values()
    )
    old_names = {id(tensor): key for key, tensor in unknown["lora_A"].items()}
    kept = {old_names[id(t)]: name for name, t in a.items() if id(t) in old_names}
    fused = {name: _fuse(a[name].read(), b[name].read()) for name in a if name in stacks & b.keys()}
    return Conversion(
        {old.removesuffix(".weight"): new.removesuffix(".weight") for old, new in kept.items()},
        fused,
        {key.removesuffix(".weight") for key in unknown["lora_A"] if fused and key not in kept},
    )


def _fuse(a: torch.Tensor, b: torch.Tensor) -> Factors:
    """Return one LoRA for layers whose factors are concatenated: B becomes block-diagonal."""
    if a.dim() == b.dim() == 3 and (count := a.shape[1] // max(b.shape[2], 1)) > 1:
        b = torch.stack([torch.block_diag(*expert.chunk(count)) for expert in b])
    return {"lora_A": a, "lora_B": b}
