"""Masks over the whole sequence, of which attention reads one window at a time."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from operator import eq
from typing import Any

import torch

from backendmap._compat.dispatch import disabled_torch_function, make_wrapper_subclass
from backendmap._compat.pytree import tree_map_only
from backendmap.parallel.context import seq_collectives, seq_dim
from backendmap.parallel.context.seq_layout import SeqLayout
from backendmap.parallel.context.state import ContextParallelError

Window = Callable[[range, range], torch.Tensor]


class LazyMask(torch.Tensor):
    """A boolean mask that takes no memory until something other than attention reads it.

    Attributes:
        uniform: the windows that are known to be all true or all false.
    """

    window: Window
    dense: list[torch.Tensor]
    uniform: dict[tuple[range, range], bool]

    __torch_function__ = disabled_torch_function

    @staticmethod
    def of(shape: tuple[int, ...], device: torch.device, window: Window) -> LazyMask:
        made = make_wrapper_subclass(LazyMask, shape, dtype=torch.bool, device=device)
        made.window, made.dense, made.uniform = window, [], {}
        return made

    def whole(self) -> torch.Tensor:
        if not self.dense:
            self.dense.append(self.window(*map(range, self.shape[2:])).contiguous())
        return self.dense[0]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Formula(shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        is_view = func is torch.ops.aten.view.default and tuple(args[1]) == first.shape
        if is_view or func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            twin = LazyMask.of(first.shape, first.device, first.window)
            twin.dense, twin.uniform = first.dense, first.uniform
            return twin
        args, kwargs = tree_map_only(LazyMask, LazyMask.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def narrow_mask(mask: torch.Tensor, dim: int, span: range) -> torch.Tensor:
    return mask if mask.shape[dim] == 1 else mask.narrow(dim, span.start, len(span))


def mask_window(mask: torch.Tensor, rows: range, columns: range) -> torch.Tensor | bool:
    """Return a part of the mask; True if it hides nothing there, and False if it hides all."""
    if isinstance(mask, LazyMask):
        if (rows, columns) in mask.uniform:
            return mask.uniform[rows, columns]
        part = mask.window(rows, columns)
    else:
        part = narrow_mask(narrow_mask(mask, 2, rows), 3, columns)
    if part.dtype != torch.bool:
        least, most = torch.stack(part.aminmax()).tolist()
        if most <= torch.finfo(part.dtype).min:
            return False
        return True if least == most == 0 and not mask.requires_grad else part
    seen = int(part.count_nonzero())
    if 0 < seen < part.numel():
        return part
    if isinstance(mask, LazyMask):
        mask.uniform[rows, columns] = bool(seen)
    return bool(seen)


def full_mask(mask: torch.Tensor, queries: SeqLayout, keys: SeqLayout) -> torch.Tensor:
    """Collective if the mask is split: return it for all queries and keys."""
    if isinstance(mask, LazyMask):
        if not mask.dense and mask.shape[2:] == (queries.total, keys.total):
            return mask
        mask = mask.whole()
    for dim in range(4):
        if not mask.stride(dim):
            mask = narrow_mask(mask, dim, range(1))
    axis = seq_dim.read_seq_dim(mask)
    if axis is not None:
        if axis.dim < 2 or not axis.is_alone(mask):
            raise ContextParallelError(
                "its mask is split along the batch or the heads. Have the cp_plan leave it whole, "
                "or split its queries or keys."
            )
        # What is not split may have this rank's length, so it cannot come from another.
        parts = mask.split(axis.tokens.lengths, axis.dim)
        wholes = (
            seq_collectives.gather_sequence(p, own) if (own := seq_dim.read_seq_dim(p)) else p
            for p in parts
        )
        mask = torch.cat(list(wholes), axis.dim)
    for dim, tokens in ((2, queries), (3, keys)):
        if mask.shape[dim] not in (1, tokens.total):
            known = axis.tokens if axis is not None and axis.dim == dim else None
            mask = _completed(mask, dim, tokens, known)
    return mask


def _completed(
    mask: torch.Tensor, dim: int, tokens: SeqLayout, known: SeqLayout | None
) -> torch.Tensor:
    """Lengthen a mask that joins the text's own with a constant one for this rank's image."""
    totals = [segment.length for segment in tokens.segments]
    readings = list(product(*map(dict.fromkeys, zip(totals, tokens.lengths, strict=True))))
    if known is not None and (own := tuple(s.length for s in known.segments)) in readings:
        readings = [own]
    found = []
    for lengths in readings:
        # A mask made wholly from this rank's length may be constant here, and not on the whole.
        is_partly_whole = mask.shape[2] == 1 and any(map(eq, lengths, totals))
        if sum(lengths) == mask.shape[dim] and is_partly_whole:
            parts = zip(mask.split(lengths, dim), totals, strict=True)
            stretched = [_stretched(part, dim, total) for part, total in parts]
            if all(part is not None for part in stretched):
                found.append(torch.cat(stretched, dim))  # type: ignore[arg-type]
    if not found or not all(torch.equal(found[0], other) for other in found[1:]):
        raise ContextParallelError(
            f"its mask covers {mask.shape[dim]} {'queries' if dim == 2 else 'keys'}, and the "
            f"sequence has {tokens.total}, of which this rank holds {tokens.local}. Make the mask "
            "before the cp_plan splits the sequence, or have the plan split it too."
        )
    return found[0]


def _stretched(part: torch.Tensor, dim: int, length: int) -> torch.Tensor | None:
    if part.shape[dim] == length:
        return part
    first = part.narrow(dim, 0, 1)
    return (
        first.expand(seq_collectives.replace_sizes(part.shape, {dim: length}))
        if (part == first).all()
        else None
    )
