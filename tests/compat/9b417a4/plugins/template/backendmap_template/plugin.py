"""What backendmap needs to know of the framework."""

import torch
import torch.distributed as dist
from torch import nn

from backendmap.plugin import Piece, Runtime, Storage
from backendmap.registry import LinearBuilder, LinearConfig
from backendmap_template.framework import ShardedLinear


class TemplateStorage(Storage):
    def piece(self, layer: nn.Module, name: str, tensor: torch.Tensor) -> Piece | None:
        if isinstance(layer, ShardedLinear) and name == "weight":
            return Piece.split(tensor, 0, [layer.out_features], dist.group.WORLD)
        return None


class Sharded(LinearBuilder):
    @classmethod
    def objection(cls, config: LinearConfig) -> str | None:
        return None if dist.is_initialized() else 'needs backendmap.init("template") first'

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: object) -> nn.Module:
        return ShardedLinear(plain.weight, plain.bias)


class TemplateRuntime(Runtime):
    interchangeable = (ShardedLinear,)
