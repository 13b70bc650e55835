"""Ulysses attention: an all-to-all turns sharding by tokens into sharding by heads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from backendmap.distributed import autograd
from backendmap.parallel.balanced_split import balanced_split
from backendmap.parallel.context import seq_collectives
from backendmap.parallel.context.attention import masks, ring
from backendmap.parallel.context.attention.args import AttentionArgs, Mask
from backendmap.parallel.context.seq_layout import Ranges, merge_ranges, num_tokens

# A tensor, and the heads of it that each rank gets.
_Operand = tuple[Tensor, list[range]]


def ulysses_attention(q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs, degree: int) -> Tensor:
    """Collective: run Ulysses in subgroups of ``degree`` ranks, and a ring across the subgroups."""
    group = args.group
    first, ulysses_rank = group.rank // degree * degree, group.rank % degree
    peers = range(first, first + degree)
    repeats = q.shape[1] // k.shape[1]
    heads = balanced_split(range(q.shape[1]), degree)
    kv_heads = [
        range(own.start // repeats, -(-own.stop // repeats)) if own else own for own in heads
    ]

    def tokens_to_heads(held: Sequence[Ranges], *operands: _Operand) -> Sequence[Tensor]:
        """Exchange tensors that differ only in their heads, in one all-to-all."""
        by_peer = zip(*(_split_heads(*each) for each in operands), strict=True)
        sends = [torch.cat(own, 1) if len(own) > 1 else own[0] for own in by_peer]
        counts = [len(head_ranges[ulysses_rank]) for _, head_ranges in operands]
        batch, _, _, width = sends[0].shape
        shapes = {peer: (batch, sum(counts), num_tokens(held[peer]), width) for peer in peers}
        received = autograd.all_to_all(sends, shapes, group)
        joined = seq_collectives.cat_in_sequence_order(received, held[first:][:degree], 2)
        return joined.split(counts, 1) if len(counts) > 1 else [joined]

    def for_local_heads(mask: Mask) -> Mask:
        values, is_sharded = mask
        if not is_sharded:
            return Mask(masks.narrow_mask(values, 1, local_heads))
        own = heads if values.shape[1] > 1 else [range(1)] * degree
        return Mask(tokens_to_heads(args.queries, (values, own))[0], is_sharded=True)

    local_heads = heads[ulysses_rank]
    operands = (q, heads), (k, kv_heads), (v, kv_heads)
    if args.queries == args.keys and len({(x.shape[3], x.dtype) for x in (q, k, v)}) == 1:
        qs, ks, vs = tokens_to_heads(args.queries, *operands)
    else:
        (qs,), (ks,), (vs,) = map(tokens_to_heads, (args.queries, args.keys, args.keys), operands)
    if len(kv_heads[ulysses_rank]) > 1 and (
        local_heads.start % repeats or local_heads.stop % repeats
    ):
        # This rank's heads do not fall into equal groups.
        index = torch.arange(local_heads.start, local_heads.stop, device=k.device) // repeats
        ks, vs = (each.index_select(1, index - kv_heads[ulysses_rank].start) for each in (ks, vs))
    inner = replace(
        args,
        queries=_positions_after_all_to_all(args.queries, degree),
        keys=_positions_after_all_to_all(args.keys, degree),
        masks=list(map(for_local_heads, args.masks)),
        sinks=None if args.sinks is None else args.sinks[local_heads.start : local_heads.stop],
    )
    out = ring.ring_attention(qs, ks, vs, inner, range(ulysses_rank, group.size, degree))

    ranges = sorted(
        ((s, peer) for peer in peers for s in args.queries[peer]), key=lambda p: p[0].start
    )
    slices = list(
        zip(out.transpose(1, 2).split([len(s) for s, _ in ranges], 1), ranges, strict=True)
    )
    sends = [torch.cat([values for values, (_, to) in slices if to == peer], 1) for peer in peers]
    shapes = {
        peer: (len(q), q.shape[2], len(own), v.shape[3])
        for peer, own in zip(peers, heads, strict=True)
    }
    received = autograd.all_to_all(sends, shapes, group)
    if q.stride(1) < q.stride(2):
        return torch.cat(list(received), 2).transpose(1, 2)
    return torch.cat([shard.transpose(1, 2) for shard in received], 1).contiguous()


def _split_heads(tensor: Tensor, head_ranges: list[range]) -> Sequence[Tensor]:
    # The backward pass of a split is one copy, and that of slices one for each.
    if num_tokens(head_ranges) == tensor.shape[1]:
        return tensor.split(list(map(len, head_ranges)), 1)
    return [tensor[:, own.start : own.stop] for own in head_ranges]


def _positions_after_all_to_all(held: Sequence[Ranges], degree: int) -> list[Ranges]:
    """Return the positions that each rank holds after the all-to-all within its subgroup."""
    subgroups = (held[first : first + degree] for first in range(0, len(held), degree))
    combined = [
        sorted((chunk for own in each for chunk in own), key=lambda s: s.start)
        for each in subgroups
    ]
    return [ranges for ranges in map(merge_ranges, combined) for _ in range(degree)]
