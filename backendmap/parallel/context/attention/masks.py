"""Masks over the full sequence, of which attention reads one window at a time."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from operator import eq
from typing import Any

import torch

from backendmap._compat.dispatch import disabled_torch_function, make_wrapper_subclass
from backendmap._compat.pytree import tree_map_only
from backendmap.parallel.context import seq_collectives
from backendmap.parallel.context.seq_dim import read_seq_dim
from backendmap.parallel.context.seq_layout import SeqLayout
from backendmap.parallel.context.state import ContextParallelError

Window = Callable[[range, range], torch.Tensor]


class LazyMask(torch.Tensor):
    """A boolean mask that takes no memory until something other than attention reads it.

    Attributes:
        window: computes the mask for a range of queries and a range of keys.
        dense: holds the materialized mask, if any. It is a list so that aliases share it.
        uniform: the windows that are known to be all true or all false.
    """

    window: Window
    dense: list[torch.Tensor]
    uniform: dict[tuple[range, range], bool]

    __torch_function__ = disabled_torch_function

    @staticmethod
    def create(shape: tuple[int, ...], device: torch.device, window: Window) -> LazyMask:
        mask = make_wrapper_subclass(LazyMask, shape, dtype=torch.bool, device=device)
        mask.window, mask.dense, mask.uniform = window, [], {}
        return mask

    def materialize(self) -> torch.Tensor:
        """Return the mask as a ``torch.Tensor``, which is computed once."""
        if not self.dense:
            self.dense.append(self.window(*map(range, self.shape[2:])).contiguous())
        return self.dense[0]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyMask(shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        is_view = func is torch.ops.aten.view.default and tuple(args[1]) == first.shape
        if is_view or func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            alias = LazyMask.create(first.shape, first.device, first.window)
            alias.dense, alias.uniform = first.dense, first.uniform
            return alias
        args, kwargs = tree_map_only(LazyMask, LazyMask.materialize, (args, kwargs or {}))
        return func(*args, **kwargs)


def narrow_mask(mask: torch.Tensor, dim: int, chunk: range) -> torch.Tensor:
    """Narrow a mask along ``dim``, unless it broadcasts there."""
    return mask if mask.shape[dim] == 1 else mask.narrow(dim, chunk.start, len(chunk))


def mask_window(mask: torch.Tensor, rows: range, columns: range) -> torch.Tensor | bool:
    """Return a window of the mask; True if it hides nothing there, and False if it hides all."""
    if isinstance(mask, LazyMask):
        if (rows, columns) in mask.uniform:
            return mask.uniform[rows, columns]
        window = mask.window(rows, columns)
    else:
        window = narrow_mask(narrow_mask(mask, 2, rows), 3, columns)
    if window.dtype != torch.bool:
        low, high = torch.stack(window.aminmax()).tolist()
        if high <= torch.finfo(window.dtype).min:
            return False
        return True if low == high == 0 and not mask.requires_grad else window
    num_visible = int(window.count_nonzero())
    if 0 < num_visible < window.numel():
        return window
    if isinstance(mask, LazyMask):
        mask.uniform[rows, columns] = bool(num_visible)
    return bool(num_visible)


def full_mask(mask: torch.Tensor, queries: SeqLayout, keys: SeqLayout) -> torch.Tensor:
    """Collective if the mask is sharded: return it for all queries and keys."""
    if isinstance(mask, LazyMask):
        if not mask.dense and mask.shape[2:] == (queries.global_length, keys.global_length):
            return mask
        mask = mask.materialize()
    for dim in range(4):
        if not mask.stride(dim):
            mask = narrow_mask(mask, dim, range(1))
    seq_dim = read_seq_dim(mask)
    if seq_dim is not None:
        if seq_dim.dim < 2 or not seq_dim.is_unmerged(mask):
            raise ContextParallelError(
                "its mask is sharded along the batch or the heads. Have the cp_plan leave it "
                "unsharded, or split its queries or keys."
            )
        # An unsharded segment may have this rank's length, so it cannot come from another rank.
        segments = mask.split(seq_dim.layout.local_lengths, seq_dim.dim)
        full_segments = (
            seq_collectives.gather_sequence(p, own) if (own := read_seq_dim(p)) else p
            for p in segments
        )
        mask = torch.cat(list(full_segments), seq_dim.dim)
    for dim, layout in ((2, queries), (3, keys)):
        if mask.shape[dim] not in (1, layout.global_length):
            known = seq_dim.layout if seq_dim is not None and seq_dim.dim == dim else None
            mask = _extend_mask(mask, dim, layout, known)
    return mask


def _extend_mask(
    mask: torch.Tensor, dim: int, layout: SeqLayout, known: SeqLayout | None
) -> torch.Tensor:
    """Extend a mask that concatenates the text's own with a constant one for the local image."""
    global_lengths = [segment.length for segment in layout.segments]
    candidates = list(
        product(*map(dict.fromkeys, zip(global_lengths, layout.local_lengths, strict=True)))
    )
    if known is not None and (own := tuple(s.length for s in known.segments)) in candidates:
        candidates = [own]
    extended = []
    for lengths in candidates:
        # A mask made only from the local length may be constant here, and not on the full sequence.
        has_full_segment = mask.shape[2] == 1 and any(map(eq, lengths, global_lengths))
        if sum(lengths) == mask.shape[dim] and has_full_segment:
            segments = zip(mask.split(lengths, dim), global_lengths, strict=True)
            expanded = [
                _expand_if_constant(segment, dim, global_length)
                for segment, global_length in segments
            ]
            if all(segment is not None for segment in expanded):
                extended.append(torch.cat(expanded, dim))  # type: ignore[arg-type]
    if not extended or not all(torch.equal(extended[0], other) for other in extended[1:]):
        raise ContextParallelError(
            f"its mask covers {mask.shape[dim]} {'queries' if dim == 2 else 'keys'}, and the "
            f"sequence has {layout.global_length}, of which this rank holds {layout.local_length}. "
            "Make the mask before the cp_plan splits the sequence, or have the plan split it too."
        )
    return extended[0]


def _expand_if_constant(segment: torch.Tensor, dim: int, length: int) -> torch.Tensor | None:
    if segment.shape[dim] == length:
        return segment
    first = segment.narrow(dim, 0, 1)
    return (
        first.expand(seq_collectives.replace_sizes(segment.shape, {dim: length}))
        if (segment == first).all()
        else None
    )
