"""The ``bmt`` backend: BMTrain and ModelCenter."""

from backendmap import Backend


def _norm_kind(layer: object) -> str:
    # Without a bias, ModelCenter's LayerNorm is an RMS norm. Reading `layer.bias` would gather.
    return "rms_norm" if getattr(layer, "_parameters", {}).get("bias") is None else "layer_norm"


BACKEND = Backend(
    {
        "linear": "model_center.layer.Linear",
        "layer_norm": "model_center.layer.LayerNorm",
        "module": "bmtrain.DistributedModule",
        "parameter": "bmtrain.DistributedParameter",
        "embedding": "model_center.layer.Embedding",
        "rms_norm": "model_center.layer.LayerNorm",
    },
    also={
        "linear": [
            "bmtrain.nn.Linear",
            "bmtrain.nn.ColumnParallelLinear",
            "bmtrain.nn.RowParallelLinear",
        ],
        "embedding": ["bmtrain.nn.VPEmbedding"],
        "module": ["bmtrain.Block", "bmtrain.TransformerBlockList"],
    },
    decide={"model_center.layer.LayerNorm": _norm_kind},
    wraps_torch=True,
    packages={"bmtrain": "bmtrain", "model_center": "model-center"},
    implementations={
        key: {
            "model_center": f"{__name__}.builders.{key.title()}",
            "torch": f"{__name__}.builders.Torch{key.title()}",
        }
        for key in ("linear", "embedding", "norm")
    },
    storage=f"{__name__}.storage.BMTrainStorage",
    runtime=f"{__name__}.runtime.BMTrainRuntime",
)
