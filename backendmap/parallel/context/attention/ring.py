"""Ring attention: the queries stay, and the keys and values pass from rank to rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain, pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from backendmap.distributed import collectives, rng
from backendmap.parallel.balanced_split import balanced_split
from backendmap.parallel.context import seq_collectives
from backendmap.parallel.context.attention import masks, tiles
from backendmap.parallel.context.attention.args import AttentionArgs, Mask, Tile
from backendmap.parallel.context.attention.kernel_choice import choose_kernels
from backendmap.parallel.context.seq_layout import (
    Ranges,
    local_ranges,
    num_tokens,
    with_local_offsets,
)

# Each rank's keys circulate in this many blocks, so that even with two ranks none holds all keys.
_ROUNDS = 2


def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs, members: Sequence[int]
) -> Tensor:
    """Collective over ``args.group``: attend to the keys of ``members``, this rank's ring."""
    rank = args.group.rank
    is_plain = not (args.masks or args.dropout or args.softcap) and args.sinks is None
    if len(members) == 1 and is_plain and q.numel():
        from_start = (range(q.shape[2]),), (range(k.shape[2]),)
        if not args.causal or (args.queries[rank], args.keys[rank]) == from_start:
            return functional.scaled_dot_product_attention(
                *(q, k, v, None, 0.0, args.causal),
                scale=args.scale,
                enable_gqa=q.shape[1] != k.shape[1],
            )
    return _RingAttention.apply(args, members, q, k, v, args.sinks, *(m.values for m in args.masks))


