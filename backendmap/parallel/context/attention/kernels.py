"""Attention on one tile, with the log-sum-exp of each row, by which tiles are merged.

A backward pass takes the output and log-sum-exp of the full row, and so gives the tile's exact
contribution to each gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import isqrt
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from backendmap._compat import attention as aten
from backendmap.parallel.context.attention.args import Tile

# The most scores that unfused attention holds at once, over the batch and the heads.
MAX_SCORES = 1 << 26
# Fused kernels scale a bias, so that the lowest float32 overflows to -inf.
_HIDDEN = -1e30


class Kernel:
    """Unfused attention, for all that the fused kernels lack. It materializes a tile's scores."""

    def __init__(self, scale: float, dropout: float = 0.0, softcap: float | None = None) -> None:
        self._scale, self._dropout, self._softcap = scale, dropout, softcap

    def max_tile_size(self, q: Tensor, is_masked: bool) -> int | None:
        """Return the most queries and keys in a tile; None for no limit."""
        fitting = isqrt(MAX_SCORES // (q.shape[0] * q.shape[1]))
        return max(1, min(512 if q.is_cpu else 2048, fitting))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        """Return the tile's output and the log-sum-exp of each row."""
        q, k, v = _upcast_and_repeat_kv(q, k, v)
        scores = _mask_scores(self._scores(q, k), tile)
        lse = scores.logsumexp(-1)
        weights = scores.softmax(-1).masked_fill_(lse.isneginf().unsqueeze(-1), 0)
        return (weights * self._dropout_mask(weights)) @ v, lse

    def backward(self, inputs: Sequence[Tensor], tile: Tile) -> Sequence[Tensor]:
        """Return the gradients of q, k and v; this kernel adds that of the scores.

        Args:
            inputs: the output's gradient, q, k, v, the output and the log-sum-exp.
        """
        grad_out, q, k, v, out, lse = inputs
        kv_heads = k.shape[1]
        q, k, v = _upcast_and_repeat_kv(q, k, v)
        grad_out = grad_out.to(q.dtype)
        scores = self._scores(q, k)
        slope = 1 - (scores / self._softcap).square_() if self._softcap else None
        weights = _mask_scores(scores, tile).sub_(lse.unsqueeze(-1)).exp_()
        dropout_mask = self._dropout_mask(weights)
        grad_scores = weights * (
            (grad_out @ v.mT) * dropout_mask - (grad_out * out).sum(-1, keepdim=True)
        )
        grad_products = grad_scores if slope is None else slope.mul_(grad_scores)
        grad_k = _sum_repeats(grad_products.mT @ q * self._scale, kv_heads)
        grad_v = _sum_repeats((weights * dropout_mask).mT @ grad_out, kv_heads)
        return grad_products @ k * self._scale, grad_k, grad_v, grad_scores

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        if self._softcap:
            return (q @ k.mT).mul_(self._scale / self._softcap).tanh_().mul_(self._softcap)
        return (q @ k.mT).mul_(self._scale)

    def _dropout_mask(self, like: Tensor) -> Tensor | float:
        if not self._dropout:
            return 1.0
        keep_prob = 1 - self._dropout
        return torch.empty_like(like).bernoulli_(keep_prob).div_(keep_prob or 1)


class FusedKernel(Kernel):
    """One of torch's kernels, which hold no scores. They are given no dropout or soft cap."""

    takes_bias: ClassVar[bool] = True

    @staticmethod
    def is_allowed(q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Whether the kernel may be tried on these inputs, as far as torch tells."""
        return True

    def max_tile_size(self, q: Tensor, is_masked: bool) -> int | None:
        if not is_masked:
            return None
        return 1024 if q.is_cpu else 2048


class FlashOnCpu(FusedKernel):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        out, lse = aten.flash_cpu(q, k, v, 0.0, tile.causal, attn_mask=tile.bias, scale=self._scale)
        if tile.bias is not None:
            # The kernel gives 0 for a fully masked row.
            lse = lse.masked_fill(tile.bias.amax(-1).isneginf(), -torch.inf)
        return out, lse

    def backward(self, inputs: Sequence[Tensor], tile: Tile) -> Sequence[Tensor]:
        return aten.flash_cpu_backward(
            *inputs, 0.0, tile.causal, attn_mask=tile.bias, scale=self._scale
        )


class Flash(FusedKernel):
    """FlashAttention, as CUDA, ROCm and XPU have it."""

    takes_bias = False

    @staticmethod
    def is_allowed(q: Tensor, k: Tensor, v: Tensor) -> bool:
        cuda = torch.backends.cuda
        # torch pads other widths before it calls the kernel.
        return not q.shape[-1] % 8 and (
            not q.is_cuda
            or cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, True))
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten.flash(q, k, v, 0.0, tile.causal, scale=self._scale)
        return out, lse

    def backward(self, inputs: Sequence[Tensor], tile: Tile) -> Sequence[Tensor]:
        grad_out, q, k, v, out, lse = inputs
        # The RNG state is read only for dropout.
        rng_state = torch.empty(2, dtype=torch.uint64, device=q.device)
        return aten.flash_backward(
            *(grad_out, q, k, v, out, lse.contiguous(), None, None, q.shape[2], k.shape[2]),
            *(0.0, tile.causal, rng_state, rng_state[0]),
            scale=self._scale,
        )


class MemoryEfficient(FusedKernel):
    """The kernel of CUDA and ROCm that also takes float32, a bias and older GPUs."""

    @staticmethod
    def is_allowed(q: Tensor, k: Tensor, v: Tensor) -> bool:
        cuda = torch.backends.cuda
        # It is given as many heads of keys and values as of queries.
        return q.is_cuda and cuda.can_use_efficient_attention(
            cuda.SDPAParams(q, q, q, None, 0.0, False, False)
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        bias = _aligned_bias(tile, q, k)
        out, lse, *_ = aten.efficient(
            q, *_repeat_kv(q, k, v), bias, True, 0.0, tile.causal, scale=self._scale
        )
        return _clear_hidden_rows(out, lse[..., : q.shape[2]], tile)

    def backward(self, inputs: Sequence[Tensor], tile: Tile) -> Sequence[Tensor]:
        grad_out, q, k, v, out, lse = inputs
        # As its forward pass returns them: it reads them so, whatever their strides say.
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        padding = 0 if torch.version.hip else -q.shape[2] % 32
        lse = functional.pad(lse, (0, padding), value=torch.inf).contiguous()
        seed = torch.zeros((), dtype=torch.int64, device="cpu")
        grad_q, *grad_kv, _ = aten.efficient_backward(
            *(grad_out, q, *_repeat_kv(q, k, v), _aligned_bias(tile, q, k), out, lse, seed, seed),
            *(0.0, (True, True, True, False), tile.causal),
            scale=self._scale,
        )
        return grad_q, *(_sum_repeats(grad, k.shape[1]) for grad in grad_kv)


class Overrideable(FusedKernel):
    """The operator that torch leaves for other accelerators to define."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        bias = _aligned_bias(tile, q, k)
        out, lse, *_ = aten.overrideable(
            q, *_repeat_kv(q, k, v), bias, 0.0, tile.causal, scale=self._scale
        )
        if lse is None or lse.shape != q.shape[:3]:
            raise NotImplementedError(f"The kernel of {q.device} returns no log-sum-exp.")
        return _clear_hidden_rows(out, lse, tile)

    def backward(self, inputs: Sequence[Tensor], tile: Tile) -> Sequence[Tensor]:
        grad_out, q, k, v, out, lse = inputs
        seed = torch.zeros((), dtype=torch.int64, device=q.device)
        grad_q, *grad_kv, _ = aten.overrideable_backward(
            *(grad_out, q, *_repeat_kv(q, k, v), _aligned_bias(tile, q, k)),
            *((True, True, True, False), out, lse.contiguous(), None, None),
            *(q.shape[2], k.shape[2], 0.0, tile.causal, seed, seed),
            scale=self._scale,
        )
        return grad_q, *(_sum_repeats(grad, k.shape[1]) for grad in grad_kv)


def _mask_scores(scores: Tensor, tile: Tile) -> Tensor:
    if tile.drowned is not None:
        # In one process such a row averages all values, and its scores still get a gradient.
        scores.masked_fill_(tile.drowned, 0)
    if tile.causal:
        scores += scores.new_full(scores.shape[2:], -torch.inf).triu_(1)
    return scores if tile.bias is None else scores.add_(tile.bias)


def _repeat_kv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    repeats = q.shape[1] // k.shape[1]
    if repeats == 1:
        return k, v
    return k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)


def _sum_repeats(grad: Tensor, kv_heads: int) -> Tensor:
    dtype = torch.promote_types(grad.dtype, torch.float32)
    return grad.unflatten(1, (kv_heads, -1)).sum(2, dtype=dtype)


def _upcast_and_repeat_kv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dtype = torch.promote_types(q.dtype, torch.float32)
    return q.to(dtype), *_repeat_kv(q, k.to(dtype), v.to(dtype))


def _aligned_bias(tile: Tile, q: Tensor, k: Tensor) -> Tensor | None:
    """Return a tile's bias as accelerators take it: in the scores' shape, each row aligned."""
    if tile.bias is None:
        return None
    keys = k.shape[2]
    rows = q.new_empty(*tile.bias.shape[:3], keys + -keys % 16)
    return rows[..., :keys].copy_(tile.bias).expand(*q.shape[:3], keys)


def _clear_hidden_rows(out: Tensor, lse: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
    """Give a fully masked row no weight. Kernels differ in what they return for it."""
    if tile.bias is None:
        return out, lse
    is_hidden = tile.bias.to(out.dtype).amax(-1).float() < _HIDDEN
    return out.masked_fill(is_hidden.unsqueeze(-1), 0), lse.masked_fill(is_hidden, -torch.inf)
