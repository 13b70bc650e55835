"""DoRA's factor for each output feature: its magnitude over the norm of its adapted weights."""

from __future__ import annotations

from typing import Any

import torch

from backendmap.adapters import base_weight
from backendmap.distributed import autograd
from backendmap.distributed.process_group import Group
from backendmap.model import module_state
from backendmap.model.adapter_state import FeatureShard


def divide(magnitude: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    """Return the factors. A feature whose weights are all zero stays so, where PEFT gives NaN."""
    return magnitude / squares.masked_fill(squares == 0, 1).sqrt()


@torch.no_grad()
def sum_squares(
    weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale: float, group: Group | None
) -> torch.Tensor:
    """Collective: sum the squares in each row of ``weight + scale * b @ a``, and over ``group``."""
    dtype = torch.promote_types(a.dtype, torch.float32)
    with torch.autocast(a.device.type, enabled=False):
        adapted = torch.addmm(weight.to(dtype), b.to(dtype), a.to(dtype), alpha=scale)
        squares = adapted.square_().sum(1)
    return squares if group is None else autograd.reduce_from_tp_region(squares, group)


@torch.no_grad()
def sum_embedding_squares(
    layer: Any, a: torch.Tensor, b: torch.Tensor, scale: float, shard: FeatureShard | None
) -> torch.Tensor:
    """Collective: return `sum_squares` for an embedding, whose features are its columns."""
    sharding, dims = module_state.get_partition(layer, "weight"), module_state.get_dims(layer)
    if dims and sharding and sharding[0] == 0 and sharding[1].axis == "tp":
        weight, group = base_weight.read_local(layer), dims.group("tp")
        if weight is not None:
            return sum_squares(weight.T, sharding[1].select(a, 1, group.rank), b, scale, group)
    return sum_squares(base_weight.read(layer, shard, 1, needs_grad=False).T, a, b, scale, None)
