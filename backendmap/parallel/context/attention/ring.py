"""Ring attention: the queries stay, and the keys and values pass from neighbour to neighbour."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from backendmap.distributed import collectives
from backendmap.parallel.balanced_split import balanced_split
from backendmap.parallel.context import seq_collectives
from backendmap.parallel.context.attention import kernels, masks, tiles
from backendmap.parallel.context.attention.args import AttentionArgs, Tile
from backendmap.parallel.context.seq_layout import (
    Spans,
    local_ranges,
    num_tokens,
    with_local_offsets,
)

# Each rank's keys go round in this many blocks, so that not even two ranks hold them all.
_LAPS = 2


def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, task: AttentionArgs, members: Sequence[int]
) -> Tensor:
    """Collective over the task's group: attend to the keys of ``members``, this rank's ring."""
    mine = task.group.rank
    if len(members) == 1 and task.mask is None and not task.dropout and q.numel():
        from_start = (range(q.shape[2]),), (range(k.shape[2]),)
        if not task.causal or (task.queries[mine], task.keys[mine]) == from_start:
            return functional.scaled_dot_product_attention(
                *(q, k, v, None, 0.0, task.causal),
                scale=task.scale,
                enable_gqa=q.shape[1] != k.shape[1],
            )
    return _Attention.apply(q, k, v, task.mask, _Ring(task, members, k, v))


class _Ring:
    """A block is some keys and then their values, in one flat tensor."""

    def __init__(self, task: AttentionArgs, members: Sequence[int], k: Tensor, v: Tensor) -> None:
        at = members.index(task.group.rank)
        self.task = task
        self.queries = task.queries[task.group.rank]
        self._shapes = k.shape, v.shape
        self._next = members[(at + 1) % len(members)]
        # Whose keys are here at each step.
        self._owners = [members[at - step] for step in range(len(members))]

    def laps(self) -> Iterator[list[Spans]]:
        """Yield for each lap the positions of the keys that are here at each of its steps."""
        laps = _LAPS if len(self._owners) > 1 else 1
        for lap in range(laps):
            # A part of each span, so that every step is as balanced as the whole.
            yield [
                tuple(
                    filter(
                        None, (balanced_split(span, laps)[lap] for span in self.task.keys[owner])
                    )
                )
                for owner in self._owners
            ]

    def size(self, spans: Spans) -> int:
        return sum(
            prod(seq_collectives.replace_sizes(shape, {2: num_tokens(spans)}))
            for shape in self._shapes
        )

    def unpacked(self, block: Tensor, spans: Spans) -> list[Tensor]:
        shapes = [
            seq_collectives.replace_sizes(shape, {2: num_tokens(spans)}) for shape in self._shapes
        ]
        return list(map(Tensor.view, block.split(list(map(prod, shapes))), shapes))

    def matched(
        self, own: Sequence[Tensor], block: Tensor, spans: Spans
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the stretches of this rank's two tensors, each with its place in a block."""
        for whole, part in zip(own, self.unpacked(block, spans), strict=True):
            for at, span in with_local_offsets(
                local_ranges(spans, self.task.keys[self._owners[0]])
            ):
                yield whole.narrow(2, span.start, len(span)), part.narrow(2, at, len(span))

    def pass_on(self, block: Tensor, coming: Spans) -> Callable[[], Tensor]:
        """Return what waits for the block that comes in its place."""
        source = self._owners[1]
        shapes = {source: [self.size(coming)]}
        transfer = collectives.AsyncAllToAll({self._next: block}, shapes, self.task.group)
        return lambda: transfer.wait()[source]

    def blocks(self, k: Tensor, v: Tensor, lap: list[Spans]) -> Iterator[Sequence[Tensor]]:
        """Yield each step's keys and values, while those of the next are on their way."""
        if len(lap) == 1:
            yield k, v
            return
        block = k.new_empty(self.size(lap[0]))
        for stretch, place in self.matched((k, v), block, lap[0]):
            place.copy_(stretch)
        for spans, coming in pairwise(lap):
            arrival = self.pass_on(block, coming)
            yield self.unpacked(block, spans)
            block = arrival()
        yield self.unpacked(block, lap[-1])

    def tiles(self, q: Tensor, keys: Spans, kernel: kernels.Kernel) -> Iterator[Tile]:
        if q.numel():
            yield from tiles.iter_tiles(self.task, self.queries, keys, kernel.side, q.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, ring: _Ring) -> Tensor:
        kernel = kernels.select_kernel(ring.task, q, k, v)
        out = _zeros(q, v.shape[-1])
        lse = out.new_full(q.shape[:3], -torch.inf)
        for lap in ring.laps():
            for keys, (ks, vs) in zip(lap, ring.blocks(k, v, lap), strict=True):
                for tile in ring.tiles(q, keys, kernel):
                    rows, columns = tile.rows, tile.columns
                    more, its_lse = kernel.forward(q[rows], ks[columns], vs[columns], tile)
                    so_far = lse[rows]
                    share = (its_lse - so_far).sigmoid_().masked_fill_(its_lse.isneginf(), 0)
                    out[rows].lerp_(more.to(out.dtype), share.unsqueeze(-1))
                    so_far.copy_(torch.logaddexp(so_far, its_lse))
        out = out.to(q.dtype)
        ctx.ring = ring
        # The mask too, so that autograd raises if it is changed before the backward pass.
        dense = None if isinstance(mask, masks.LazyMask) else mask
        ctx.save_for_backward(q, k, v, out, lse.masked_fill_(lse.isneginf(), 0), dense)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        *saved, _ = ctx.saved_tensors
        with torch.autocast(gradient.device.type, enabled=False):
            return *_gradients(ctx.ring, gradient, saved, ctx.needs_input_grad[3]), None


