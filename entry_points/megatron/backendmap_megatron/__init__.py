"""megatron-core: linears and embeddings sharded over a tensor-parallel group."""

from backendmap import Backend

_LAYERS = "megatron.core.tensor_parallel.layers"

BACKEND = Backend(
    {
        "linear": f"{_LAYERS}.ColumnParallelLinear",
        "embedding": f"{_LAYERS}.VocabParallelEmbedding",
        "layer_norm": "torch.nn.LayerNorm",
        "rms_norm": "torch.nn.RMSNorm",
        "module": "torch.nn.Module",
        "parameter": "torch.nn.Parameter",
    },
    also={
        "linear": [f"{_LAYERS}.RowParallelLinear"],
        "module": ["megatron.core.transformer.module.MegatronModule"],
    },
    packages={"megatron": "megatron-core"},
    implementations={
        "linear": {"column": f"{__name__}.builders.Column", "row": f"{__name__}.builders.Row"},
        "embedding": {"vocab": f"{__name__}.builders.Vocab"},
    },
    storage=f"{__name__}.storage.MegatronStorage",
    runtime=f"{__name__}.runtime.MegatronRuntime",
)
