"""The LoRA and BitFit adapters. Pickled models name these classes; see ``_compat/pickles.py``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from backendmap.adapters.parameter_lora import ParameterLora, get_parameter_loras
from backendmap.distributed import autograd
from backendmap.model import adapter_state, module_state
from backendmap.model.adapter_state import FeatureShard, OutputAdapter

LORA, BIAS = "lora", "bias"


@dataclass
class Lora(OutputAdapter):
    """Adds ``alpha / rank * B @ A`` to the weight; to an embedding (``is_lookup``), transposed."""

    rank: int
    alpha: float
    dropout: float
    is_lookup: bool
    names = ("lora_A", "lora_B")
    kind = LORA

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def factor_shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Return the shapes of A and B, given the logical weight's."""
        outputs, inputs = shape[:: -1 if self.is_lookup else 1]
        return [(self.rank, inputs), (outputs, self.rank)]

    def _local_weights(self, layer: Any, shard: FeatureShard | None) -> tuple[Any, Any]:
        a, b = layer.lora_A, layer.lora_B
        if shard is not None:
            a, b = (
                autograd.copy_to_tp_region(a, shard.group),
                autograd.copy_to_tp_region(b, shard.group),
            )
            a, b = (shard.select(a, 1), b) if shard.is_row else (a, shard.select(b, 0))
        return a, b

    def delta(self, layer: Any, x: torch.Tensor, shard: FeatureShard | None) -> torch.Tensor:
        if self.is_lookup:
            a, b = self._local_weights(layer, shard)
            # Under tensor parallelism the layer's own padding_idx counts this rank's rows.
            embedded = functional.embedding(
                x, a.T, module_state.get_original_attr(layer, "padding_idx")
            )
            return functional.linear(embedded, b) * (self.scale * getattr(layer, "embed_scale", 1))
        return functional.linear(*self.factors(layer, x, shard))

    def factors(
        self, layer: Any, x: torch.Tensor, shard: FeatureShard | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        a, b = self._local_weights(layer, shard)
        x = x.to(a.dtype)
        if self.dropout and layer.training:
            x = self._apply_dropout(x, shard)
        return functional.linear(x, a) * self.scale, b

    def _apply_dropout(self, x: torch.Tensor, shard: FeatureShard | None) -> torch.Tensor:
        if shard is None or not shard.is_row:
            return functional.dropout(x, self.dropout)
        # Each rank draws a mask for all features, or the ranks' RNG states would diverge.
        width = x.shape[-1]
        padded = functional.pad(x, (shard.first, shard.size - shard.first - width))
        return functional.dropout(padded, self.dropout).narrow(-1, shard.first, width)


@dataclass
class Bias(OutputAdapter):
    """A bias for a linear that had none. Once merged, it no longer counts as an adapter."""

    is_merged: bool = False
    names = ("bias",)

    def delta(self, layer: Any, x: torch.Tensor, shard: FeatureShard | None) -> torch.Tensor:
        if shard is None:
            return layer.bias
        bias = autograd.copy_to_tp_region(layer.bias, shard.group)
        return bias * (shard.group.rank == 0) if shard.is_row else shard.select(bias, 0)


def get_lora(layer: nn.Module) -> Lora | None:
    state = adapter_state.get_adapter_state(layer)
    adapter = state and state.additions.get(LORA)
    return adapter if isinstance(adapter, Lora) else None


AnyLora = Lora | ParameterLora


def get_loras(layer: nn.Module) -> list[AnyLora]:
    """Return the LoRA on a layer's output, or those on its parameters."""
    lora = get_lora(layer)
    return [lora] if lora else [*get_parameter_loras(layer)]
