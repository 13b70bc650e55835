"""Ring attention: the queries stay, and the keys and values pass from neighbour to neighbour."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from backendmap.parallel.context import moving
from backendmap.parallel.context.attention import kernels, masks, tiles
from backendmap.parallel.context.attention.task import Task, Tile
from backendmap.parallel.context.tokens import Spans, chunks, count, within

# Each rank's keys go round in this many blocks, so that not even two ranks hold them all.
_LAPS = 2


def attend(q: Tensor, k: Tensor, v: Tensor, task: Task, members: Sequence[int]) -> Tensor:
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
    return _Attention.apply(q, k, v, task.mask, _Ring(task, members))


class _Ring:
    def __init__(self, task: Task, members: Sequence[int]) -> None:
        at = members.index(task.group.rank)
        self.task = task
        self.queries = task.queries[task.group.rank]
        self._next = members[(at + 1) % len(members)]
        # Whose keys are here at each step.
        self._owners = [members[at - step] for step in range(len(members))]

    def laps(self) -> Iterator[list[Spans]]:
        """Yield for each lap the positions of the keys that are here at each of its steps."""
        laps = _LAPS if len(self._owners) > 1 else 1
        for lap in range(laps):
            # A part of each span, so that every step is as balanced as the whole.
            yield [
                tuple(filter(None, (chunks(span, laps)[lap] for span in self.task.keys[owner])))
                for owner in self._owners
            ]

    def own(self, spans: Spans, device: torch.device) -> Tensor:
        return moving.positions(within(spans, self.task.keys[self._owners[0]]), device)

    def pass_on(self, block: Tensor, coming: Spans) -> moving.Transfer:
        shape = moving.resized(block.shape, {2: count(coming)})
        return moving.Transfer({self._next: block}, {self._owners[1]: shape}, self.task.group)

    def taken(self, transfer: moving.Transfer) -> Tensor:
        return transfer.wait()[self._owners[1]]

    def blocks(self, k: Tensor, v: Tensor, lap: list[Spans]) -> Iterator[Sequence[Tensor]]:
        """Yield each step's keys and values, while those of the next are on their way."""
        if len(lap) == 1:
            yield k, v
            return
        own = self.own(lap[0], k.device)
        block = torch.cat([k.index_select(2, own), v.index_select(2, own)], -1)
        for coming in (*lap[1:], None):
            transfer = None if coming is None else self.pass_on(block, coming)
            yield block.split([k.shape[-1], v.shape[-1]], -1)
            if transfer is not None:
                block = self.taken(transfer)

    def tiles(self, q: Tensor, keys: Spans, kernel: kernels.Kernel) -> Iterator[Tile]:
        if q.numel():
            yield from tiles.of(self.task, self.queries, keys, kernel.side, q.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, ring: _Ring) -> Tensor:
        kernel = kernels.for_task(ring.task, q, k, v)
        out = _zeros(q, v.shape[-1])
        lse = out.new_full(q.shape[:3], -torch.inf)
        for lap in ring.laps():
            for keys, (ks, vs) in zip(lap, ring.blocks(k, v, lap), strict=True):
                for tile in ring.tiles(q, keys, kernel):
                    rows, columns = (..., tile.rows, slice(None)), (..., tile.columns, slice(None))
                    more, its_lse = kernel.forward(q[rows], ks[columns], vs[columns], tile)
                    so_far = lse[..., tile.rows]
                    share = (its_lse - so_far).sigmoid_().masked_fill_(its_lse.isneginf(), 0)
                    out[rows].lerp_(more.to(out.dtype), share.unsqueeze(-1))
                    so_far.copy_(torch.logaddexp(so_far, its_lse))
        out = out.to(q.dtype)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, out, lse.masked_fill_(lse.isneginf(), 0))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        saved = ctx.saved_tensors
        with torch.autocast(gradient.device.type, enabled=False):
            return *_gradients(ctx.ring, gradient, saved, ctx.needs_input_grad[3]), None


def _gradients(ring: _Ring, gradient: Tensor, saved: Sequence[Tensor], of_mask_too: bool) -> Any:
    """The gradient of a block follows it round, one step behind, and so comes home complete."""
    q, k, v, out, lse = saved
    kernel, mask = kernels.for_task(ring.task, q, k, v), ring.task.mask
    widths = [k.shape[-1], v.shape[-1]]
    gradient = gradient if gradient.stride(-1) == 1 else gradient.contiguous()
    of_q, of_own = _zeros(q, q.shape[-1]), _zeros(k, sum(widths))
    of_mask = of_q.new_zeros(mask.shape) if mask is not None and of_mask_too else None
    homing = []
    for lap in ring.laps():
        behind = None
        for step, (ks, vs) in enumerate(ring.blocks(k, v, lap)):
            of_block = of_q.new_zeros(*ks.shape[:3], sum(widths)) if len(lap) > 1 else of_own
            of_k, of_v = of_block.split(widths, -1)
            for tile in ring.tiles(q, lap[step], kernel):
                rows, columns = (..., tile.rows, slice(None)), (..., tile.columns, slice(None))
                found = kernel.backward(
                    *(gradient[rows], q[rows], ks[columns], vs[columns]),
                    *(out[rows], lse[..., tile.rows], tile),
                )
                for total, term in zip(
                    (of_q[rows], of_k[columns], of_v[columns]), found, strict=False
                ):
                    total.add_(term)
                if of_mask is not None:
                    _add_window(of_mask, found[3], tile)
            if behind is not None:
                of_block += ring.taken(behind)
            if len(lap) > 1:
                behind = ring.pass_on(of_block, lap[(step + 1) % len(lap)])
        if behind is not None:
            homing.append((lap[0], behind))
    for spans, transfer in homing:
        of_own.index_copy_(2, ring.own(spans, k.device), ring.taken(transfer))
    return of_q, *of_own.split(widths, -1), of_mask


def _add_window(total: Tensor, term: Tensor, tile: Tile) -> None:
    for dim, start in enumerate(tile.origin, 2):
        total = masks.narrowed(total, dim, range(start, start + term.shape[dim]))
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
