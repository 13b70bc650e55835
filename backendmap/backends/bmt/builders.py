"""Layer builders for BMTrain: ModelCenter's layers, or else torch's own with sharded weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from backendmap import BackendMapping
from backendmap.backends.bmt import communicator, convert
from backendmap.registry import (
    EmbeddingBuilder,
    EmbeddingConfig,
    LinearBuilder,
    LinearConfig,
    NormBuilder,
    NormConfig,
)

_MAPPING = BackendMapping("bmt")


def _unshardable_reason(dtype: str | None, *sizes: int) -> str | None:
    if dtype is not None and getattr(torch, dtype) not in convert.DTYPES:
        return f"BMTrain cannot shard {dtype}"
    return None if all(sizes) else "BMTrain cannot shard an empty weight"


def _build_model_center_layer(kind: str, native: Any, *args: Any, **kwargs: Any) -> Any:
    """Return ModelCenter's layer of this kind, with the values of the torch layer ``native``."""
    convert.check_convertible(native)
    layer = _MAPPING.load(kind)(*args, dtype=native.weight.dtype, **kwargs)
    for name, parameter in native.named_parameters():
        layer._parameters[name] = convert.distribute_parameter(parameter)
    communicator.load_stream_wait_compute()
    return layer


class Linear(LinearBuilder):
    """Builds ModelCenter's ``Linear``."""

    @classmethod
    def objection(cls, config: LinearConfig) -> str | None:
        return _unshardable_reason(config.dtype, config.in_features, config.out_features)

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: object) -> nn.Module:
        bias = plain.bias is not None
        return _build_model_center_layer(
            "linear", plain, plain.in_features, plain.out_features, bias=bias
        )


class Embedding(EmbeddingBuilder):
    """Builds ModelCenter's ``Embedding``."""

    @classmethod
    def objection(cls, config: EmbeddingConfig) -> str | None:
        if config.scale_grad_by_freq:
            return "has no scale_grad_by_freq"
        return _unshardable_reason(config.dtype, config.num_embeddings, config.embedding_dim)

    @classmethod
    def from_plain(cls, plain: nn.Embedding, options: object) -> nn.Module:
        layer = _build_model_center_layer(
            "embedding", plain, plain.num_embeddings, plain.embedding_dim
        )
        # Given padding_idx, the constructor would zero that row in a gathered copy.
        layer.padding_idx = plain.padding_idx
        return layer


class Norm(NormBuilder):
    """Builds ModelCenter's ``LayerNorm``, as a layer norm or an RMS norm."""

    @classmethod
    def objection(cls, config: NormConfig) -> str | None:
        if len(config.normalized_shape) != 1 or not config.elementwise_affine:
            return "normalises one dimension, and always has a weight"
        if config.kind == "layer_norm" and config.bias is False:
            return "is an RMS norm if it has no bias"
        dtype = torch.get_default_dtype() if config.dtype is None else getattr(torch, config.dtype)
        if config.kind == "rms_norm" and dtype == torch.float64:
            return "takes the variance of an RMS norm in float32"
        return _unshardable_reason(config.dtype, *config.normalized_shape)

    @classmethod
    def from_plain(cls, plain: nn.LayerNorm | nn.RMSNorm, options: object) -> nn.Module:
        eps = torch.finfo(torch.float32).eps if plain.eps is None else plain.eps
        centred = isinstance(plain, nn.LayerNorm)
        return _build_model_center_layer(
            "layer_norm", plain, len(plain.weight), bias=centred, eps=eps
        )


class FromTorchLayer:
    """Builder mixin that keeps torch's layer, and shards its parameters with BMTrain."""

    @classmethod
    def from_plain(cls, plain: nn.Module, options: object) -> nn.Module:
        convert.check_convertible(plain)
        return convert.from_native(plain, blocks=False)


class TorchLinear(FromTorchLayer, LinearBuilder): ...


class TorchEmbedding(FromTorchLayer, EmbeddingBuilder): ...


class TorchNorm(FromTorchLayer, NormBuilder): ...
