"""Tiling of queries and keys, which skips the tiles that are fully masked."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import torch

from backendmap.parallel.balanced_split import balanced_split
from backendmap.parallel.context.attention import masks
from backendmap.parallel.context.attention.args import AttentionArgs, Tile
from backendmap.parallel.context.seq_layout import Ranges, num_tokens, with_local_offsets

_EVERY_HEAD = slice(None), slice(None)


def iter_regions(
    args: AttentionArgs, queries: Ranges, keys: Ranges, max_size: int | None
) -> Iterator[tuple[range, range, bool, tuple[int, int]]]:
    """Yield each tile's queries and keys, whether it is causal, and its local offsets."""
    if not args.causal and args.mask is None:
        queries, keys = (range(num_tokens(queries)),), (range(num_tokens(keys)),)
    for (row, rows), (column, columns) in product(
        _split_ranges(queries, max_size), _split_ranges(keys, max_size)
    ):
        regions = _below_diagonal(rows, columns) if args.causal else [(rows, columns, False)]
        for q_range, k_range, causal in regions:
            top, left = row + q_range.start - rows.start, column + k_range.start - columns.start
            yield q_range, k_range, causal, (top, left)


def iter_tiles(
    args: AttentionArgs, queries: Ranges, keys: Ranges, max_size: int | None, dtype: torch.dtype
) -> Iterator[Tile]:
    """Yield tiles of at most ``max_size`` queries and keys, with biases of ``dtype``."""
    for q_range, k_range, causal, (top, left) in iter_regions(args, queries, keys, max_size):
        bias = True if args.mask is None else masks.mask_window(args.mask, q_range, k_range)
        if bias is False:
            continue
        if causal and bias is not True:
            visible = torch.ones(
                len(q_range), len(q_range), dtype=torch.bool, device=bias.device
            ).tril_()
            bias, causal = _to_additive(bias, dtype).where(visible, -torch.inf), False
        yield Tile(
            (*_EVERY_HEAD, slice(top, top + len(q_range))),
            (*_EVERY_HEAD, slice(left, left + len(k_range))),
            (q_range.start, k_range.start),
            causal,
            None if bias is True else _to_additive(bias, dtype),
        )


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
