"""Convolution along a sharded sequence, by a halo exchange. All tensors are local."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backendmap.parallel.context import seq_collectives
from backendmap.parallel.context.attention.sdpa import check_recomputable
from backendmap.parallel.context.seq_dim import SeqDim, read_seq_dim, set_seq_dim
from backendmap.parallel.context.seq_layout import Ranges, Segment, local_ranges, merge_ranges


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """Collective: return this rank's outputs; None unless there is one for each sharded token.

    The first outputs are sharded as the tokens are. Those after them, which a causal convolution
    cuts off, are replicated.
    """
    seq_dim = read_seq_dim(input)
    if seq_dim is None or seq_dim.dim != input.dim() - 1 or not seq_dim.is_unmerged(input):
        return None
    layout, span = seq_dim.layout, (weight.shape[-1] - 1) * _single(dilation)
    if isinstance(padding, str):
        before, after = {"same": (span // 2, span - span // 2), "valid": (0, 0)}[padding]
    else:
        before = after = _single(padding)
    sharded = [segment for segment in layout.segments if segment.is_sharded]
    extra = before + layout.global_length + after - span - sharded[0].length
    if not span or _single(stride) != 1 or len(sharded) > 1 or extra < 0 or read_seq_dim(weight):
        return None
    check_recomputable()
    outputs = layout.with_segments([sharded[0], Segment(extra, False)])
    windows = [
        [range(chunk.start - before, chunk.stop - before + span) for chunk in held]
        for held in outputs.held
    ]
    needed = [_cover(own, layout.global_length) for own in windows]
    tokens, rank = seq_collectives.fetch_tokens(input, seq_dim, needed), layout.cp_state.group.rank
    results = []
    for window in windows[rank]:
        (found,) = local_ranges((window,), needed[rank]) or (range(0),)
        zeros = min(max(-window.start, 0), len(window))
        pads = zeros, len(window) - len(found) - zeros
        padded = functional.pad(tokens[..., found.start : found.stop], pads)
        results.append(functional.conv1d(padded, weight, bias, 1, 0, dilation, groups))
    return set_seq_dim(torch.cat(results, -1), SeqDim(seq_dim.dim, outputs))


def _single(size: int | Sequence[int]) -> int:
    return size if isinstance(size, int) else size[0]


def _cover(windows: Sequence[range], length: int) -> Ranges:
    """Return each position of a sequence that is in one of some ascending windows."""
    found, stop = [], 0
    for window in windows:
        found.append(range(max(window.start, stop), min(window.stop, length)))
        stop = max(window.stop, 0)
    return merge_ranges(found)
