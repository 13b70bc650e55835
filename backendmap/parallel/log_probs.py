"""Per-token log-probabilities from a head's vocabulary shards and a sequence's shards.

Each rank makes the logits of its own tokens and vocabulary, a chunk of tokens at a time, and keeps
a few numbers for each token. Only those pass between the ranks. The backward pass makes each chunk
again.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from backendmap._compat.compile import dynamo_disable
from backendmap.distributed import autograd
from backendmap.distributed.process_group import Group
from backendmap.model import adapter_state, module_state
from backendmap.model.sharded_param import own_call
from backendmap.parallel.context import gradients, seq_collectives
from backendmap.parallel.context.tensor import get_seq_dim, replicate, to_local
from backendmap.parallel.tensor.head_partition import even_partition
from backendmap.parallel.tensor.styles import GatheredColwiseParallel

IGNORE_INDEX = -100


class TokenLogProbs(NamedTuple):
    """What the next-token distribution gives for each token, which is 0 for an ignored one.

    Attributes:
        log_probs: the log-probability of the target.
        entropy: the distribution's entropy.
        log_sum_sq_probs: the logarithm of the sum of the squared probabilities; it has no gradient.
        mean_logits: the mean of the logits.
        mean_log_probs: the mean of the log-probabilities, which label smoothing needs.
        is_top1: whether the target is the first of the most likely tokens.
    """

    log_probs: Tensor
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    mean_logits: Tensor | None = None
    mean_log_probs: Tensor | None = None
    is_top1: Tensor | None = None


@dataclass(frozen=True)
class VocabShard:
    """This rank's rows of a language model's head, as plain tensors in autograd's graph.

    Attributes:
        start: the id of the first row.
        vocab_size: the number of rows on all ranks together.
        group: the tensor-parallel group; None if this rank has all rows.
    """

    weight: Tensor
    bias: Tensor | None
    start: int
    vocab_size: int
    group: Group | None

    @classmethod
    def of(cls, head: Any) -> VocabShard:
        """Collective if the backend gathers on access. Call it within the model's forward pass."""
        check_head(head)
        style = vars(head).get("forward")
        if not isinstance(style, GatheredColwiseParallel):
            return cls(weight := head.weight, head.bias, 0, len(weight), None)
        with own_call(head):
            # Views, which stay plain when the parameters are marked as shards again.
            weight, bias = style.weight[:], style.bias
            bias = None if bias is None else bias[:]
        return cls(weight, bias, style.local_range.start, style._partition.size, style.group)


def check_head(head: nn.Module) -> None:
    """Raise unless the head's logits follow from its weight and bias, whole or by vocabulary."""
    if adapter_state.adapter_parameter_names(head):
        raise NotImplementedError(
            "The model's head has an adapter, but log-probabilities are computed from its weight "
            "alone. Leave the head out of the adapter's targets, or name it in also_train."
        )
    is_by_vocabulary = type(vars(head).get("forward")) is GatheredColwiseParallel
    if module_state.is_tp_sharded(head, "weight") and not is_by_vocabulary:
        raise NotImplementedError(
            "Log-probabilities need a head that is sharded along the vocabulary, or not at all. "
            'Give it the style "head" or "replicated" in the plan.'
        )