def _gradients(ring: _Ring, gradient: Tensor, saved: Sequence[Tensor], of_mask_too: bool) -> Any:
    """The gradient of a block follows it round, one step behind, and so comes home complete."""
    q, k, v, out, lse = saved
    kernel, mask = kernels.select_kernel(ring.task, q, k, v), ring.task.mask
    gradient = gradient if gradient.stride(-1) == 1 else gradient.contiguous()
    of_q, *of_own = (_zeros(each, each.shape[-1]) for each in (q, k, v))
    of_mask = of_q.new_zeros(mask.shape) if mask is not None and of_mask_too else None

    def of_block(keys: Spans, ks: Tensor, vs: Tensor) -> Tensor:
        block = of_q.new_zeros(ring.size(keys))
        of_k, of_v = ring.unpacked(block, keys)
        for tile in ring.tiles(q, keys, kernel):
            rows, columns = tile.rows, tile.columns
            given = gradient[rows], q[rows], ks[columns], vs[columns], out[rows], lse[rows]
            found = kernel.backward(*given, tile)
            for total, term in zip((of_q[rows], of_k[columns], of_v[columns]), found, strict=False):
                total.add_(term)
            if of_mask is not None:
                _add_window(of_mask, found[3], tile)
        return block

    def keep(keys: Spans, block: Tensor) -> None:
        for stretch, term in ring.matched(of_own, block, keys):
            stretch.add_(term)

    homing = []
    for lap in ring.laps():
        behind = None
        for step, (ks, vs) in enumerate(ring.blocks(k, v, lap)):
            block = of_block(lap[step], ks, vs)
            if not step:
                keep(lap[0], block)
            else:
                block = block if behind is None else block.add_(behind())
                behind = ring.pass_on(block, lap[(step + 1) % len(lap)])
        if behind is not None:
            homing.append((lap[0], behind))
    for keys, arrival in homing:
        keep(keys, arrival())
    return of_q, *of_own, of_mask


def _add_window(total: Tensor, term: Tensor, tile: Tile) -> None:
    for dim, start in enumerate(tile.origin, 2):
        total = masks.narrow_mask(total, dim, range(start, start + term.shape[dim]))
    total.add_(term.sum_to_size(total.shape))


def _zeros(like: Tensor, width: int) -> Tensor:
    """At least float32, and laid out as ``like`` is: the model then needs no copy to go on."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    if like.stride(1) < like.stride(2):
        batch, heads, tokens, _ = like.shape
        shape, strides = (
            (batch, heads, tokens, width),
            (tokens * heads * width, width, heads * width, 1),
        )
        return like.new_empty_strided(shape, strides, dtype=dtype).zero_()
    return like.new_zeros(*like.shape[:3], width, dtype=dtype)
