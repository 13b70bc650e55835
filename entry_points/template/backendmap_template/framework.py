"""A linear whose weight is sharded by rows. In your plugin, your framework takes its place."""

from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


class Gather(torch.autograd.Function):
    """Collective: gather the full weight. Each shard gets the mean of the ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, layer: "ShardedLinear") -> torch.Tensor:
        ctx.layer = layer
        full = rows.new_zeros(layer.out_features, rows.shape[1])
        full[layer.mine] = rows
        dist.all_reduce(full, group=layer.group)
        return full

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        mean = gradient.contiguous() / dist.get_world_size(ctx.layer.group)
        dist.all_reduce(mean, group=ctx.layer.group)
        return mean[ctx.layer.mine].clone(), None


class ShardedLinear(nn.Module):
    """Shards ``full`` over a process group; by default, over all ranks."""

    def __init__(self, full: torch.Tensor, bias: nn.Parameter | None, group: Any = None) -> None:
        super().__init__()
        self.out_features, self.group = len(full), group
        rows, rank = -(-len(full) // dist.get_world_size(group)), dist.get_rank(group)
        self.mine = slice(rank * rows, (rank + 1) * rows)
        self.weight = nn.Parameter(full.detach()[self.mine].clone(), full.requires_grad)
        self.bias = bias

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedLinear":
        memo[id(self)] = copied = object.__new__(type(self))
        memo[id(self.group)] = self.group  # A process group is shared, not copied.
        vars(copied).update(deepcopy(vars(self), memo))
        return copied

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # During a call, `weight` is the gathered one, as under FSDP2. Parallel styles read it.
        attributes = vars(self)
        earlier = {"weight": self.weight} if "weight" in attributes else {}
        attributes["weight"] = Gather.apply(self.weight, self)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            del attributes["weight"]
            attributes.update(earlier)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(x, self.weight, self.bias)
