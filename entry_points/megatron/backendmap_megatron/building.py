"""Splitting torch's layers over the tensor-parallel group, from the values of its first rank."""

from typing import Any

from megatron.core import ModelParallelConfig, parallel_state
from torch import nn

import backendmap as bm
from backendmap.plugin import Group
from backendmap.registry import EmbeddingBuilder, LinearBuilder, ModuleConfig
from backendmap_megatron.whole import WholeColumnLinear, WholeEmbedding, WholeRowLinear


def _indivisible(size: int, what: str) -> str | None:
    if not parallel_state.is_initialized():
        return 'needs backendmap.init("megatron") first'
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    return None if size and not size % ranks else f"cannot split {size} {what} over {ranks} ranks"


def _made(cls: type, plain: Any, dim: int, segments: list[int] | None, **more: Any) -> Any:
    """Collective: return a ``cls`` with the values of ``plain``, split along ``dim``."""
    group = parallel_state.get_tensor_model_parallel_group()
    sizes, size = plain.weight.shape, plain.weight.shape[dim]
    if isinstance(plain, nn.Linear):
        sizes, more["bias"] = sizes[::-1], plain.bias is not None
    fused = segments or [size]
    if sum(fused) != size or any(length < 1 or length % group.size() for length in fused):
        raise ValueError(
            f"Expected segments that add up to {size} and each divide by {group.size()} ranks, "
            f"found {fused}."
        )
    config = ModelParallelConfig(
        tensor_model_parallel_size=group.size(),
        use_cpu_initialization=True,
        params_dtype=plain.weight.dtype,
    )
    layer = cls(*sizes, config=config, init_method=lambda _: None, tp_group=group, **more)
    layer.to(plain.weight.device).segments = fused
    for name, parameter in plain.named_parameters():
        getattr(layer, name).requires_grad_(parameter.requires_grad)
        if not parameter.is_meta:
            value = parameter.detach().to(bm.device(), copy=True).contiguous()
            Group.of(group).broadcast(value)
            bm.write(layer, name, value)
    return layer


class Fused(LinearBuilder):
    class Options(ModuleConfig):
        segments: list[int] | None = None


class Column(Fused):
    @classmethod
    def objection(cls, config: Any) -> str | None:
        return _indivisible(config.out_features, "output features")

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: Fused.Options) -> nn.Module:
        return _made(WholeColumnLinear, plain, 0, options.segments, skip_bias_add=True)


class Row(Fused):
    @classmethod
    def objection(cls, config: Any) -> str | None:
        return _indivisible(config.in_features, "input features")

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: Fused.Options) -> nn.Module:
        return _made(
            WholeRowLinear, plain, 1, options.segments, input_is_parallel=True, skip_bias_add=False
        )


class Vocab(EmbeddingBuilder):
    @classmethod
    def objection(cls, config: Any) -> str | None:
        if config.max_norm is not None or config.scale_grad_by_freq or config.sparse:
            return "has no max_norm, scale_grad_by_freq or sparse gradients"
        return _indivisible(config.num_embeddings, "embeddings")

    @classmethod
    def from_plain(cls, plain: nn.Embedding, options: object) -> nn.Module:
        layer = _made(WholeEmbedding, plain, 0, None)
        layer.padding_idx = plain.padding_idx
        return layer
