"""Stored LoRAs of layers that the model's library has since renamed, or fused into one parameter.

Under transformers 4, each expert of a Mixtral had three linears, and each of those its own LoRA.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from backendmap.adapters import peft_format
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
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
