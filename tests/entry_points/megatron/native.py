"""Megatron's layers, made as its own models make them."""

import torch
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core import tensor_parallel as tp

import backendmap as bm


def config(cls=ModelParallelConfig, **settings):
    size = parallel_state.get_tensor_model_parallel_world_size()
    return cls(tensor_model_parallel_size=size, use_cpu_initialization=True, **settings)


def _made(cls, *sizes, settings=None, **options):
    layer = cls(
        *sizes, config=config(**settings or {}), init_method=torch.nn.init.normal_, **options
    )
    return layer.to(bm.device())


def column(*sizes, **options):
    return _made(tp.ColumnParallelLinear, *sizes, **options)


def row(*sizes, **options):
    options = {"bias": True, "input_is_parallel": True, "skip_bias_add": False, **options}
    return _made(tp.RowParallelLinear, *sizes, **options)


def embedding(*sizes):
    return _made(tp.VocabParallelEmbedding, *sizes)


def data_parallel_share(batch):
    count = parallel_state.get_data_parallel_world_size()
    return batch.chunk(count)[parallel_state.get_data_parallel_rank()]
