"""Attention on one tile, with the log-sum-exp of each row, by which tiles are merged.

A backward pass takes the output and log-sum-exp of the full row, and so gives the tile's exact
contribution to each gradient.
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
    """Unfused attention, for all that the fused kernels lack. It materializes a tile's scores."""

    def __init__(self, args: AttentionArgs, device: torch.device) -> None:
        self._args = args
        self._on_cpu = device.type == "cpu"
        # Both passes take the tiles in one order, and so draw the same numbers.
        self._generator = torch.Generator(device).manual_seed(args.seed) if args.dropout else None

    @property
    def max_tile_size(self) -> int | None:
        """The most queries and keys in a tile; None for no limit."""
        return 512 if self._on_cpu else 2048

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        """Return the tile's output and the log-sum-exp of each row."""
        q, k, v = _upcast_and_repeat_kv(q, k, v)
        scores = self._scores(q, k, tile)
        lse = scores.logsumexp(-1)
        weights = scores.softmax(-1).masked_fill_(lse.isneginf().unsqueeze(-1), 0)
        return (weights * self._dropout_mask(weights)) @ v, lse

    def backward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        tile: Tile,
    ) -> Sequence[Tensor]:
        """Return the gradients of q, k and v; this kernel adds that of the scores."""
        kv_heads = k.shape[1]
        q, k, v = _upcast_and_repeat_kv(q, k, v)
        grad_out = grad_out.to(q.dtype)
        weights = self._scores(q, k, tile).sub_(lse.unsqueeze(-1)).exp_()
        dropout_mask = self._dropout_mask(weights)
        grad_scores = weights * (
            (grad_out @ v.mT) * dropout_mask - (grad_out * out).sum(-1, keepdim=True)
        )
        grad_k, grad_v = (
            grad_scores.mT @ q * self._args.scale,
            (weights * dropout_mask).mT @ grad_out,
        )
        grad_k, grad_v = (each.unflatten(1, (kv_heads, -1)).sum(2) for each in (grad_k, grad_v))
        return grad_scores @ k * self._args.scale, grad_k, grad_v, grad_scores

    def _scores(self, q: Tensor, k: Tensor, tile: Tile) -> Tensor:
        scores = (q @ k.mT).mul_(self._args.scale)
        if tile.causal:
            scores += scores.new_full(scores.shape[2:], -torch.inf).triu_(1)
        return scores if tile.bias is None else scores.add_(tile.bias)

    def _dropout_mask(self, like: Tensor) -> Tensor | float:
        if self._generator is None:
            return 1.0
        keep_prob = 1 - self._args.dropout
        return (
            torch.empty_like(like)
            .bernoulli_(keep_prob, generator=self._generator)
            .div_(keep_prob or 1)
        )


def _upcast_and_repeat_kv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dtype, repeats = torch.promote_types(q.dtype, torch.float32), q.shape[1] // k.shape[1]
    k, v = (each.to(dtype).repeat_interleave(repeats, 1) for each in (k, v))
    return q.to(dtype), k, v


class _FusedOnCpu(Kernel):
    @property
    def max_tile_size(self) -> int | None:
        return None if self._args.mask is None else 1024

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        out, lse = flash_cpu(q, k, v, 0.0, tile.causal, attn_mask=tile.bias, scale=self._args.scale)
        if tile.bias is not None:
            # The kernel gives 0 for a fully masked row.
            lse = lse.masked_fill(tile.bias.amax(-1).isneginf(), -torch.inf)
        return out, lse

    def backward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        tile: Tile,
    ) -> Sequence[Tensor]:
        return flash_cpu_backward(
            grad_out,
            q,
            k,
            v,
            out,
            lse,
            0.0,
            tile.causal,
            attn_mask=tile.bias,
            scale=self._args.scale,
        )


class _FusedOnCuda(Kernel):
    """FlashAttention. It takes no mask, so partly masked tiles fall back to unfused attention."""

    @property
    def max_tile_size(self) -> int | None:
        return None if self._args.mask is None else super().max_tile_size

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        if tile.bias is not None:
            return super().forward(q, k, v, tile)
        outputs = flash_cuda(q, k, v, 0.0, tile.causal, scale=self._args.scale)
        return outputs[0], outputs[1]

    def backward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        tile: Tile,
    ) -> Sequence[Tensor]:
        if tile.bias is not None:
            return super().backward(grad_out, q, k, v, out, lse, tile)
        # The RNG state is read only for dropout.
        rng_state = torch.empty(2, dtype=torch.uint64, device=q.device)
        lengths = None, None, q.shape[2], k.shape[2]
        return flash_cuda_backward(
            *(grad_out, q, k, v, out, lse.contiguous(), *lengths),
            *(0.0, tile.causal, rng_state, rng_state[0]),
            scale=self._args.scale,
        )


def select_kernel(args: AttentionArgs, q: Tensor, k: Tensor, v: Tensor) -> Kernel:
    """Return a fused kernel if one supports these arguments, and else the unfused one."""
    learns_mask = args.mask is not None and args.mask.requires_grad
    if not args.dropout and not learns_mask and q.shape[-1] == v.shape[-1]:
        if q.device.type == "cpu":
            return _FusedOnCpu(args, q.device)
        cuda = torch.backends.cuda
        # torch pads other widths before it calls the kernel.
        is_supported = q.is_cuda and q.numel() and not q.shape[-1] % 8
        if is_supported and cuda.can_use_flash_attention(
            cuda.SDPAParams(q, k, v, None, 0.0, False, True)
        ):
            return _FusedOnCuda(args, q.device)
    return Kernel(args, q.device)
