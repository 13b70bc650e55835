"""DeepSpeed. ZeRO has no layers of its own: it marks torch's parameters, and empties them."""

from backendmap import Backend


def _parameter_kind(parameter: object) -> str | None:
    # Stage 3 leaves the first mark; the other stages, which keep a master copy, the second.
    return "parameter" if vars(parameter).keys() & {"ds_tensor", "_hp_mapping"} else None


BACKEND = Backend(
    {
        "linear": "torch.nn.Linear",
        "embedding": "torch.nn.Embedding",
        "layer_norm": "torch.nn.LayerNorm",
        "rms_norm": "torch.nn.RMSNorm",
        "module": "torch.nn.Module",
        "parameter": "torch.nn.Parameter",
    },
    also={"module": ["deepspeed.DeepSpeedEngine"]},
    decide={"torch.nn.Parameter": _parameter_kind},
    packages={"deepspeed": "deepspeed"},
    implementations={
        key: {"zero3": f"{__name__}.runtime.{key.title()}"}
        for key in ("linear", "embedding", "norm")
    },
    storage=f"{__name__}.storage.ZeroStorage",
    runtime=f"{__name__}.runtime.ZeroRuntime",
)
