"""DeepSpeed. ZeRO has no layers of its own: it tags torch's parameters, and empties them."""

import sys
from typing import Any

from backendmap import Backend


def _parameter_kind(parameter: Any) -> str | None:
    # Stage 3 sets the first attribute, stages 1 and 2 the second, and stage 0 none.
    if vars(parameter).keys() & {"ds_tensor", "_hp_mapping"}:
        return "parameter"
    if not hasattr(sys.modules.get("deepspeed"), "initialize"):
        return None
    from backendmap_deepspeed import masters

    return "parameter" if masters.get_engine(parameter) else None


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
