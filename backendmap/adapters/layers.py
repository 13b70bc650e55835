"""The LoRA and BitFit adapters. Pickled models name these classes; see ``_compat/pickles.py``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from backendmap.adapters import base_weight, dora
from backendmap.adapters.parameter_lora import ParameterLora
from backendmap.distributed import autograd
from backendmap.model import adapter_state, module_state
from backendmap.model.adapter_state import (
    DEFAULT,
    Adapter,
    FeatureShard,
    LayerCall,
    OutputAdapter,
    Products,
)

BIAS = "bias"
FACTORS = ("lora_A", "lora_B")
MAGNITUDE, LORA_BIAS = "lora_magnitude_vector", "lora_B_bias"


@dataclass
class Lora(OutputAdapter):
    """Adds ``alpha / rank * B @ A`` to the weight; to an embedding (``is_lookup``), transposed.

    Attributes:
        use_dora: whether each output feature of the sum is rescaled to a trained magnitude.
        has_bias: whether B has a bias, as with PEFT's ``lora_bias``.
        is_tied: whether it is on a head, and its factors are those of the tied embedding.
    """

    rank: int
    alpha: float
    dropout: float
    is_lookup: bool
    use_dora: bool = False
    has_bias: bool = False
    is_tied: bool = False
    adapter_name: str = DEFAULT

    @property
    def names(self) -> tuple[str, ...]:
        own = [*FACTORS, *[MAGNITUDE] * self.use_dora, *[LORA_BIAS] * self.has_bias]
        return tuple([name + self.suffix for name in own])

    @property
    def kind(self) -> str:
        return f"lora{self.suffix}"

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def factor_shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Return the shape of each of its parameters, given the logical weight's."""
        outputs, inputs = shape[:: -1 if self.is_lookup else 1]
        a, b = (outputs, inputs) if self.is_tied else (inputs, outputs)
        return [(self.rank, a), (b, self.rank), *[(outputs,)] * (self.use_dora + self.has_bias)]

    def _local_weights(self, layer: Any, shard: FeatureShard | None) -> tuple[Any, Any]:
        a, b = getattr(layer, self.names[0]), getattr(layer, self.names[1])
        if shard is not None:
            a, b = (autograd.copy_to_tp_region(each, shard.group) for each in (a, b))
        if self.is_tied:
            a, b = b.T, a.T
        if shard is not None:
            a, b = (shard.select(a, 1), b) if shard.is_row else (a, shard.select(b, 0))
        return a, b

    def delta(
        self, layer: Any, x: torch.Tensor, shard: FeatureShard | None, call: LayerCall
    ) -> torch.Tensor:
        a, b = self._local_weights(layer, shard)
        if self.is_lookup:
            return self._look_up(layer, x, a, b, shard, call)
        x = self._apply_dropout(layer, x.to(a.dtype), shard)
        delta = functional.linear(functional.linear(x, a) * self.scale, b, self._bias(layer, shard))
        if not self.use_dora:
            return delta
        output, bias, weight = call
        # A bias that is sharded otherwise than the output cannot be taken out of it again.
        if (self.dropout and layer.training) or (bias is not None and len(bias) != len(b)):
            output = None
        if weight is None:
            dim = int(shard is not None and shard.is_row)
            weight = base_weight.read(layer, shard, dim, needs_grad=output is None)
        if output is None:
            output = functional.linear(x, weight.to(x.dtype))
        elif bias is not None:
            output = output - bias
        factor = self._dora_factor(layer, weight, a, b, shard)
        return (factor - 1) * output + factor * delta

    def _look_up(
        self,
        layer: Any,
        ids: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        shard: FeatureShard | None,
        call: LayerCall,
    ) -> torch.Tensor:
        # Under tensor parallelism the layer's own padding_idx counts this rank's rows.
        found = functional.embedding(ids, a.T, module_state.get_original_attr(layer, "padding_idx"))
        delta = functional.linear(found, b) * (self.scale * getattr(layer, "embed_scale", 1))
        if not self.use_dora:
            return delta
        assert call.output is not None
        squares = dora.sum_embedding_squares(layer, a, b, self.scale, shard)
        factor = dora.divide(self._magnitude(layer, shard), squares)
        return (factor - 1) * call.output + factor * delta

    def terms(
        self, layer: Any, x: torch.Tensor, shard: FeatureShard | None, weight: torch.Tensor
    ) -> tuple[Products, torch.Tensor | None]:
        a, b = self._local_weights(layer, shard)
        x = self._apply_dropout(layer, x.to(a.dtype), shard)
        hidden = functional.linear(x, a) * self.scale
        if not self.use_dora:
            return [(hidden, b)], self._bias(layer, shard)
        factor = self._dora_factor(layer, weight, a, b, shard).unsqueeze(1).to(a.dtype)
        return [(hidden, factor * b), (x, (factor - 1) * weight.to(a.dtype))], None

    def _bias(self, layer: Any, shard: FeatureShard | None) -> torch.Tensor | None:
        if not self.has_bias:
            return None
        return _local_bias(getattr(layer, self.names[2]), shard) * self.scale

    def _magnitude(self, layer: Any, shard: FeatureShard | None) -> torch.Tensor:
        magnitude = getattr(layer, self.names[2])
        if shard is None:
            return magnitude
        magnitude = autograd.copy_to_tp_region(magnitude, shard.group)
        return magnitude if shard.is_row else shard.select(magnitude, 0)

    def _dora_factor(
        self,
        layer: Any,
        weight: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        shard: FeatureShard | None,
    ) -> torch.Tensor:
        group = shard.group if shard is not None and shard.is_row else None
        squares = dora.sum_squares(weight, a, b, self.scale, group)
        return dora.divide(self._magnitude(layer, shard), squares)

    def _apply_dropout(
        self, layer: Any, x: torch.Tensor, shard: FeatureShard | None
    ) -> torch.Tensor:
        if not (self.dropout and layer.training):
            return x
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
    order = 3

    @property
    def names(self) -> tuple[str, ...]:
        return (BIAS,)

    @property
    def kind(self) -> str:
        return BIAS

    def delta(
        self, layer: Any, x: torch.Tensor, shard: FeatureShard | None, call: LayerCall
    ) -> torch.Tensor:
        return _local_bias(layer.bias, shard)

    def terms(
        self, layer: Any, x: torch.Tensor, shard: FeatureShard | None, weight: torch.Tensor
    ) -> tuple[Products, torch.Tensor | None]:
        return [], _local_bias(layer.bias, shard)


def _local_bias(bias: torch.Tensor, shard: FeatureShard | None) -> torch.Tensor:
    """Return this rank's shard or partial sum of a replicated bias."""
    if shard is None:
        return bias
    bias = autograd.copy_to_tp_region(bias, shard.group)
    return bias * (shard.group.rank == 0) if shard.is_row else shard.select(bias, 0)


def get_adapters(layer: nn.Module, adapter_name: str | None = None) -> list[Adapter]:
    """Return the parts that a layer has of one of the model's adapters, or of all."""
    state = adapter_state.get_adapter_state(layer)
    adapters = state.additions.values() if state else ()
    return [a for a in adapters if not a.is_merged and adapter_name in (None, a.adapter_name)]


AnyLora = Lora | ParameterLora


def get_loras(layer: nn.Module, adapter_name: str) -> list[AnyLora]:
    """Return an adapter's LoRA on a layer's output, or those on its parameters, in their order."""
    found = {a.target: a for a in get_adapters(layer, adapter_name) if isinstance(a, AnyLora)}
    return [found[name] for name in layer._parameters if name in found]
