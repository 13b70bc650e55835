"""Tiling of queries and keys, which skips the tiles that are fully masked."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import product

import torch

from backendmap.parallel.balanced_split import balanced_split
from backendmap.parallel.context.attention import masks
from backendmap.parallel.context.attention.args import AttentionArgs, Mask, Tile
from backendmap.parallel.context.seq_layout import Ranges, num_tokens, with_local_offsets

_EVERY_HEAD = slice(None), slice(None)


def iter_regions(
    args: AttentionArgs, queries: Ranges, keys: Ranges, max_size: int | None
) -> Iterator[tuple[range, range, bool, tuple[int, int]]]:
    """Yield each tile's queries and keys, whether it is causal, and its local offsets."""
    if not args.causal and not args.masks:
        queries, keys = (range(num_tokens(queries)),), (range(num_tokens(keys)),)
    for (row, rows), (column, columns) in product(
        _split_ranges(queries, max_size), _split_ranges(keys, max_size)
    ):
        regions = _below_diagonal(rows, columns) if args.causal else [(rows, columns, False)]
        for q_range, k_range, causal in regions:
            top, left = row + q_range.start - rows.start, column + k_range.start - columns.start
            yield q_range, k_range, causal, (top, left)


def iter_tiles(
    args: AttentionArgs,
    queries: Ranges,
    keys: Ranges,
    max_size: int | None,
    dtype: torch.dtype,
    hidden_rows: masks.HiddenRows | None,
) -> Iterator[Tile]:
    """Yield tiles of at most ``max_size`` queries and keys, with biases of ``dtype``."""
    for q_range, k_range, causal, (top, left) in iter_regions(args, queries, keys, max_size):
        tile = Tile(
            (*_EVERY_HEAD, slice(top, top + len(q_range))),
            (*_EVERY_HEAD, slice(left, left + len(k_range))),
            (q_range.start, k_range.start),
            causal,
        )
        offsets = hidden_rows.window(mask_rows(args.masks[0], tile)) if hidden_rows else None
        read = masks.mask_window if offsets is None else masks.dense_window
        windows = [read(mask.values, mask_rows(mask, tile), k_range) for mask in args.masks]
        if any(window is False for window in windows):
            continue
        biases = [_to_additive(each, dtype) for each in windows if not isinstance(each, bool)]
        yield _with_bias(tile, reduce(torch.add, biases), offsets) if biases else tile


def mask_rows(mask: Mask, tile: Tile) -> range:
    """Return the rows of a mask that belong to a tile's queries."""
    local = tile.rows[2]
    start = local.start if mask.is_sharded else tile.origin[0]
    return range(start, start + local.stop - local.start)


def _with_bias(tile: Tile, bias: torch.Tensor, offsets: torch.Tensor | None) -> Tile:
    if offsets is not None:
        eps = torch.finfo(torch.promote_types(bias.dtype, torch.float32)).eps
        bias, tile = bias - offsets, tile._replace(drowned=offsets.to(bias.dtype) * eps < -64)
    if tile.causal:
        size = tile.rows[2].stop - tile.rows[2].start
        visible = torch.ones(size, size, dtype=torch.bool, device=bias.device).tril_()
        bias = bias.where(visible, -torch.inf)
    return tile._replace(causal=False, bias=bias)


def _split_ranges(ranges: Ranges, max_size: int | None) -> list[tuple[int, range]]:
    slices = (
        positions
        for chunk in ranges
        if chunk
        for positions in balanced_split(chunk, -(-len(chunk) // max_size) if max_size else 1)
    )
    return list(with_local_offsets(slices))


def _below_diagonal(rows: range, columns: range) -> list[tuple[range, range, bool]]:
    """Return the keys before all queries, the square on the diagonal, and what lies under it."""
    square = range(max(rows.start, columns.start), min(rows.stop, columns.stop))
    regions = [
        (rows, range(columns.start, min(columns.stop, rows.start)), False),
        (square, square, True),
        (range(square.stop, rows.stop), square, False),
    ]
    return [region for region in regions if region[0] and region[1]]


def _to_additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if mask.dtype != torch.bool:
        return mask.to(torch.promote_types(mask.dtype, dtype))
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(~mask, -torch.inf)
