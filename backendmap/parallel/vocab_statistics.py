"""Reductions of a head's logits over the vocabulary, computed without the full logits.

Each rank makes the logits of its own tokens and vocabulary, a chunk of tokens at a time, and keeps
a few numbers for each token. Only those pass between the ranks. The backward pass makes each chunk
again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from backendmap.distributed import autograd
from backendmap.distributed.process_group import Group
from backendmap.parallel.tensor.head_partition import even_partition

IGNORE_INDEX = -100


class VocabRange(NamedTuple):
    """Where this rank's shard starts, in a vocabulary of what size, and who has the others."""

    start: int
    size: int
    group: Group | None


class Statistics(NamedTuple):
    """A number for each token. The last two have no gradient.

    Attributes:
        target: the target's logit, or 0 if it is ignored.
        log_sum_sq_probs: the logarithm of the sum of the squared probabilities.
        argmax: the first id with the largest logit, as a float.
    """

    logsumexp: Tensor
    target: Tensor
    entropy: Tensor
    sum: Tensor
    log_sum_sq_probs: Tensor
    argmax: Tensor


@dataclass(frozen=True)
class Options:
    """How a head's product becomes ``softcap * tanh(scale * product / softcap) / temperature``.

    Attributes:
        outputs: which of "entropy", "sum" and "log_sum_sq_probs" to compute.
        dtype: that of the product. The rest is computed in at least float32.
        chunk_size: how many tokens' logits exist at once.
    """

    outputs: frozenset[str]
    scale: float
    softcap: float | None
    temperature: float
    dtype: torch.dtype
    chunk_size: int

    def logits(self, inputs: list[Tensor], weights: list[Tensor], bias: Tensor | None) -> Tensor:
        product = functional.linear(inputs[0], weights[0], bias)
        for x, weight in zip(inputs[1:], weights[1:], strict=True):
            product.addmm_(x, weight.T)
        logits = product.to(widen(self.dtype))
        if self.softcap:
            return (
                logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
            )
        return (
            logits if self.scale == self.temperature else logits.mul_(self.scale / self.temperature)
        )

    def cast(self, *tensors: Tensor | None) -> list[Any]:
        return [None if tensor is None else tensor.to(self.dtype) for tensor in tensors]


