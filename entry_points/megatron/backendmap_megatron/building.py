"""Megatron's layers, made to take and return whole tensors as torch's do."""

from typing import Any

import torch
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core import tensor_parallel as tp
from torch import nn

import backendmap as bm
from backendmap.registry import EmbeddingBuilder, LinearBuilder, ModuleConfig


def _held(layer: Any, whole: torch.Tensor) -> torch.Tensor:
    """Return the numbers of the features that this rank holds."""
    runs = torch.arange(sum(layer.segments), device=whole.device).split(layer.segments)
    return torch.cat([run.chunk(layer.tp_group.size())[layer.tp_group.rank()] for run in runs])


# Megatron's own gather_output and input_is_parallel=False need CUDA, and ignore fused weights.
class WholeColumnLinear(tp.ColumnParallelLinear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mine, _ = super().forward(x.reshape(-1, x.shape[-1]))
        placed = mine.new_zeros(len(mine), self.output_size).index_copy(1, _held(self, x), mine)
        whole = tp.reduce_from_tensor_model_parallel_region(placed, group=self.tp_group)
        return whole.view(*x.shape[:-1], self.output_size).clone()


class WholeRowLinear(tp.RowParallelLinear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(x.shape[:-1].numel(), self.input_size)
        shared = tp.copy_to_tensor_model_parallel_region(rows, group=self.tp_group)
        whole, _ = super().forward(shared.index_select(1, _held(self, x)))
        return whole.view(*x.shape[:-1], self.output_size).clone()


class WholeEmbedding(tp.VocabParallelEmbedding):
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        # Megatron would give zeros for these.
        inside = ((ids >= 0) & (ids < self.num_embeddings)).all()
        torch._assert_async(inside, f"An id is outside the {self.num_embeddings} embeddings.")
        whole = super().forward(ids).clone()
        if self.padding_idx is None:
            return whole
        return whole.where((ids != self.padding_idx)[..., None], whole.detach())


def _indivisible(size: int, what: str) -> str | None:
    if not parallel_state.is_initialized():
        return 'needs backendmap.init("megatron") first'
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    return None if size and not size % ranks else f"cannot split {size} {what} over {ranks} ranks"


def _made(cls: type, plain: Any, *sizes: int, fused: list[int], size: int, **more: Any) -> Any:
    group = parallel_state.get_tensor_model_parallel_group()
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
            torch.distributed.broadcast(value, group=group, group_src=0)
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
        rows, columns = plain.weight.shape
        more: Any = {"fused": options.segments or [rows], "bias": plain.bias is not None}
        return _made(WholeColumnLinear, plain, columns, rows, size=rows, **more)


class Row(Fused):
    @classmethod
    def objection(cls, config: Any) -> str | None:
        return _indivisible(config.in_features, "input features")

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: Fused.Options) -> nn.Module:
        rows, columns = plain.weight.shape
        more: Any = {"fused": options.segments or [columns], "bias": plain.bias is not None}
        more |= {"input_is_parallel": True, "skip_bias_add": False}
        return _made(WholeRowLinear, plain, columns, rows, size=columns, **more)


class Vocab(EmbeddingBuilder):
    @classmethod
    def objection(cls, config: Any) -> str | None:
        if config.max_norm is not None or config.scale_grad_by_freq or config.sparse:
            return "has no max_norm, scale_grad_by_freq or sparse gradients"
        return _indivisible(config.num_embeddings, "embeddings")

    @classmethod
    def from_plain(cls, plain: nn.Embedding, options: object) -> nn.Module:
        rows, width = plain.weight.shape
        layer = _made(WholeEmbedding, plain, rows, width, fused=[rows], size=rows)
        layer.padding_idx = plain.padding_idx
        return layer
