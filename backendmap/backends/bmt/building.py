"""ModelCenter's layers from torch.nn's arguments, with torch.nn's defaults and initial values."""

from __future__ import annotations

from typing import Any

import torch

from backendmap.backends.bmt import adoption, group
from backendmap.core.discovery import PLAIN
from backendmap.core.mapping import BackendMapping


def build(kind: str, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if kind in ("module", "parameter"):
        return cls(*args, **kwargs)
    plain = BackendMapping(PLAIN).build(kind, *args, **kwargs)
    adoption.check(plain)
    layer = _native(kind, cls, plain)
    if layer is None:
        return adoption.adopt(plain, blocks=False)
    for name, parameter in plain.named_parameters():
        layer._parameters[name] = adoption.distributed(parameter)
    group.publish()
    return layer


def _native(kind: str, cls: type, plain: Any) -> Any:
    """Return ModelCenter's layer for ``plain``, or None if it has none that computes the same."""
    if plain.weight is None or not adoption.is_distributable(plain.weight):
        return None
    dtype = plain.weight.dtype
    if kind == "linear":
        return cls(plain.in_features, plain.out_features, bias=plain.bias is not None, dtype=dtype)
    if kind == "embedding":
        if plain.scale_grad_by_freq:
            return None
        layer = cls(plain.num_embeddings, plain.embedding_dim, dtype=dtype)
        # Given to the constructor, it would be zeroed in a gathered copy.
        layer.padding_idx = plain.padding_idx
        return layer
    if plain.weight.dim() != 1:
        return None
    width = len(plain.weight)
    if kind == "layer_norm":
        return None if plain.bias is None else cls(width, dtype=dtype, eps=plain.eps)
    if dtype == torch.float64:  # ModelCenter's RMS norm takes the variance in float32.
        return None
    eps = torch.finfo(torch.float32).eps if plain.eps is None else plain.eps
    return cls(width, dtype=dtype, bias=False, eps=eps)
