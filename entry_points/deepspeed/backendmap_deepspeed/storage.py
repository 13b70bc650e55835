"""Where ZeRO keeps a parameter, and the further copies that a write must reach."""

from typing import Any

import deepspeed
import torch
from deepspeed import utils
from torch import nn

from backendmap.plugin import Piece, Storage
from backendmap_deepspeed import guards, masters, streams


class ZeroStorage(Storage):
    """Describes a ZeRO-3 parameter as a flat shard, and unwraps engines."""

    def inner(self, module: nn.Module) -> nn.Module | None:
        if isinstance(module, deepspeed.PipelineEngine):
            raise NotImplementedError(
                "DeepSpeed's pipeline parallelism is not supported. Give deepspeed.initialize() an "
                "ordinary module, not a PipelineModule."
            )
        if not isinstance(module, deepspeed.DeepSpeedEngine):
            return None
        masters.register_engine(module)
        return module.module

    def piece(self, layer: nn.Module, name: str, tensor: Any) -> Piece | None:
        is_sharded = _is_model_parallel(layer, tensor)
        if "ds_tensor" not in vars(tensor):
            # Without a piece, the storage that is asked next describes the shard, or refuses it.
            return Piece.whole(tensor) if masters.get_engine(tensor) and not is_sharded else None
        if is_sharded:
            raise NotImplementedError(
                f"{type(layer).__name__}.{name} is sharded by tensor or expert parallelism, and "
                "again by ZeRO-3, which is not supported. Use ZeRO-3 alone."
            )
        guards.check_not_overwritten(f"{type(layer).__name__}.{name}", tensor)
        shard = tensor.ds_tensor
        if shard.final_location == "nvme" or shard.dtype != tensor.dtype:
            raise NotImplementedError(
                f"{name} is offloaded to NVMe or quantised by ZeRO++, or was cast after it was "
                "partitioned. Turn that off in the config, or cast the model first."
            )
        busy = tensor.ds_status.name == "INFLIGHT"
        locked = (
            "ZeRO is gathering it. Call engine.empty_partition_cache() first." if busy else None
        )
        return Piece.flat_share(
            tensor, tensor.ds_shape, shard, tensor.ds_process_group, locked=locked
        )

    def written(self, layer: nn.Module, name: str, whole: torch.Tensor) -> None:
        parameter: Any = layer._parameters.get(name)
        if hasattr(parameter, "ds_tensor"):
            parameter.ds_secondary_tensor = None
            if parameter.ds_status.name == "AVAILABLE":
                parameter.data.copy_(whole)
            zero = getattr(parameter, "_z3_optimizer", None)
            if zero is not None and zero.get_param_id(parameter) in zero.grad_position:
                utils.safe_set_local_fp32_param(parameter, parameter.ds_tensor)
            streams.finish_writes()
        elif parameter is not None:
            masters.update_master(parameter)


def _is_model_parallel(layer: nn.Module, tensor: torch.Tensor) -> bool:
    """Whether Megatron's or DeepSpeed's layers give the ranks different parts of the weight."""
    tags, tp_group = vars(tensor), vars(layer).get("tp_group")
    return (
        (tags.get("allreduce") is False and tags.get("group_name") != "ep_size_1")
        or ("ds_optim_param" in tags and getattr(layer, "zero_shards", 1) > 1)
        or (tags.get("tensor_model_parallel", False) if tp_group is None else tp_group.size() > 1)
    )