@dynamo_disable
def token_log_probs(
    hidden: Tensor,
    head: VocabShard,
    targets: Tensor,
    *,
    outputs: Collection[str] = (),
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    skip_ignored: bool = False,
    chunk_size: int = 1024,
) -> TokenLogProbs:
    """Collective: return the targets' log-probabilities, whole on every rank of a replica.

    The logits are ``softcap * tanh(scale * head(hidden) / softcap) / temperature``. The product is
    computed in autocast's dtype, or else in that of ``hidden``, and the rest in at least float32.

    Args:
        hidden: the head's input, which context parallelism may have sharded.
        targets: an id or `IGNORE_INDEX` for each token of the full sequence, already shifted.
        outputs: the other fields of `TokenLogProbs` to compute.
        skip_ignored: whether to make no logits for ignored tokens, at one wait for the device.
        chunk_size: how many tokens' logits exist at once.
    """
    is_counted, weight, bias = targets != IGNORE_INDEX, head.weight, head.bias
    if seq_dim := get_seq_dim(hidden):
        cp_state = seq_dim.layout.cp_state
        hidden, targets = to_local(hidden), seq_collectives.split_sequence(targets, seq_dim)
        weight, bias = (
            replicate(weight, cp_state),
            bias if bias is None else replicate(bias, cp_state),
        )
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(
            f"Expected a target for each token, found the shape {tuple(targets.shape)} for hidden "
            f"states of {tuple(hidden.shape)}."
        )
    rows, ids = hidden.flatten(0, -2), targets.flatten()
    if skip_ignored:
        (kept,) = (ids != IGNORE_INDEX).nonzero(as_tuple=True)
        rows, ids = rows[kept], ids[kept]
    if head.group is not None:
        rows = autograd.copy_to_tp_region(rows, head.group)
    device = hidden.device.type
    dtype = hidden.dtype
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    options = _Options(frozenset(outputs), scale, softcap, temperature, dtype, chunk_size)
    with torch.autocast(device, enabled=False):
        local = _ShardStatistics.apply(rows, weight, bias, *_localize_ids(ids, head), options)
        values = _combine_shards(local, head)
    if skip_ignored:
        values = values.new_zeros(targets.numel(), values.shape[1]).index_copy(0, kept, values)
    values = values.unflatten(0, targets.shape)
    if seq_dim:
        values = seq_collectives.gather_sequence(values, seq_dim)
        values = gradients.count_once(values, cp_state.group)
    found = TokenLogProbs(*values.masked_fill(~is_counted[..., None], 0).unbind(-1))._asdict()
    found["is_top1"], found["log_sum_sq_probs"] = (
        found["is_top1"].bool(),
        found["log_sum_sq_probs"].detach(),
    )
    return TokenLogProbs(**{name: found[name] for name in {"log_probs", *outputs}})


def _localize_ids(ids: Tensor, head: VocabShard) -> tuple[Tensor, Tensor]:
    """Return each id's row in this rank's shard, and whether it has one; if not, the row is 0."""
    rows = ids - head.start
    is_own = (rows >= 0) & (rows < len(head.weight))
    is_valid = ((ids >= 0) & (ids < head.vocab_size)) | (ids == IGNORE_INDEX)
    # An id outside the vocabulary stays out of range, so that every rank raises.
    return rows.masked_fill(is_valid & ~is_own, 0)[:, None], is_own


@dataclass(frozen=True)
class _Options:
    outputs: frozenset[str]
    scale: float
    softcap: float | None
    temperature: float
    dtype: torch.dtype
    chunk_size: int

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = functional.linear(hidden, weight, bias).to(_wide(self.dtype))
        if self.softcap:
            return (
                logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
            )
        return (
            logits if self.scale == self.temperature else logits.mul_(self.scale / self.temperature)
        )

    def cast(self, *tensors: Tensor | None) -> list[Any]:
        return [None if tensor is None else tensor.to(self.dtype) for tensor in tensors]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


# The columns of a shard's statistics. Only the first four have gradients.
_LOG_SUM, _TARGET, _ENTROPY, _SUM, _LOG_SUM_SQ, _MAX, _IS_ARGMAX = _COLUMNS = range(7)