class _Ring:
    """The schedule of one ring. A block is some keys and then their values, in one flat tensor."""

    def __init__(
        self,
        args: AttentionArgs,
        members: Sequence[int],
        qkv: Sequence[Tensor],
        hidden_rows: masks.HiddenRows | None,
    ) -> None:
        q, k, v = qkv
        ring_rank = members.index(args.group.rank)
        self.args, self._hidden_rows = args, hidden_rows
        self.kernels = choose_kernels(args, q, k, v, has_hidden_rows=hidden_rows is not None)
        self.queries = args.queries[args.group.rank]
        self._shapes = k.shape, v.shape
        self._next = members[(ring_rank + 1) % len(members)]
        # The rank whose keys this rank holds at each step.
        self._owners = [members[ring_rank - step] for step in range(len(members))]

    def iter_rounds(self) -> Iterator[list[Ranges]]:
        """Yield, for each round, the positions of the keys that this rank holds at each step."""
        num_rounds = _ROUNDS if len(self._owners) > 1 else 1
        for index in range(num_rounds):
            # A slice of each range, so that every step is as balanced as the full sequence.
            slices = (
                [balanced_split(chunk, num_rounds)[index] for chunk in self.args.keys[owner]]
                for owner in self._owners
            )
            yield [tuple(filter(None, ranges)) for ranges in slices]

    def numel(self, ranges: Ranges) -> int:
        """Return the number of elements in the block for these positions."""
        return sum(
            prod(seq_collectives.replace_sizes(shape, {2: num_tokens(ranges)}))
            for shape in self._shapes
        )

    def unpack(self, block: Tensor, ranges: Ranges) -> list[Tensor]:
        """Return a block's keys and values, as views."""
        shapes = [
            seq_collectives.replace_sizes(shape, {2: num_tokens(ranges)}) for shape in self._shapes
        ]
        return list(map(Tensor.view, block.split(list(map(prod, shapes))), shapes))

    def pair_slices(
        self, own: Sequence[Tensor], block: Tensor, ranges: Ranges
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield slices of this rank's key and value tensors, each with its slice of a block."""
        for local, packed in zip(own, self.unpack(block, ranges), strict=True):
            for offset, chunk in with_local_offsets(
                local_ranges(ranges, self.args.keys[self._owners[0]])
            ):
                yield local.narrow(2, chunk.start, len(chunk)), packed.narrow(2, offset, len(chunk))

    def send_recv(self, block: Tensor, incoming: Ranges) -> Callable[[], Tensor]:
        """Collective: start to send a block on; return a function that waits for the next one."""
        source = self._owners[1]
        shapes = {source: [self.numel(incoming)]}
        transfer = collectives.AsyncAllToAll({self._next: block}, shapes, self.args.group)
        return lambda: transfer.wait()[source]

    def iter_blocks(self, k: Tensor, v: Tensor, steps: list[Ranges]) -> Iterator[Sequence[Tensor]]:
        """Collective: yield each step's keys and values, while the next step's are in flight."""
        if len(steps) == 1:
            yield k, v
            return
        block = k.new_empty(self.numel(steps[0]))
        for local_slice, block_slice in self.pair_slices((k, v), block, steps[0]):
            block_slice.copy_(local_slice)
        for ranges, incoming in pairwise(steps):
            wait = self.send_recv(block, incoming)
            yield self.unpack(block, ranges)
            block = wait()
        yield self.unpack(block, steps[-1])

    def iter_tiles(self, q: Tensor, keys: Ranges) -> Iterator[Tile]:
        if q.numel():
            yield from tiles.iter_tiles(
                self.args,
                self.queries,
                keys,
                self.kernels.max_tile_size,
                q.dtype,
                self._hidden_rows,
            )

    def seed_dropout(self, device: torch.device) -> AbstractContextManager[None]:
        """Have both passes draw the same numbers. They take the tiles in one order."""
        return rng.seeded(device, self.args.seed) if self.args.dropout else nullcontext()


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, args: AttentionArgs, members: Sequence[int], *inputs: Any) -> Tensor:
        q, k, v, sinks, *given = inputs
        ctx.hidden_rows = None
        # Beside a sink, a hidden row has no weight left for its keys.
        if args.masks and sinks is None and q.numel():
            queries = args.queries[args.group.rank]
            ctx.hidden_rows = masks.find_hidden_rows(args.masks[0], queries, args.causal)
        ring = _Ring(args, members, (q, k, v), ctx.hidden_rows)
        with ring.seed_dropout(q.device):
            out, lse = _ring_forward(ring, q, k, v)
        # Only autograd holds a dense mask: it raises if that is changed, and a checkpoint frees it.
        dense = [None if isinstance(mask, masks.LazyMask) else mask for mask in given]
        ctx.masks = [
            (mask.values if saved is None else None, mask.is_sharded, mask.values.requires_grad)
            for mask, saved in zip(args.masks, dense, strict=True)
        ]
        ctx.args, ctx.members = replace(args, masks=(), sinks=None), members
        ctx.save_for_backward(q, k, v, out, lse.masked_fill_(lse.isneginf(), 0), sinks, *dense)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        q, k, v, out, lse, sinks, *dense = ctx.saved_tensors
        restored = [
            Mask(lazy if saved is None else saved.detach().requires_grad_(learns), is_sharded)
            for (lazy, is_sharded, learns), saved in zip(ctx.masks, dense, strict=True)
        ]
        ring = _Ring(replace(ctx.args, masks=restored), ctx.members, (q, k, v), ctx.hidden_rows)
        with torch.autocast(q.device.type, enabled=False), ring.seed_dropout(q.device):
            grad_qkv, grad_masks = _ring_backward(ring, grad_out, (q, k, v, out, lse))
            grad_sinks = None if sinks is None else _sinks_backward(sinks, grad_out, out, lse)
        return None, None, *grad_qkv, grad_sinks, *grad_masks


