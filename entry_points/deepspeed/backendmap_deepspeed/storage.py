"""Where ZeRO keeps a parameter, and the further copies that a write must reach."""

from typing import Any

import deepspeed
import torch
from deepspeed import utils
from torch import nn

from backendmap.plugin import Piece, Storage
from backendmap_deepspeed import masters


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
        if "ds_tensor" not in vars(tensor):
            has_master = "_hp_mapping" in vars(tensor) or masters.get_engine(tensor)
            return Piece.whole(tensor) if has_master else None
        shard = tensor.ds_tensor
        if shard.final_location == "nvme" or shard.dtype != tensor.dtype:
            raise NotImplementedError(
                f"{name} is offloaded to NVMe or quantised by ZeRO++. Turn that off in the config."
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
        elif parameter is not None:
            masters.update_master(parameter)
