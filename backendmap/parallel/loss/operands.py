"""The operands from which one rank computes its part of a head's logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from backendmap.distributed import autograd
from backendmap.distributed.partition import DimPartition
from backendmap.parallel.context import gradients, seq_collectives
from backendmap.parallel.context.seq_dim import SeqDim
from backendmap.parallel.context.tensor import replicate
from backendmap.parallel.vocab_statistics import (
    IGNORE_INDEX,
    Options,
    Statistics,
    VocabRange,
    vocab_statistics,
)

_LARGEST_CHUNK, _FEWEST_CHUNKS = 1024, 4


def get_chunk_size(tokens: int) -> int:
    """Return how many of these tokens have their logits built at once."""
    return min(_LARGEST_CHUNK, tokens // _FEWEST_CHUNKS + 1)


@dataclass(frozen=True, eq=False)
class LogitOperands:
    """Stands for ``scale * (sum(x @ weight.T) + bias)``, or ``cap * tanh`` of it, plus ``offset``.

    All tensors are plain ones, in autograd's graph. Tokens are numbered as in one process.

    Attributes:
        inputs: this rank's tokens, inside the tensor-parallel region: the head's, then adapters'.
        weights: for each input, this rank's rows of the vocabulary.
        partition: that of the vocabulary; None if this rank has all of it.
        tokens: the tokens' numbers, in the shape that the head's input has in one process.
        seq_dim: how context parallelism has sharded the inputs, if it has.
        dtype: that of the product.
        offset: a number for each token, which is the same on all ranks.
    """

    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    bias: Tensor | None
    vocab: VocabRange
    partition: DimPartition | None
    tokens: Tensor
    seq_dim: SeqDim | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None
    offset: Tensor | None = None

    @property
    def tensors(self) -> list[Any]:
        return [*self.inputs, *self.weights, self.bias, self.offset]

    @property
    def is_linear(self) -> bool:
        return self.cap is None and self.offset is None

    def with_tensors(self, tensors: Sequence[Any]) -> LogitOperands:
        *factors, bias, offset = tensors
        count = len(self.inputs)
        inputs, weights = tuple(factors[:count]), tuple(factors[count:])
        return replace(self, inputs=inputs, weights=weights, bias=bias, offset=offset)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> LogitOperands:
        return self.with_tensors([t if t is None else function(t) for t in self.tensors])

    def copy(self) -> LogitOperands:
        """Return operands that outlast an optimizer's step, and a backend's freeing of weights."""
        # Gradients reach them before loss scaling has made them fit for float16.
        dtype = torch.float32 if self.dtype == torch.float16 else self.dtype
        copied = replace(self, offset=None).map_tensors(lambda t: t.to(dtype, copy=True))
        return replace(copied, offset=self.offset)

    def localize(self, replicated: Tensor, *, is_by_vocabulary: bool) -> Tensor:
        """Collective in backward: return what all ranks have, for use with this rank's logits."""
        if (group := self.vocab.group) is not None and self.partition is not None:
            replicated = (
                autograd.scatter_to_tp_region(replicated, self.partition, 0, group)
                if is_by_vocabulary
                else autograd.copy_to_tp_region(replicated, group)
            )
        return replicate(replicated, self.seq_dim.layout.cp_state) if self.seq_dim else replicated

    def times(self, factor: float) -> LogitOperands:
        offset = None if self.offset is None else self.offset * factor
        if self.cap is None:
            return replace(self, scale=self.scale * factor, offset=offset)
        return replace(self, cap=self.cap * factor, offset=offset)

    def times_inputs(self, factor: Tensor | float) -> LogitOperands:
        """Multiply linear logits through their operands, as a factor with a gradient needs."""
        bias = None if self.bias is None else self.bias * factor
        return replace(self, inputs=tuple(x * factor for x in self.inputs), bias=bias)

    def plus_bias(self, local: Tensor | None) -> LogitOperands:
        """Add to the product."""
        if local is None:
            return self
        return replace(self, bias=local if self.bias is None else self.bias + local)

    def plus(self, other: LogitOperands) -> LogitOperands:
        """Add linear logits of the same tokens and vocabulary."""
        other = other.times_inputs(other.scale / self.scale)
        inputs, weights = self.inputs + other.inputs, self.weights + other.weights
        return replace(self.plus_bias(other.bias), inputs=inputs, weights=weights)

    def statistics(
        self,
        tokens: Tensor,
        targets: Tensor | None,
        with_sum: bool,
        in_backward: Callable[[], None],
    ) -> Statistics:
        """Collective: reduce the logits of some tokens, each of which is named at most once.

        Args:
            in_backward: called before the first collective of the result's backward pass.
        """
        index, count = tokens.flatten(), self.tokens.numel()
        ids = torch.full_like(index, IGNORE_INDEX) if targets is None else targets.flatten()
        inputs = [x.reshape(-1, x.shape[-1]) for x in self.inputs]
        # Picking the tokens out copies their inputs, which does not pay for a shift by one.
        is_picked = self.seq_dim is None and len(index) <= count // 2
        if is_picked:
            inputs = [x[index] for x in inputs]
        else:
            ids = ids.new_full((count,), IGNORE_INDEX).index_copy_(0, index, ids)
        if self.seq_dim:
            ids = seq_collectives.split_sequence(ids.view_as(self.tokens), self.seq_dim).flatten()
        options = self._options(self.dtype, len(ids), with_sum)
        found = vocab_statistics(inputs, self.weights, self.bias, ids, self.vocab, options)
        values = torch.stack(found, 1)
        if not is_picked:
            values = self._gather_sequence(values)[index]
        if values.requires_grad:
            values.register_hook(lambda _: in_backward())
        found = Statistics(*values.view(*tokens.shape, len(found)).unbind(-1))
        if self.offset is None:
            return found
        offset = self.offset[tokens]
        return found._replace(
            logsumexp=found.logsumexp + offset,
            target=found.target + offset,
            sum=found.sum + offset * self.vocab.size,
        )

    def gather(self, dtype: torch.dtype) -> Tensor:
        """Collective: return the full logits, as a matrix with a row for each token."""
        is_widened = self.dtype == torch.float16 and self.inputs[0].dtype == dtype == torch.float32
        options = self._options(dtype if is_widened else self.dtype, 0, False)
        inputs = options.cast(*(x.reshape(-1, x.shape[-1]) for x in self.inputs))
        *weights, bias = options.cast(*self.weights, self.bias)
        with torch.autocast(inputs[0].device.type, enabled=False):
            logits = torch.nn.functional.linear(inputs[0], weights[0], bias)
            for x, weight in zip(inputs[1:], weights[1:], strict=True):
                logits = logits.addmm(x, weight.T)
        if self.vocab.group is not None and self.partition is not None:
            logits = autograd.gather_from_tp_region(logits, self.partition, self.vocab.group)
        logits = self._gather_sequence(logits).to(dtype)
        logits = logits if self.scale == 1 else logits * self.scale
        logits = logits if self.cap is None else logits.tanh() * self.cap
        return logits if self.offset is None else (logits + self.offset[:, None]).to(dtype)

    def _options(self, dtype: torch.dtype, tokens: int, with_sum: bool) -> Options:
        softcap, temperature = (None, 1.0) if self.cap is None else (1.0, 1 / self.cap)
        outputs = frozenset(["sum"] * with_sum)
        return Options(outputs, self.scale, softcap, temperature, dtype, get_chunk_size(tokens))

    def _gather_sequence(self, rows: Tensor) -> Tensor:
        if self.seq_dim is None:
            return rows
        shard = rows.view(*self.inputs[0].shape[:-1], rows.shape[1])
        full = seq_collectives.gather_sequence(shard, self.seq_dim).flatten(0, -2)
        return gradients.count_once(full, self.seq_dim.layout.cp_state.group)