class _ShardStatistics(torch.autograd.Function):
    """Describes each token's softmax over one shard of the vocabulary alone."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        is_own: Tensor,
        options: _Options,
    ) -> Tensor:
        statistics = hidden.new_zeros(len(hidden), len(_COLUMNS), dtype=_wide(options.dtype))
        head = options.cast(weight, bias)
        for start in range(0, len(hidden), options.chunk_size):
            chunk = slice(start, start + options.chunk_size)
            found, logits = statistics[chunk], options.logits(*options.cast(hidden[chunk]), *head)
            largest, argmax = logits.max(1)
            found[:, _MAX], found[:, _IS_ARGMAX] = (
                largest,
                (argmax == rows[chunk, 0]) & is_own[chunk],
            )
            found[:, _TARGET] = logits.gather(1, rows[chunk])[:, 0] * is_own[chunk]
            if options.outputs & {"mean_logits", "mean_log_probs"}:
                found[:, _SUM] = logits.sum(1)
            odds = logits.sub_(largest[:, None]).exp()
            total = odds.sum(1)
            found[:, _LOG_SUM] = largest + total.log()
            if "entropy" in options.outputs:
                found[:, _ENTROPY] = total.log() - logits.mul_(odds).sum(1) / total
            if "log_sum_sq_probs" in options.outputs:
                found[:, _LOG_SUM_SQ] = (odds.square_().sum(1) / total.square()).log()
            del logits, odds  # Or the next chunk's would exist beside them.
        ctx.options = options
        ctx.save_for_backward(hidden, weight, bias, rows, is_own, statistics)
        return statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        hidden, weight, bias, rows, is_own, statistics = ctx.saved_tensors
        options, wide = ctx.options, statistics.dtype
        head = options.cast(weight, bias)
        for_hidden, for_weight, for_bias = (
            tensor.new_zeros(tensor.shape, dtype=dtype) if is_needed else None
            for tensor, dtype, is_needed in zip(
                (hidden, weight, bias),
                (hidden.dtype, wide, wide),
                ctx.needs_input_grad,
                strict=False,
            )
        )
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), options.chunk_size):
                chunk = slice(start, start + options.chunk_size)
                (x,) = options.cast(hidden[chunk])
                per_token = (each[chunk] for each in (gradient, statistics, rows, is_own))
                delta = _product_gradient(options, options.logits(x, *head), *per_token)
                if for_bias is not None:
                    for_bias += delta.sum(0)
                delta = delta.to(options.dtype)
                if for_hidden is not None:
                    for_hidden[chunk] = delta @ head[0]
                if for_weight is not None and delta.dtype == wide:
                    for_weight.addmm_(delta.T, x)
                elif for_weight is not None:
                    for_weight += delta.T @ x
                del delta
        return for_hidden, for_weight, for_bias, None, None, None


def _product_gradient(options: _Options, logits: Tensor, *per_token: Tensor) -> Tensor:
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
    if options.outputs & {"mean_logits", "mean_log_probs"}:
        delta += gradient[:, _SUM, None]
    return delta.mul_(slope)


def _combine_shards(local: Tensor, head: VocabShard) -> Tensor:
    """Collective: return the fields of `TokenLogProbs` as columns, from each shard's statistics."""
    shards = local[..., None]
    if (group := head.group) is not None:
        shards = autograd.gather_from_tp_region(
            shards, even_partition(group.size, group.size), group
        )
    log_sum = shards[:, _LOG_SUM].logsumexp(1)
    log_shares = shards[:, _LOG_SUM].log_softmax(1)
    mean_logits = shards[:, _SUM].sum(1) / head.vocab_size
    columns = TokenLogProbs(
        log_probs=shards[:, _TARGET].sum(1) - log_sum,
        entropy=(log_shares.exp() * (shards[:, _ENTROPY] - log_shares)).sum(1),
        log_sum_sq_probs=(shards[:, _LOG_SUM_SQ] + 2 * log_shares).logsumexp(1).detach(),
        mean_logits=mean_logits,
        mean_log_probs=mean_logits - log_sum,
        is_top1=shards[:, _IS_ARGMAX].gather(1, shards[:, _MAX].argmax(1, True))[:, 0].detach(),
    )
    return torch.stack(tuple(columns), 1)  # type: ignore[arg-type]
