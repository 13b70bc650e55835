"""A linear of which each rank keeps some rows. In your plugin, your framework takes its place."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn


class Gather(torch.autograd.Function):
    """Collective: all rows. Each rank's rows get the mean of the ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, mine: slice, count: int) -> torch.Tensor:
        ctx.mine = mine
        whole = rows.new_zeros(count, rows.shape[1])
        whole[mine] = rows
        dist.all_reduce(whole)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        mean = gradient.contiguous() / dist.get_world_size()
        dist.all_reduce(mean)
        return mean[ctx.mine].clone(), None, None


class ShardedLinear(nn.Module):
    def __init__(self, whole: torch.Tensor, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.out_features = len(whole)
        share = -(-len(whole) // dist.get_world_size())
        self.mine = slice(dist.get_rank() * share, (dist.get_rank() + 1) * share)
        self.weight = nn.Parameter(whole.detach()[self.mine].clone(), whole.requires_grad)
        self.bias = bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        whole = Gather.apply(self.weight, self.mine, self.out_features)
        return nn.functional.linear(x, whole, self.bias)