def _sinks_backward(sinks: Tensor, grad_out: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    weights = (sinks.unsqueeze(1) - lse).exp_()
    return -(weights * (grad_out.to(lse.dtype) * out).sum(-1)).sum((0, 2))


def _ring_forward(ring: _Ring, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Collective: return the output and the log-sum-exp of each row."""
    args, kernels = ring.args, ring.kernels
    for mask, _ in args.masks if q.numel() else ():
        if isinstance(mask, masks.LazyMask):
            mask.classify(
                region[:2]
                for keys in chain.from_iterable(ring.iter_rounds())
                for region in tiles.iter_regions(args, ring.queries, keys, kernels.max_tile_size)
            )
    out = _zeros(q, v.shape[-1])
    lse = out.new_full(q.shape[:3], -torch.inf)
    if args.sinks is not None:
        lse.copy_(args.sinks.unsqueeze(1))
    for steps in ring.iter_rounds():
        for keys, (ks, vs) in zip(steps, ring.iter_blocks(k, v, steps), strict=True):
            for tile in ring.iter_tiles(q, keys):
                rows, columns, kernel = tile.rows, tile.columns, kernels.of(tile)
                tile_out, tile_lse = kernel.forward(q[rows], ks[columns], vs[columns], tile)
                running_lse = lse[rows]
                weight = (tile_lse - running_lse).sigmoid_().masked_fill_(tile_lse.isneginf(), 0)
                out[rows].lerp_(tile_out.to(out.dtype), weight.unsqueeze(-1))
                running_lse.copy_(torch.logaddexp(running_lse, tile_lse))
    return out.to(q.dtype), lse


def _ring_backward(ring: _Ring, grad_out: Tensor, saved: Sequence[Tensor]) -> Any:
    """Collective: each block's gradient follows it a step behind, and ends summed at its owner."""
    q, k, v, out, lse = saved
    grad_out = grad_out if grad_out.stride(-1) == 1 else grad_out.contiguous()
    grad_q, *grad_kv = (_zeros(each, each.shape[-1]) for each in (q, k, v))
    grad_masks = [
        grad_q.new_zeros(mask.shape) if mask.requires_grad else None for mask, _ in ring.args.masks
    ]

    def block_backward(keys: Ranges, ks: Tensor, vs: Tensor) -> Tensor:
        block = grad_q.new_zeros(ring.numel(keys))
        grad_k, grad_v = ring.unpack(block, keys)
        for tile in ring.iter_tiles(q, keys):
            rows, columns = tile.rows, tile.columns
            inputs = grad_out[rows], q[rows], ks[columns], vs[columns], out[rows], lse[rows]
            tile_grads = ring.kernels.of(tile).backward(inputs, tile)
            for total, grad in zip(
                (grad_q[rows], grad_k[columns], grad_v[columns]), tile_grads, strict=False
            ):
                total.add_(grad)
            for mask, grad_mask in zip(ring.args.masks, grad_masks, strict=True):
                if grad_mask is not None:
                    origin = tiles.mask_rows(mask, tile).start, tile.origin[1]
                    _add_window(grad_mask, tile_grads[3], origin)
        return block

    def accumulate_local(keys: Ranges, block: Tensor) -> None:
        for local_slice, grad in ring.pair_slices(grad_kv, block, keys):
            local_slice.add_(grad)

    pending_kv_grads = []
    for steps in ring.iter_rounds():
        wait_previous = None
        for step, (ks, vs) in enumerate(ring.iter_blocks(k, v, steps)):
            block = block_backward(steps[step], ks, vs)
            if not step:
                accumulate_local(steps[0], block)
            else:
                block = block if wait_previous is None else block.add_(wait_previous())
                wait_previous = ring.send_recv(block, steps[(step + 1) % len(steps)])
        if wait_previous is not None:
            pending_kv_grads.append((steps[0], wait_previous))
    for keys, wait in pending_kv_grads:
        accumulate_local(keys, wait())
    return (grad_q, *grad_kv), grad_masks


def _add_window(total: Tensor, grad: Tensor, origin: tuple[int, int]) -> None:
    for dim, start in enumerate(origin, 2):
        total = masks.narrow_mask(total, dim, range(start, start + grad.shape[dim]))
    total.add_(grad.sum_to_size(total.shape))


def _zeros(like: Tensor, width: int) -> Tensor:
    """Return zeros of at least float32, in the memory order of ``like``, to avoid a later copy."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    if like.stride(1) < like.stride(2):
        batch, heads, length, _ = like.shape
        shape, strides = (
            (batch, heads, length, width),
            (length * heads * width, width, heads * width, 1),
        )
        return like.new_empty_strided(shape, strides, dtype=dtype).zero_()
    return like.new_zeros(*like.shape[:3], width, dtype=dtype)