def widen(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def product_dtype(hidden: Tensor) -> torch.dtype:
    """Return the dtype in which a linear would now compute on ``hidden``."""
    device = hidden.device.type
    is_cast = torch.is_autocast_enabled(device) and hidden.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else hidden.dtype


def vocab_statistics(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    bias: Tensor | None,
    ids: Tensor,
    vocab: VocabRange,
    options: Options,
) -> Statistics:
    """Collective: reduce the logits of ``sum(x @ weight.T) + bias`` over the full vocabulary.

    Args:
        inputs: matrices with a row for each token, inside the tensor-parallel region.
        weights: for each input, this rank's rows of the vocabulary.
        ids: a target or `IGNORE_INDEX` for each token.
    """
    rows = ids - vocab.start
    is_own = (rows >= 0) & (rows < len(weights[0]))
    is_valid = ((ids >= 0) & (ids < vocab.size)) | (ids == IGNORE_INDEX)
    # An id outside the vocabulary stays out of range, so that every rank raises.
    rows = rows.masked_fill(is_valid & ~is_own, 0)[:, None]
    with torch.autocast(ids.device.type, enabled=False):
        local = _ShardStatistics.apply(options, vocab.start, rows, is_own, bias, *inputs, *weights)
        return _combine_shards(local, vocab.group)


# The columns of a shard's statistics. Only the first four have gradients.
_LOG_SUM, _TARGET, _ENTROPY, _SUM, _LOG_SUM_SQ, _ARGMAX, _MAX = _COLUMNS = range(7)


class _ShardStatistics(torch.autograd.Function):
    """Describes each token's softmax over one shard of the vocabulary alone."""

    @staticmethod
    def forward(
        ctx: Any,
        options: Options,
        first_id: int,
        rows: Tensor,
        is_own: Tensor,
        bias: Tensor | None,
        *factors: Tensor,
    ) -> Tensor:
        statistics = factors[0].new_zeros(len(rows), len(_COLUMNS), dtype=widen(options.dtype))
        count, limits = len(factors) // 2, torch.finfo(statistics.dtype)
        *weights, cast_bias = options.cast(*factors[count:], bias)
        for start in range(0, len(rows), options.chunk_size):
            chunk = slice(start, start + options.chunk_size)
            inputs = options.cast(*(x[chunk] for x in factors[:count]))
            found, logits = statistics[chunk], options.logits(inputs, weights, cast_bias)
            largest, argmax = logits.max(1)
            # The clamps are for a shard whose ids a bias of -inf has all ruled out.
            found[:, _MAX], found[:, _ARGMAX] = largest.clamp_(min=limits.min), argmax + first_id
            found[:, _TARGET] = logits.gather(1, rows[chunk])[:, 0].where(is_own[chunk], 0)
            if "sum" in options.outputs:
                found[:, _SUM] = logits.sum(1)
            logits.sub_(largest[:, None])
            odds = logits.exp() if "entropy" in options.outputs else logits.exp_()
            total = odds.sum(1).clamp_(min=limits.tiny)
            found[:, _LOG_SUM] = largest + total.log()
            if "entropy" in options.outputs:
                found[:, _ENTROPY] = total.log() - logits.mul_(odds).sum(1) / total
            if "log_sum_sq_probs" in options.outputs:
                found[:, _LOG_SUM_SQ] = (odds.square_().sum(1) / total.square()).log()
            del logits, odds  # Or the next chunk's would exist beside them.
        ctx.options = options
        ctx.save_for_backward(statistics, rows, is_own, bias, *factors)
        return statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        statistics, rows, is_own, bias, *factors = ctx.saved_tensors
        options, wide, count = ctx.options, statistics.dtype, len(factors) // 2
        *weights, cast_bias = options.cast(*factors[count:], bias)
        is_scaled = options.dtype == torch.float16 and len(gradient)
        if is_scaled:
            # A mean's gradient would underflow, in a loss that comes after the model's scaled call.
            scale = gradient.abs().max().log2().ceil().neg().clamp(0, 64).exp2()
            gradient = gradient * scale
        dtypes = wide, *(wide if is_scaled else x.dtype for x in factors[:count]), *[wide] * count
        for_bias, *for_factors = results = [
            tensor.new_zeros(tensor.shape, dtype=dtype) if is_needed else None
            for tensor, dtype, is_needed in zip(
                (bias, *factors), dtypes, ctx.needs_input_grad[4:], strict=True
            )
        ]
        with torch.autocast(rows.device.type, enabled=False):
            for start in range(0, len(rows), options.chunk_size):
                chunk = slice(start, start + options.chunk_size)
                inputs = options.cast(*(x[chunk] for x in factors[:count]))
                per_token = (each[chunk] for each in (gradient, statistics, rows, is_own))
                delta = options.logits(inputs, weights, cast_bias)
                delta = _product_gradient(options, delta, *per_token)
                if for_bias is not None:
                    for_bias += delta.sum(0)
                delta = delta.to(options.dtype)
                for x, weight, for_x, for_weight in zip(
                    inputs, weights, for_factors[:count], for_factors[count:], strict=True
                ):
                    if for_x is not None:
                        for_x[chunk] = delta @ weight
                    if for_weight is not None and delta.dtype == wide:
                        for_weight.addmm_(delta.T, x)
                    elif for_weight is not None:
                        for_weight += delta.T @ x
                del delta
        for result in results if is_scaled else ():
            if result is not None:
                result /= scale
        return None, None, None, None, *results


def _product_gradient(options: Options, logits: Tensor, *per_token: Tensor) -> Tensor:
    """Return the gradient of a chunk of the head's output, given that of its statistics."""
    gradient, statistics, rows, is_own = per_token
    slope: Any = options.scale / options.temperature
    if options.softcap:
        slope = (
            (logits * (options.temperature / options.softcap)).square_().neg_().add_(1).mul_(slope)
        )
    log_probs = logits.sub_(statistics[:, _LOG_SUM, None])
    if "entropy" in options.outputs:
        delta = log_probs.exp()
        log_probs.add_(statistics[:, _ENTROPY, None]).mul_(-gradient[:, _ENTROPY, None])
        delta *= log_probs.add_(gradient[:, _LOG_SUM, None])
    else:
        delta = log_probs.exp_().mul_(gradient[:, _LOG_SUM, None])
    delta.scatter_add_(1, rows, (gradient[:, _TARGET] * is_own)[:, None])
    if "sum" in options.outputs:
        delta += gradient[:, _SUM, None]
    return delta.mul_(slope)


def _combine_shards(local: Tensor, group: Group | None) -> Statistics:
    """Collective: return the full vocabulary's statistics from each shard's."""
    shards = local[..., None]
    if group is not None:
        partition = even_partition(group.size, group.size)
        shards = autograd.gather_from_tp_region(shards, partition, group)
    log_shares = shards[:, _LOG_SUM].log_softmax(1)
    return Statistics(
        logsumexp=shards[:, _LOG_SUM].logsumexp(1),
        target=shards[:, _TARGET].sum(1),
        entropy=(log_shares.exp() * (shards[:, _ENTROPY] - log_shares)).sum(1),
        sum=shards[:, _SUM].sum(1),
        log_sum_sq_probs=(shards[:, _LOG_SUM_SQ] + 2 * log_shares).logsumexp(1).detach(),
        argmax=shards[:, _ARGMAX].gather(1, shards[:, _MAX].argmax(1, True))[:, 0].detach(),
    )
