"""Splitting and gathering a sequence. No tensor here is a ``SeqShardedTensor``.

Each operation has its true adjoint as its backward pass, to which ``gradients`` adds what a
replicated tensor needs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from backendmap.distributed import autograd
from backendmap.parallel.context.seq_dim import SeqDim, set_seq_dim
from backendmap.parallel.context.seq_layout import Ranges, intersect, local_ranges, num_tokens

Shape = Sequence[int]


def replace_sizes(shape: Shape, sizes: Mapping[int, int]) -> list[int]:
    """Return ``shape`` with the sizes of some dimensions replaced."""
    return [sizes.get(dim, size) for dim, size in enumerate(shape)]


def positions(ranges: Ranges, device: torch.device) -> torch.Tensor:
    """Return the positions in ``ranges`` as an index tensor."""
    return torch.cat([torch.arange(s.start, s.stop, device=device) for s in ranges or [range(0)]])


def cat_in_sequence_order(
    shards: Sequence[torch.Tensor], held: Sequence[Ranges], dim: int
) -> torch.Tensor:
    """Concatenate the ranks' shards in sequence order. ``held`` has each shard's positions."""
    slices = [
        (chunk.start, values)
        for shard, ranges in zip(shards, held, strict=True)
        if ranges
        for chunk, values in zip(ranges, shard.split(list(map(len, ranges)), dim), strict=True)
    ]
    return torch.cat([values for _, values in sorted(slices, key=lambda pair: pair[0])], dim)


def owned_tokens(shard: torch.Tensor, seq_dim: SeqDim, dim: int) -> torch.Tensor:
    """Drop the replicated positions that another rank owns."""
    layout, rank = seq_dim.layout, seq_dim.layout.cp_state.group.rank
    if layout.owned == layout.held:
        return shard
    owned = local_ranges(layout.owned[rank], layout.held[rank])
    return shard.index_select(dim, positions(owned, shard.device))


def split_sequence(full: torch.Tensor, seq_dim: SeqDim) -> torch.Tensor:
    """Return this rank's tokens as a copy, so that the full tensor can be freed."""
    dim, layout, inner = seq_dim
    index = positions(layout.held[layout.cp_state.group.rank], full.device)
    if full.shape[dim] == layout.global_length:
        return set_seq_dim(full.index_select(dim, index), seq_dim)
    unflattened = full.unflatten(dim, (-1, layout.global_length, inner))
    return set_seq_dim(unflattened.index_select(dim + 1, index).flatten(dim, dim + 2), seq_dim)


def gather_sequence(shard: torch.Tensor, seq_dim: SeqDim) -> torch.Tensor:
    """Collective: return the full sequence from each rank's shard."""
    seq_dim.layout.cp_state.mark_combined()
    return all_gather_tokens(shard, seq_dim)


def all_gather_tokens(shard: torch.Tensor, seq_dim: SeqDim) -> torch.Tensor:
    """Collective: as ``gather_sequence``, for an operand whose result stays sharded."""
    dim, layout, inner = seq_dim
    group = layout.cp_state.group
    owned = owned_tokens(shard.unflatten(dim, (-1, layout.local_length, inner)), seq_dim, dim + 1)
    shapes = [replace_sizes(owned.shape, {dim + 1: num_tokens(ranges)}) for ranges in layout.owned]
    shards = autograd.all_to_all([owned] * group.size, dict(enumerate(shapes)), group)
    return cat_in_sequence_order(shards, layout.owned, dim + 1).flatten(dim, dim + 2)


def fetch_tokens(shard: torch.Tensor, seq_dim: SeqDim, needed: Sequence[Ranges]) -> torch.Tensor:
    """Collective: return the tokens that this rank needs. ``needed`` has each rank's positions."""
    dim, layout, _ = seq_dim
    group = layout.cp_state.group
    held, owned = layout.held[group.rank], layout.owned[group.rank]
    sends = [
        shard.index_select(dim, positions(local_ranges(intersect(own, owned), held), shard.device))
        for own in needed
    ]
    incoming = [intersect(needed[group.rank], own) for own in layout.owned]
    shapes = [replace_sizes(shard.shape, {dim: num_tokens(ranges)}) for ranges in incoming]
    received = autograd.all_to_all(sends, dict(enumerate(shapes)), group)
    return cat_in_sequence_order(received, incoming, dim)
