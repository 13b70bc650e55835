"""How native PyTorch, transformers and torch.distributed store layers."""

from __future__ import annotations

from functools import partial

import torch
from torch import nn

from backendmap._compat.class_paths import SHARDED_TENSOR, WRAPPED_CHILDREN
from backendmap._compat.dtensor import is_dtensor, local_tensor
from backendmap._compat.fsdp import true_mesh
from backendmap.backends.hf import fsdp, missing_plugins
from backendmap.plugin import ParamRef, Piece, Storage, isinstance_by_name

# Looked up without importing: an object of a class that was never imported cannot exist.
_WRAPPERS = {
    "torch.nn.parallel.DistributedDataParallel": "module",
    "torch.nn.parallel.DataParallel": "module",
    **WRAPPED_CHILDREN,
}
_FSDP1 = "torch.distributed.fsdp.FullyShardedDataParallel"


class TorchStorage(Storage):
    """Describes DTensor and FSDP2 parameters, and unwraps DDP and torch's other wrappers."""

    _reads_whole = False

    def inner(self, module: nn.Module) -> nn.Module | None:
        if len(module._modules) != 1:
            return None
        if isinstance_by_name(module, _FSDP1):
            raise NotImplementedError(
                "FullyShardedDataParallel (FSDP1) is not supported. "
                "Shard the model with torch.distributed.fsdp.fully_shard."
            )
        for path, child in _WRAPPERS.items():
            if child in module._modules and isinstance_by_name(module, path):
                return module._modules[child]
        return None

    def transposed(self, layer: nn.Module) -> bool:
        return isinstance_by_name(layer, "transformers.pytorch_utils.Conv1D")

    def piece(self, layer: nn.Module, name: str, tensor: torch.Tensor) -> Piece | None:
        managed = fsdp.find_param(layer, name) if name in layer._parameters else None
        group, tensor = managed or (None, tensor)
        if isinstance_by_name(tensor, SHARDED_TENSOR):
            raise NotImplementedError(
                f"{name} is a ShardedTensor, which torch has deprecated. Shard it as a DTensor."
            )
        if not is_dtensor(tensor):
            missing_plugins.raise_if_plugin_missing(layer, name, tensor)
            return missing_plugins.lock_if_engine_has_master(tensor)
        missing_plugins.raise_if_shard_is_quantized(layer, name, local_tensor(tensor))
        from backendmap.backends.hf import dtensor

        ref = ParamRef(name, layer, name)
        shape_on = partial(ref.shape_on_rank, tensor.shape)
        held = partial(fsdp.get_held_placements, ref, tensor)
        return dtensor.local_shard(name, tensor, true_mesh(group, tensor), shape_on, held)

    def written(self, layer: nn.Module, name: str, whole: torch.Tensor) -> None:
        if name in layer._parameters:
            fsdp.reshard(layer, name)

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        return local_tensor(tensor) if is_dtensor(tensor) else tensor
