"""Weights that a framework has taken apart, and that would pass for plain without its plugin."""

from __future__ import annotations

import torch
from torch import nn

from backendmap import world_size


def raise_if_plugin_missing(layer: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Raise if the tensor bears the marks of one. No backend has described it."""
    marks = vars(tensor)
    if "ds_tensor" in marks:
        state, plugin = "partitioned by ZeRO-3", "deepspeed"
    elif marks.get("quant_state") is not None or ("SCB" in marks and tensor.dtype == torch.int8):
        state, plugin = "quantised by bitsandbytes", "bitsandbytes"
    elif marks.get("tensor_model_parallel") and _tensor_parallel_size(layer) > 1:
        state, plugin = "split by Megatron", "megatron"
    else:
        return
    raise NotImplementedError(
        f"{type(layer).__name__}.{name} is {state}, and no installed backend describes it. "
        f"Install the plugin backendmap-{plugin}; docs/frameworks.md says which layers it knows."
    )


def _tensor_parallel_size(layer: nn.Module) -> int:
    group = vars(layer).get("tp_group")
    return world_size() if group is None else group.size()
