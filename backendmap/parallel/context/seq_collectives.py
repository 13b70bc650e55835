"""Splitting, gathering and exchanging tokens. All tensors here are plain ones.

Each map has its true adjoint as its backward pass. So a rank's gradients are those of the sum of
all ranks' losses, with respect to its own copy of the weights, and their mean is the model's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from backendmap.distributed import autograd
from backendmap.parallel.context import seq_dim
from backendmap.parallel.context.seq_dim import SeqDim
from backendmap.parallel.context.seq_layout import Spans, local_ranges, num_tokens

Shape = Sequence[int]


def replace_sizes(shape: Shape, sizes: Mapping[int, int]) -> list[int]:
    return [sizes.get(dim, size) for dim, size in enumerate(shape)]


def positions(spans: Spans, device: torch.device) -> torch.Tensor:
    return torch.cat([torch.arange(s.start, s.stop, device=device) for s in spans or [range(0)]])


def cat_in_sequence_order(
    parts: Sequence[torch.Tensor], held: Sequence[Spans], dim: int
) -> torch.Tensor:
    """Join the ranks' parts by where each of their spans starts."""
    pieces = [
        (span.start, piece)
        for part, spans in zip(parts, held, strict=True)
        if spans
        for span, piece in zip(spans, part.split(list(map(len, spans)), dim), strict=True)
    ]
    return torch.cat([piece for _, piece in sorted(pieces, key=lambda pair: pair[0])], dim)


def owned_tokens(part: torch.Tensor, axis: SeqDim, dim: int) -> torch.Tensor:
    """Leave out the positions that another rank answers for."""
    tokens, rank = axis.tokens, axis.tokens.cp_state.group.rank
    if tokens.owned == tokens.held:
        return part
    mine = local_ranges(tokens.owned[rank], tokens.held[rank])
    return part.index_select(dim, positions(mine, part.device))


def split_sequence(whole: torch.Tensor, axis: SeqDim) -> torch.Tensor:
    """Return this rank's tokens as a copy, so that the whole can be freed."""
    dim, tokens, inner = axis
    mine = positions(tokens.held[tokens.cp_state.group.rank], whole.device)
    if whole.shape[dim] == tokens.total:
        return seq_dim.set_seq_dim(whole.index_select(dim, mine), axis)
    apart = whole.unflatten(dim, (-1, tokens.total, inner))
    return seq_dim.set_seq_dim(apart.index_select(dim + 1, mine).flatten(dim, dim + 2), axis)


def gather_sequence(part: torch.Tensor, axis: SeqDim) -> torch.Tensor:
    """Collective: return the whole sequence."""
    dim, tokens, inner = axis
    group = tokens.cp_state.group
    tokens.cp_state.note_joined()
    mine = owned_tokens(part.unflatten(dim, (-1, tokens.local, inner)), axis, dim + 1)
    shapes = [replace_sizes(mine.shape, {dim + 1: num_tokens(spans)}) for spans in tokens.owned]
    parts = autograd.all_to_all([mine] * group.size, dict(enumerate(shapes)), group)
    return cat_in_sequence_order(parts, tokens.owned, dim + 1).flatten(dim, dim + 2)
