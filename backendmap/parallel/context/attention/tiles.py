"""Cutting some queries and some keys into the tiles that have anything to compute."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import torch

from backendmap.parallel.balanced_split import balanced_split
from backendmap.parallel.context.attention import masks
from backendmap.parallel.context.attention.args import AttentionArgs, Tile
from backendmap.parallel.context.seq_layout import Spans, num_tokens, with_local_offsets

_EVERY_HEAD = slice(None), slice(None)


def iter_tiles(
    task: AttentionArgs, queries: Spans, keys: Spans, side: int | None, dtype: torch.dtype
) -> Iterator[Tile]:
    """Yield tiles of at most ``side`` queries and keys, with biases of ``dtype``."""
    if not task.causal and task.mask is None:
        queries, keys = (range(num_tokens(queries)),), (range(num_tokens(keys)),)
    for (row, rows), (column, columns) in product(_cut(queries, side), _cut(keys, side)):
        regions = _below_diagonal(rows, columns) if task.causal else [(rows, columns, False)]
        for down, across, causal in regions:
            bias = True if task.mask is None else masks.mask_window(task.mask, down, across)
            if bias is False:
                continue
            if causal and bias is not True:
                seen = torch.ones(
                    len(down), len(down), dtype=torch.bool, device=bias.device
                ).tril_()
                bias, causal = _additive(bias, dtype).where(seen, -torch.inf), False
            top, left = row + down.start - rows.start, column + across.start - columns.start
            yield Tile(
                (*_EVERY_HEAD, slice(top, top + len(down))),
                (*_EVERY_HEAD, slice(left, left + len(across))),
                (down.start, across.start),
                causal,
                None if bias is True else _additive(bias, dtype),
            )


def _cut(spans: Spans, side: int | None) -> list[tuple[int, range]]:
    parts = (
        part
        for span in spans
        if span
        for part in balanced_split(span, -(-len(span) // side) if side else 1)
    )
    return list(with_local_offsets(parts))


def _below_diagonal(rows: range, columns: range) -> list[tuple[range, range, bool]]:
    """Return the keys before all queries, the square on the diagonal, and what lies under it."""
    square = range(max(rows.start, columns.start), min(rows.stop, columns.stop))
    regions = [
        (rows, range(columns.start, min(columns.stop, rows.start)), False),
        (square, square, True),
        (range(square.stop, rows.stop), square, False),
    ]
    return [region for region in regions if region[0] and region[1]]


def _additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if mask.dtype != torch.bool:
        return mask.to(torch.promote_types(mask.dtype, dtype))
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(~mask, -torch.inf)
