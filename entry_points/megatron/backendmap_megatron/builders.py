"""Builders that shard torch's layers over the tensor-parallel group, from its first rank."""

from typing import Any

from megatron.core import ModelParallelConfig, parallel_state
from torch import nn

import backendmap as bm
from backendmap.plugin import Group
from backendmap.registry import EmbeddingBuilder, LinearBuilder, ModuleConfig
from backendmap_megatron.layers import FullColumnLinear, FullEmbedding, FullRowLinear


def _indivisible_reason(size: int, what: str) -> str | None:
    if not parallel_state.is_initialized():
        return 'needs backendmap.init("megatron") first'
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    return None if size and not size % ranks else f"cannot shard {size} {what} over {ranks} ranks"


def _build_sharded(
    cls: type, native: Any, dim: int, segments: list[int] | None, **kwargs: Any
) -> Any:
    """Collective: return a ``cls`` with the values of ``native``, sharded along ``dim``."""
    group = parallel_state.get_tensor_model_parallel_group()
    sizes, size = native.weight.shape, native.weight.shape[dim]
    if isinstance(native, nn.Linear):
        sizes, kwargs["bias"] = sizes[::-1], native.bias is not None
    fused = segments or [size]
    if sum(fused) != size or any(length < 1 or length % group.size() for length in fused):
        raise ValueError(
            f"Expected segments that add up to {size} and each divide by {group.size()} ranks, "
            f"found {fused}."
        )
    config = ModelParallelConfig(
        tensor_model_parallel_size=group.size(),
        use_cpu_initialization=True,
        params_dtype=native.weight.dtype,
    )
    layer = cls(*sizes, config=config, init_method=lambda _: None, tp_group=group, **kwargs)
    layer.to(native.weight.device).segments = fused
    for name, parameter in native.named_parameters():
        getattr(layer, name).requires_grad_(parameter.requires_grad)
        if not parameter.is_meta:
            value = parameter.detach().to(bm.device(), copy=True).contiguous()
            Group.of(group).broadcast(value)
            bm.write(layer, name, value)
    return layer


class Fused(LinearBuilder):
    """Base of the linear builders. ``segments`` gives the lengths of the fused projections."""

    class Options(ModuleConfig):
        segments: list[int] | None = None


class Column(Fused):
    """Builds a column-parallel linear."""

    @classmethod
    def objection(cls, config: Any) -> str | None:
        return _indivisible_reason(config.out_features, "output features")

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: Fused.Options) -> nn.Module:
        return _build_sharded(FullColumnLinear, plain, 0, options.segments, skip_bias_add=True)


class Row(Fused):
    """Builds a row-parallel linear."""

    @classmethod
    def objection(cls, config: Any) -> str | None:
        return _indivisible_reason(config.in_features, "input features")

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: Fused.Options) -> nn.Module:
        return _build_sharded(
            FullRowLinear, plain, 1, options.segments, input_is_parallel=True, skip_bias_add=False
        )


class Vocab(EmbeddingBuilder):
    """Builds a vocabulary-parallel embedding."""

    @classmethod
    def objection(cls, config: Any) -> str | None:
        if config.max_norm is not None or config.scale_grad_by_freq or config.sparse:
            return "has no max_norm, scale_grad_by_freq or sparse gradients"
        return _indivisible_reason(config.num_embeddings, "embeddings")

    @classmethod
    def from_plain(cls, plain: nn.Embedding, options: object) -> nn.Module:
        layer = _build_sharded(FullEmbedding, plain, 0, None)
        layer.padding_idx = plain.padding_idx
        return layer
