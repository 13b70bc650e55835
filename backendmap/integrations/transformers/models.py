"""Recognising and describing the models of transformers, without importing it."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from torch import nn

from backendmap.core.imports import isinstance_by_name


def is_transformers_model(obj: object) -> bool:
    """Whether ``obj`` is a ``PreTrainedModel`` of transformers."""
    return isinstance_by_name(obj, "transformers.modeling_utils.PreTrainedModel")


def architecture_of(model: object) -> type:
    """Return the class that transformers knows a model by, and not FSDP2's subclass of it."""
    return next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch."))


def is_causal_lm(model: object) -> bool:
    return architecture_of(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))


def model_configs(model: Any) -> dict[str, Any]:
    """Return the configs with which transformers could build the model again."""
    try:
        configs = {"config.json": json.loads(model.config.to_json_string())}
        if model.can_generate() and model.generation_config is not None:
            configs["generation_config.json"] = json.loads(model.generation_config.to_json_string())
    except (AttributeError, TypeError, ValueError):  # The weights matter more than these.
        return {}
    config = configs["config.json"]
    config["architectures"] = [architecture_of(model).__name__]
    # A quantised weight is saved as its values.
    config.pop("quantization_config", None)
    if dtypes := _count_dtypes(model):
        config["dtype"] = dtypes.most_common(1)[0][0]
    return configs


def _count_dtypes(model: nn.Module) -> Counter[str]:
    floats = (p.dtype for p in model.parameters() if p.is_floating_point())
    return Counter(str(dtype).removeprefix("torch.") for dtype in floats)


def checkpointing_method(model: Any) -> str:
    """Return the name of the method that turns activation checkpointing on, in this version."""
    newer = "activation_checkpointing_enable"
    return newer if hasattr(model, newer) else "gradient_checkpointing_enable"
