"""Attention on one tile, with the log-sum-exp of each row, by which tiles are merged.

A backward pass takes the output and log-sum-exp of the whole row, and so gives the tile's exact
share of each gradient.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from backendmap._compat.attention import (
    flash_cpu,
    flash_cpu_backward,
    flash_cuda,
    flash_cuda_backward,
)
from backendmap.parallel.context.attention.args import AttentionArgs, Tile


class Kernel:
    """Plain products, for all that the fused kernels lack. A tile's scores are held whole."""

    def __init__(self, task: AttentionArgs, device: torch.device) -> None:
        self._task = task
        self._on_cpu = device.type == "cpu"
        # Both passes take the tiles in one order, and so draw the same numbers.
        self._generator = torch.Generator(device).manual_seed(task.seed) if task.dropout else None

    @property
    def side(self) -> int | None:
        """The most queries and keys in a tile."""
        return 512 if self._on_cpu else 2048

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        q, k, v = _widened(q, k, v)
        scores = self._scores(q, k, tile)
        lse = scores.logsumexp(-1)
        weights = scores.softmax(-1).masked_fill_(lse.isneginf().unsqueeze(-1), 0)
        return (weights * self._kept(weights)) @ v, lse

    def backward(
        self,
        gradient: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        tile: Tile,
    ) -> Sequence[Tensor]:
        """Return the gradients of q, k and v; this kernel adds that of the scores."""
        kv_heads = k.shape[1]
        q, k, v = _widened(q, k, v)
        gradient = gradient.to(q.dtype)
        weights = self._scores(q, k, tile).sub_(lse.unsqueeze(-1)).exp_()
        kept = self._kept(weights)
        of_scores = weights * ((gradient @ v.mT) * kept - (gradient * out).sum(-1, keepdim=True))
        of_k, of_v = of_scores.mT @ q * self._task.scale, (weights * kept).mT @ gradient
        of_k, of_v = (each.unflatten(1, (kv_heads, -1)).sum(2) for each in (of_k, of_v))
        return of_scores @ k * self._task.scale, of_k, of_v, of_scores

    def _scores(self, q: Tensor, k: Tensor, tile: Tile) -> Tensor:
        scores = (q @ k.mT).mul_(self._task.scale)
        if tile.causal:
            scores += scores.new_full(scores.shape[2:], -torch.inf).triu_(1)
        return scores if tile.bias is None else scores.add_(tile.bias)

    def _kept(self, like: Tensor) -> Tensor | float:
        if self._generator is None:
            return 1.0
        share = 1 - self._task.dropout
        return torch.empty_like(like).bernoulli_(share, generator=self._generator).div_(share or 1)


def _widened(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dtype, copies = torch.promote_types(q.dtype, torch.float32), q.shape[1] // k.shape[1]
    k, v = (each.to(dtype).repeat_interleave(copies, 1) for each in (k, v))
    return q.to(dtype), k, v


class _FusedOnCpu(Kernel):
    @property
    def side(self) -> int | None:
        return None if self._task.mask is None else 1024

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        out, lse = flash_cpu(q, k, v, 0.0, tile.causal, attn_mask=tile.bias, scale=self._task.scale)
        if tile.bias is not None:
            # It gives 0 for a row that sees nothing.
            lse = lse.masked_fill(tile.bias.amax(-1).isneginf(), -torch.inf)
        return out, lse

    def backward(
        self,
        gradient: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        tile: Tile,
    ) -> Sequence[Tensor]:
        return flash_cpu_backward(
            gradient,
            q,
            k,
            v,
            out,
            lse,
            0.0,
            tile.causal,
            attn_mask=tile.bias,
            scale=self._task.scale,
        )


class _FusedOnCuda(Kernel):
    """FlashAttention takes no mask, so the tiles on the edge of one are left to plain products."""

    @property
    def side(self) -> int | None:
        return None if self._task.mask is None else super().side

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        if tile.bias is not None:
            return super().forward(q, k, v, tile)
        found = flash_cuda(q, k, v, 0.0, tile.causal, scale=self._task.scale)
        return found[0], found[1]

    def backward(
        self,
        gradient: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        tile: Tile,
    ) -> Sequence[Tensor]:
        if tile.bias is not None:
            return super().backward(gradient, q, k, v, out, lse, tile)
        # The random state is read only for dropout.
        state = torch.empty(2, dtype=torch.uint64, device=q.device)
        lengths = None, None, q.shape[2], k.shape[2]
        return flash_cuda_backward(
            *(gradient, q, k, v, out, lse.contiguous(), *lengths),
            *(0.0, tile.causal, state, state[0]),
            scale=self._task.scale,
        )


def select_kernel(task: AttentionArgs, q: Tensor, k: Tensor, v: Tensor) -> Kernel:
    learns_mask = task.mask is not None and task.mask.requires_grad
    if not task.dropout and not learns_mask and q.shape[-1] == v.shape[-1]:
        if q.device.type == "cpu":
            return _FusedOnCpu(task, q.device)
        cuda = torch.backends.cuda
        # torch pads other widths before it calls the kernel.
        fits = q.is_cuda and q.numel() and not q.shape[-1] % 8
        if fits and cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, True)):
            return _FusedOnCuda(task, q.device)
    return Kernel(task, q.device)
