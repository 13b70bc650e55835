"""The implementations of layers on BMTrain: ModelCenter's, or else torch's own, distributed."""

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


def _undistributable(dtype: str | None, *sizes: int) -> str | None:
    if dtype is not None and getattr(torch, dtype) not in convert.DTYPES:
        return f"BMTrain cannot split {dtype}"
    return None if all(sizes) else "BMTrain cannot split an empty weight"


def _native(kind: str, plain: Any, *args: Any, **kwargs: Any) -> Any:
    convert.check_convertible(plain)
    layer = _MAPPING.load(kind)(*args, dtype=plain.weight.dtype, **kwargs)
    for name, parameter in plain.named_parameters():
        layer._parameters[name] = convert.distribute_parameter(parameter)
    communicator.load_stream_wait_compute()
    return layer


class Linear(LinearBuilder):
    @classmethod
    def objection(cls, config: LinearConfig) -> str | None:
        return _undistributable(config.dtype, config.in_features, config.out_features)

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: object) -> nn.Module:
        bias = plain.bias is not None
        return _native("linear", plain, plain.in_features, plain.out_features, bias=bias)


class Embedding(EmbeddingBuilder):
    @classmethod
    def objection(cls, config: EmbeddingConfig) -> str | None:
        if config.scale_grad_by_freq:
            return "has no scale_grad_by_freq"
        return _undistributable(config.dtype, config.num_embeddings, config.embedding_dim)

    @classmethod
    def from_plain(cls, plain: nn.Embedding, options: object) -> nn.Module:
        layer = _native("embedding", plain, plain.num_embeddings, plain.embedding_dim)
        # Given to the constructor, it would be zeroed in a gathered copy.
        layer.padding_idx = plain.padding_idx
        return layer


class Norm(NormBuilder):
    @classmethod
    def objection(cls, config: NormConfig) -> str | None:
        if len(config.normalized_shape) != 1 or not config.elementwise_affine:
            return "normalises one dimension, and always has a weight"
        if config.kind == "layer_norm" and config.bias is False:
            return "is an RMS norm if it has no bias"
        dtype = torch.get_default_dtype() if config.dtype is None else getattr(torch, config.dtype)
        if config.kind == "rms_norm" and dtype == torch.float64:
            return "takes the variance of an RMS norm in float32"
        return _undistributable(config.dtype, *config.normalized_shape)

    @classmethod
    def from_plain(cls, plain: nn.LayerNorm | nn.RMSNorm, options: object) -> nn.Module:
        eps = torch.finfo(torch.float32).eps if plain.eps is None else plain.eps
        centred = isinstance(plain, nn.LayerNorm)
        return _native("layer_norm", plain, len(plain.weight), bias=centred, eps=eps)


class FromTorchLayer:
    @classmethod
    def from_plain(cls, plain: nn.Module, options: object) -> nn.Module:
        convert.check_convertible(plain)
        return convert.from_native(plain, blocks=False)


class TorchLinear(FromTorchLayer, LinearBuilder): ...


class TorchEmbedding(FromTorchLayer, EmbeddingBuilder): ...


class TorchNorm(FromTorchLayer, NormBuilder): ...
