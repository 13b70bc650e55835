"""Detects weights that a framework has sharded or quantised, when its plugin is not installed."""

from __future__ import annotations

import torch
from torch import nn

from backendmap import world_size


def raise_if_plugin_missing(layer: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Raise if the tensor has the attributes that ZeRO-3, bitsandbytes or Megatron sets.

    No backend has described the tensor, so it would otherwise be misread as a full, native one.
    """
    attributes = vars(tensor)
    if "ds_tensor" in attributes:
        state, plugin = "partitioned by ZeRO-3", "deepspeed"
    elif attributes.get("quant_state") is not None or (
        "SCB" in attributes and tensor.dtype == torch.int8
    ):
        state, plugin = "quantised by bitsandbytes", "bitsandbytes"
    elif attributes.get("tensor_model_parallel") and _tensor_parallel_size(layer) > 1:
        state, plugin = "sharded by Megatron", "megatron"
    else:
        return
    raise NotImplementedError(
        f"{type(layer).__name__}.{name} is {state}, and no installed backend describes it. "
        f"Install the plugin backendmap-{plugin}; docs/frameworks.md says which layers it knows."
    )


def _tensor_parallel_size(layer: nn.Module) -> int:
    group = vars(layer).get("tp_group")
    return world_size() if group is None else group.size()
