"""Ulysses attention: neighbouring ranks trade a part of the tokens for a part of the heads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from backendmap.distributed import autograd
from backendmap.parallel.balanced_split import balanced_split
from backendmap.parallel.context import seq_collectives
from backendmap.parallel.context.attention import masks, ring
from backendmap.parallel.context.attention.args import AttentionArgs
from backendmap.parallel.context.seq_layout import Spans, merge_ranges, num_tokens


def ulysses_attention(q: Tensor, k: Tensor, v: Tensor, task: AttentionArgs, degree: int) -> Tensor:
    """Collective: trade among each ``degree`` neighbours, and run a ring across those sets."""
    group = task.group
    first, seat = group.rank // degree * degree, group.rank % degree
    peers = range(first, first + degree)
    copies = q.shape[1] // k.shape[1]
    heads = balanced_split(range(q.shape[1]), degree)
    kv_heads = [range(own.start // copies, -(-own.stop // copies)) if own else own for own in heads]

    def traded(tensor: Tensor, shares: list[range], held: Sequence[Spans]) -> Tensor:
        if num_tokens(shares) == tensor.shape[1]:
            parts: Sequence[Tensor] = tensor.split(list(map(len, shares)), 1)
        else:
            parts = [tensor[:, share.start : share.stop] for share in shares]
        sizes = {peer: {1: len(shares[seat]), 2: num_tokens(held[peer])} for peer in peers}
        shapes = {peer: seq_collectives.replace_sizes(tensor.shape, sizes[peer]) for peer in peers}
        return seq_collectives.cat_in_sequence_order(
            autograd.all_to_all(parts, shapes, group), held[first:][:degree], 2
        )

    mine = heads[seat]
    ks, vs = traded(k, kv_heads, task.keys), traded(v, kv_heads, task.keys)
    if len(kv_heads[seat]) > 1 and (mine.start % copies or mine.stop % copies):
        # This rank's heads do not fall into equal groups.
        index = torch.arange(mine.start, mine.stop, device=k.device) // copies
        ks, vs = (each.index_select(1, index - kv_heads[seat].start) for each in (ks, vs))
    inner = replace(
        task,
        queries=_pooled(task.queries, degree),
        keys=_pooled(task.keys, degree),
        mask=None if task.mask is None else masks.narrow_mask(task.mask, 1, mine),
    )
    out = ring.ring_attention(
        traded(q, heads, task.queries), ks, vs, inner, range(seat, group.size, degree)
    )

    spans = sorted(
        ((s, peer) for peer in peers for s in task.queries[peer]), key=lambda p: p[0].start
    )
    pieces = list(zip(out.transpose(1, 2).split([len(s) for s, _ in spans], 1), spans, strict=True))
    parts = [torch.cat([piece for piece, (_, to) in pieces if to == peer], 1) for peer in peers]
    shapes = {
        peer: (len(q), q.shape[2], len(own), v.shape[3])
        for peer, own in zip(peers, heads, strict=True)
    }
    found = autograd.all_to_all(parts, shapes, group)
    if q.stride(1) < q.stride(2):
        return torch.cat(list(found), 2).transpose(1, 2)
    return torch.cat([part.transpose(1, 2) for part in found], 1).contiguous()


def _pooled(held: Sequence[Spans], degree: int) -> list[Spans]:
    """Return the positions that each rank has after the trade."""
    sets = (held[first : first + degree] for first in range(0, len(held), degree))
    pools = [sorted((span for own in each for span in own), key=lambda s: s.start) for each in sets]
    return [spans for spans in map(merge_ranges, pools) for _ in range(degree)]
