"""Detects weights that a framework has sharded, quantised or copied, and no plugin describes."""

from __future__ import annotations

import sys
from dataclasses import replace

import torch
from torch import nn

from backendmap import world_size
from backendmap.plugin import Piece, isinstance_by_name

_TORCHAO = ("torchao.utils.TorchAOBaseTensor", "torchao.quantization.quantize_.workflows.NF4Tensor")


def raise_if_plugin_missing(layer: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Raise if the tensor is torchao's, or DeepSpeed, bitsandbytes or Megatron has tagged it.

    No backend has described the tensor, so it would otherwise be misread as a full, native one.
    """
    attributes = vars(tensor)
    # Megatron and DeepSpeed tag experts alike, DeepSpeed also if each rank has all of them.
    if attributes.get("allreduce") is False and attributes.get("group_name") != "ep_size_1":
        raise _unsupported(layer, name, "expert parallelism")
    if "ds_is_replaced_module" in attributes or (
        "ds_optim_param" in attributes and getattr(layer, "zero_shards", 1) > 1
    ):
        raise _unsupported(layer, name, "DeepSpeed's AutoTP or base_weight_sharding")
    if "ds_tensor" in attributes:
        state, plugin = "partitioned by ZeRO-3", "deepspeed"
    elif attributes.get("quant_state") is not None or (
        "SCB" in attributes and tensor.dtype == torch.int8
    ):
        state, plugin = "quantised by bitsandbytes", "bitsandbytes"
    elif _is_torchaos(tensor):
        state, plugin = "quantised by torchao", "torchao"
    elif _is_megatron_shard(layer, tensor):
        state, plugin = "sharded by Megatron", "megatron"
    else:
        return
    raise NotImplementedError(
        f"{type(layer).__name__}.{name} is {state}, and no installed backend describes it. "
        f"Install the plugin backendmap-{plugin}; docs/reference/frameworks.md says which layers "
        "it knows."
    )


def raise_if_shard_is_quantized(layer: nn.Module, name: str, local: torch.Tensor) -> None:
    """Raise if a DTensor's local tensor is torchao's. A quantised `Piece` is never sharded."""
    if _is_torchaos(local):
        raise NotImplementedError(
            f"{type(layer).__name__}.{name} is a DTensor of torchao's {type(local).__name__}, "
            "which is not supported. Leave the quantised weights whole, as parallelize() does."
        )


def _is_torchaos(tensor: torch.Tensor) -> bool:
    return "torchao" in sys.modules and any(isinstance_by_name(tensor, path) for path in _TORCHAO)


def _unsupported(layer: nn.Module, name: str, feature: str) -> NotImplementedError:
    return NotImplementedError(
        f"{type(layer).__name__}.{name} is sharded by {feature}, which is not supported. Build "
        "the model without that, or train and save it with its own framework."
    )


def _is_megatron_shard(layer: nn.Module, tensor: torch.Tensor) -> bool:
    attributes, group = vars(tensor), vars(layer).get("tp_group")
    if attributes.get("tensor_model_parallel"):
        return (world_size() if group is None else group.size()) > 1
    # With perform_initialization=False, this is the only tag that Megatron sets.
    return "allreduce" in attributes and tensor.dim() > 1 and group is not None and group.size() > 1


def lock_if_engine_has_master(tensor: torch.Tensor) -> Piece | None:
    """Return a piece that cannot be written, if a DeepSpeed engine would overwrite the tensor."""
    # Stages 1 and 2 tag a parameter. Stage 0 only lists those of the latest engine.
    listed = getattr(sys.modules.get("deepspeed.utils.debug"), "param_names", ())
    if "_hp_mapping" not in vars(tensor) and not (tensor in listed and tensor.itemsize < 4):
        return None
    reason = (
        "A DeepSpeed engine would overwrite it from its float32 copy. Install the plugin "
        "backendmap-deepspeed and pass the engine itself, or write before deepspeed.initialize()."
    )
    return replace(Piece.whole(tensor), locked=reason)
