"""The storage, builder and runtime that describe the framework to backendmap."""

import torch
import torch.distributed as dist
from torch import nn

from backendmap import parallel_dims
from backendmap.plugin import Piece, Runtime, Storage
from backendmap.registry import LinearBuilder, LinearConfig
from backendmap_template.framework import ShardedLinear


class TemplateStorage(Storage):
    """Says which rows of a weight this rank holds."""

    def piece(self, layer: nn.Module, name: str, tensor: torch.Tensor) -> Piece | None:
        if isinstance(layer, ShardedLinear) and name == "weight":
            return Piece.split(tensor, 0, [layer.out_features], layer.group or dist.group.WORLD)
        return None


class Sharded(LinearBuilder):
    """Builds a `ShardedLinear` from torch's linear."""

    @classmethod
    def objection(cls, config: LinearConfig) -> str | None:
        return None if dist.is_initialized() else 'needs backendmap.init("template") first'

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: object) -> nn.Module:
        dims = parallel_dims(plain)
        group = dims.process_group("dp", "cp") if dims.size("tp") > 1 else None
        return ShardedLinear(plain.weight, plain.bias, group)


class TemplateRuntime(Runtime):
    """Enables `convert` and `parallelize`, with the defaults of `Runtime`."""

    interchangeable = (ShardedLinear,)
    supports_parallelize = True

    def tensor_parallel_size(self, model: nn.Module) -> int:
        return 1  # The rows are gathered before use, so each rank may have a batch of its own.
