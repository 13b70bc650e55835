"""The ways of one call's tokens to the ranks of their experts, and of the results back."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from backendmap.distributed import collectives, partition
from backendmap.distributed.autograd import LinearMap, linear_map
from backendmap.distributed.process_group import Group


def sum_rows(rows: torch.Tensor, index: torch.Tensor, count: int) -> torch.Tensor:
    """Return ``count`` rows, each the sum of the rows that have its index, in float32 or more."""
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    return wide.new_zeros(count, wide.shape[1]).index_add_(0, index, wide).to(rows.dtype)


def sum_weighted_rows(
    rows: torch.Tensor, weights: torch.Tensor, index: torch.Tensor, count: int
) -> torch.Tensor:
    """As `sum_rows`, with a weight for each row."""
    if rows.dtype != weights.dtype or not len(rows):
        return sum_rows(rows * weights.unsqueeze(1), index, count)
    return _WeightedSum.apply(rows, weights, index, count)


class _WeightedSum(torch.autograd.Function):
    """Makes one tensor of the rows' size, where a product and a sum would make four."""

    @staticmethod
    def forward(ctx: Any, rows: Any, weights: Any, index: torch.Tensor, count: int) -> Any:
        ctx.save_for_backward(rows, weights, index)
        index, order = index.sort(stable=True)
        starts = torch.searchsorted(index, torch.arange(count, device=index.device))
        return functional.embedding_bag(
            order, rows.detach(), starts, mode="sum", per_sample_weights=weights.detach()[order]
        )

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        rows, weights, index = ctx.saved_tensors
        spread = gradient.index_select(0, index)
        of_weights = (spread.unsqueeze(1) @ rows.unsqueeze(2)).view_as(weights)
        multiply = spread.mul if torch.is_grad_enabled() else spread.mul_
        return multiply(weights.unsqueeze(1)), of_weights, None, None


@dataclass(frozen=True)
class Routes:
    """Which of this rank's tokens go to each rank. `dispatch` and `combine` are adjoints.

    Attributes:
        group: the expert-parallel group.
        count: the number of this rank's tokens.
        tokens: the token of each row that is sent, in the order of the ranks.
        sent: the number of rows for each rank.
        received: the number of rows from each rank.
        copies: how many context-parallel ranks have these same tokens, of a sequence that is whole.
    """

    group: Group
    count: int
    tokens: torch.Tensor
    sent: list[int]
    received: list[int]
    copies: int

    def dispatch(self, rows: torch.Tensor) -> torch.Tensor:
        """Collective: given a row for each token, return the rows that this rank's experts need."""
        return linear_map(rows, self._send, partial(self._send_gradient, self._send_back))

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        """Collective: given a result for each row received, return each token's sum of them."""
        return linear_map(rows, self._send_back, partial(self._send_gradient, self._send))

    def _send_gradient(self, send: LinearMap, gradient: torch.Tensor) -> torch.Tensor:
        """Let each token count alike, if only some replicas have split their sequences.

        A rank that has multiplies its experts' gradients by ``cp``, whoever sent the tokens. One
        that has not sends each token from ``cp`` ranks.
        """
        return send(gradient) if self.copies == 1 else send(gradient / self.copies) * self.copies

    def _send(self, rows: torch.Tensor) -> torch.Tensor:
        rows = rows.index_select(0, self.tokens)
        return collectives.all_to_all_rows(rows, self.received, self.sent, self.group)

    def _send_back(self, rows: torch.Tensor) -> torch.Tensor:
        rows = collectives.all_to_all_rows(rows, self.sent, self.received, self.group)
        return sum_rows(rows, self.tokens, self.count)


@dataclass(frozen=True)
class SharedRoutes(Routes):
    """Routes within a tensor-parallel group, where each rank has all tokens and needs all results.

    Neither a token nor a result's gradient is sent. The results are summed on the rank whose share
    a token is in, and then gathered, which sends no more than an all-reduce, and mostly less.

    Attributes:
        needed: for each row that would be received, its index among all tokens.
        shares: each tensor-parallel rank's share of the tokens.
        tp: the tensor-parallel group.
    """

    needed: torch.Tensor
    shares: partition.DimPartition
    tp: Group

    def _send(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.index_select(0, self.needed)

    def _send_back(self, rows: torch.Tensor) -> torch.Tensor:
        return partition.all_gather(self.shares, 0, self.tp, super()._send_back(rows))
