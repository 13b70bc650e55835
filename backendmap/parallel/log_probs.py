"""Per-token log-probabilities from a head's vocabulary shards and a sequence's shards."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backendmap._compat.compile import dynamo_disable
from backendmap.distributed import autograd
from backendmap.distributed.process_group import Group
from backendmap.model import adapter_shadows, adapter_state, module_state
from backendmap.model.sharded_param import local_shards
from backendmap.parallel.context import gradients, seq_collectives
from backendmap.parallel.context.tensor import get_seq_dim, replicate, to_local
from backendmap.parallel.loss.head import LazyHead
from backendmap.parallel.tensor.styles import GatheredColwiseParallel
from backendmap.parallel.vocab_statistics import IGNORE_INDEX as IGNORE_INDEX
from backendmap.parallel.vocab_statistics import (
    Options,
    VocabRange,
    product_dtype,
    vocab_statistics,
)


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
        with adapter_shadows.shadowed(head):
            return cls._read(head)

    @classmethod
    def _read(cls, head: Any) -> VocabShard:
        style = vars(head).get("forward")
        if not isinstance(style, GatheredColwiseParallel):
            return cls(weight := head.weight, head.bias, 0, len(weight), None)
        with local_shards(head):
            # Views, which stay plain when the parameters are marked as shards again.
            weight, bias = style.weight[:], style.bias
            bias = None if bias is None else bias[:]
        return cls(weight, bias, style.local_range.start, style._partition.size, style.group)


def check_head(head: nn.Module) -> None:
    """Raise unless the head's logits follow from its weight and bias, whole or by vocabulary."""
    if (state := adapter_state.get_adapter_state(head)) and state.active_on_output():
        raise NotImplementedError(
            "The model's head has an adapter, but log-probabilities are computed from its weight "
            "alone. Leave the head out of the adapter's targets, or name it in also_train."
        )
    is_by_vocabulary = type(vars(head).get("forward")) in (GatheredColwiseParallel, LazyHead)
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
        weight = replicate(weight, cp_state)
        bias = bias if bias is None else replicate(bias, cp_state)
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
    dtype = product_dtype(hidden)
    wanted = {"sum" if name.startswith("mean_") else name for name in outputs}
    options = Options(frozenset(wanted), scale, softcap, temperature, dtype, chunk_size)
    vocab = VocabRange(head.start, head.vocab_size, head.group)
    found = vocab_statistics([rows], [weight], bias, ids, vocab, options)
    mean_logits = found.sum / head.vocab_size
    columns = (
        found.target - found.logsumexp,
        found.entropy,
        found.log_sum_sq_probs,
        mean_logits,
        mean_logits - found.logsumexp,
        (found.argmax == ids).to(mean_logits.dtype),
    )
    values = torch.stack(columns, 1)
    if skip_ignored:
        values = values.new_zeros(targets.numel(), values.shape[1]).index_copy(0, kept, values)
    values = values.unflatten(0, targets.shape)
    if seq_dim:
        values = seq_collectives.gather_sequence(values, seq_dim)
        values = gradients.count_once(values, cp_state.group)
    fields = TokenLogProbs(*values.masked_fill(~is_counted[..., None], 0).unbind(-1))._asdict()
    fields["is_top1"] = fields["is_top1"].bool()
    fields["log_sum_sq_probs"] = fields["log_sum_sq_probs"].detach()
    return TokenLogProbs(**{name: fields[name] for name in {"log_probs", *outputs}})
