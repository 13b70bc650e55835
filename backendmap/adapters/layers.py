"""What adapters compute. Pickled models name these classes; see ``_compat/pickles.py``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from backendmap.distributed import autograd
from backendmap.model import adapter_state, module_state
from backendmap.model.adapter_state import Adapter, FeatureShard

LORA, BIAS = "lora", "bias"


@dataclass
class Lora(Adapter):
    """``alpha / rank * B @ A`` is added to the weight. For a lookup, its transpose is."""

    rank: int
    alpha: float
    dropout: float
    is_lookup: bool
    names = ("lora_A", "lora_B")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def delta(self, layer: Any, x: torch.Tensor, share: FeatureShard | None) -> torch.Tensor:
        a, b = layer.lora_A, layer.lora_B
        if share is not None:
            a, b = (
                autograd.copy_to_tp_region(a, share.group),
                autograd.copy_to_tp_region(b, share.group),
            )
            a, b = (share.select(a, 1), b) if share.is_row else (a, share.select(b, 0))
        if self.is_lookup:
            # Under tensor parallelism the layer's own padding_idx counts this rank's rows.
            found = functional.embedding(
                x, a.T, module_state.get_original_attr(layer, "padding_idx")
            )
            return functional.linear(found, b) * (self.scale * getattr(layer, "embed_scale", 1))
        x = x.to(a.dtype)
        if self.dropout and layer.training:
            x = self._dropped(x, share)
        return functional.linear(functional.linear(x, a) * self.scale, b)

    def _dropped(self, x: torch.Tensor, share: FeatureShard | None) -> torch.Tensor:
        if share is None or not share.is_row:
            return functional.dropout(x, self.dropout)
        # Each rank draws for all features, or their random streams would part.
        width = x.shape[-1]
        padded = functional.pad(x, (share.first, share.size - share.first - width))
        return functional.dropout(padded, self.dropout).narrow(-1, share.first, width)


@dataclass
class Bias(Adapter):
    """The bias of a linear that had none. Once merged, it is no longer part of an adapter."""

    is_merged: bool = False
    names = ("bias",)

    def delta(self, layer: Any, x: torch.Tensor, share: FeatureShard | None) -> torch.Tensor:
        if share is None:
            return layer.bias
        bias = autograd.copy_to_tp_region(layer.bias, share.group)
        return bias * (share.group.rank == 0) if share.is_row else share.select(bias, 0)


def get_lora(layer: nn.Module) -> Lora | None:
    record = adapter_state.get_adapter_state(layer)
    found = record and record.additions.get(LORA)
    return found if isinstance(found, Lora) else None
