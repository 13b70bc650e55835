"""torchao: torch's own layers, whose weights are tensor subclasses in int8 or float8."""

from backendmap import Backend

_PLUGIN = f"{__name__}.plugin"

BACKEND = Backend(
    {
        "linear": "torch.nn.Linear",
        "embedding": "torch.nn.Embedding",
        "layer_norm": "torch.nn.LayerNorm",
        "rms_norm": "torch.nn.RMSNorm",
        "module": "torch.nn.Module",
        "parameter": "torchao.utils.TorchAOBaseTensor",
    },
    also={"parameter": ["torchao.*NF4Tensor"]},
    packages={"torchao": "torchao"},
    implementations={"linear": {"int8": f"{_PLUGIN}.Int8", "float8": f"{_PLUGIN}.Float8"}},
    storage=f"{_PLUGIN}.TorchAoStorage",
    runtime=f"{_PLUGIN}.TorchAoRuntime",
)
