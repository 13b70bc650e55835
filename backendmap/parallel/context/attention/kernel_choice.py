"""Choosing the kernels of an attention call. An accelerator's are first tested on that device."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from backendmap._compat.dispatch import no_dispatch
from backendmap.parallel.context.attention import kernels
from backendmap.parallel.context.attention.args import AttentionArgs, Tile
from backendmap.parallel.context.attention.kernels import FusedKernel, Kernel
from backendmap.parallel.context.attention.masks import LazyMask

_ON_ACCELERATORS = kernels.Flash, kernels.MemoryEfficient, kernels.Overrideable
# Above bfloat16's rounding, and far below the effect of another base or layout.
_TOLERANCE = 0.03


@dataclass(frozen=True)
class KernelChoice:
    """The kernels for the tiles without a bias and with one, and the tiles' size limit."""

    unbiased: Kernel
    biased: Kernel
    unfused: Kernel
    max_tile_size: int | None

    def of(self, tile: Tile) -> Kernel:
        if tile.drowned is not None:
            return self.unfused
        return self.unbiased if tile.bias is None else self.biased


def choose_kernels(
    args: AttentionArgs, q: Tensor, k: Tensor, v: Tensor, *, has_hidden_rows: bool
) -> KernelChoice:
    """Return the first fused kernel that supports these arguments, or else the unfused one."""
    unbiased = biased = unfused = Kernel(args.scale, args.dropout, args.softcap)
    if not q.numel():
        return KernelChoice(unbiased, biased, unfused, None)
    dense = [mask.values for mask in args.masks if not isinstance(mask.values, LazyMask)]
    learns_mask = any(mask.requires_grad for mask in dense)
    if not (args.dropout or args.softcap or learns_mask) and q.shape[-1] == v.shape[-1]:
        unbiased = _find_kernel(q, k, v, has_bias=False)(args.scale)
        if not args.masks or q.is_cpu:
            biased = unbiased
        elif all(mask.dtype in (torch.bool, q.dtype) for mask in dense):
            biased = _find_kernel(q, k, v, has_bias=True)(args.scale)
    used = unbiased, biased, *[unfused] * has_hidden_rows
    sizes = (kernel.max_tile_size(q, bool(args.masks)) for kernel in used)
    return KernelChoice(unbiased, biased, unfused, min(filter(None, sizes), default=None))


def _find_kernel(q: Tensor, k: Tensor, v: Tensor, *, has_bias: bool) -> type[Kernel]:
    if q.is_cpu:
        return kernels.FlashOnCpu
    for cls in _ON_ACCELERATORS:
        fits = (cls.takes_bias or not has_bias) and cls.is_allowed(q, k, v)
        if fits and _is_correct(cls, q.device, q.dtype, q.shape[-1], has_bias):
            return cls
    return Kernel


@cache
def _is_correct(
    cls: type[FusedKernel], device: torch.device, dtype: torch.dtype, width: int, has_bias: bool
) -> bool:
    """Whether a kernel runs on a device, and agrees with unfused attention on a small sample.

    torch never shows the log-sum-exp to users, so a device may leave it out or use another base.
    """
    # A selective activation checkpoint must see the same operators in both of its passes.
    with no_dispatch(), torch.no_grad():
        try:
            found = _run_sample(cls, device, dtype, width, has_bias)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return False
        expected = _run_sample(Kernel, device, dtype, width, has_bias)
        is_correct = all(
            ours.shape == theirs.shape and (ours - theirs).norm() <= _TOLERANCE * theirs.norm()
            for ours, theirs in zip(found, expected, strict=True)
        )
    if not is_correct:
        warnings.warn(
            f"The attention kernel {cls.__name__} of {device} does not give the log-sum-exp and "
            f"gradients of unfused attention in {dtype}. Context parallelism does without it, "
            "which is slower. Try a newer build of torch for this device.",
            stacklevel=1,
        )
    return is_correct


def _run_sample(
    cls: type[Kernel], device: torch.device, dtype: torch.dtype, width: int, has_bias: bool
) -> list[Tensor]:
    """Run both passes as a ring does: on slices of odd lengths, merged with unseen keys."""
    generator = torch.Generator("cpu").manual_seed(0)
    q, k, v, grad_out, other = (
        torch.randn(2, 40, heads, width, generator=generator, dtype=torch.float32, device="cpu")
        .to(device, dtype)
        .transpose(1, 2)[:, :, 3:]
        for heads in (4, 2, 2, 4, 4)
    )
    if has_bias:
        # Its first row is hidden.
        bias = q.new_full((2, 1, 37, 19), -torch.inf).triu_()
        tiles = [Tile((), (), (0, 0), bias=bias)]
    else:
        tiles = [Tile((), (), (0, 0), causal) for causal in (False, True)]
    kernel, results = cls(0.7 * width**-0.5), []
    for tile in tiles:
        keys, values = (each if tile.causal else each[:, :, :19] for each in (k, v))
        out, lse = kernel.forward(q, keys, values, tile)
        row_lse = lse.logaddexp(torch.ones_like(lse))
        grads = kernel.backward((grad_out, q, keys, values, other, row_lse), tile)
        results += [out, lse.exp(), *grads[:3]]
    return [result.float() for result in results]
