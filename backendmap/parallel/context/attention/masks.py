"""Masks over the full sequence, of which attention reads one window at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from backendmap._compat.dispatch import disabled_torch_function, make_wrapper_subclass
from backendmap._compat.pytree import tree_map_only
from backendmap.parallel.context import seq_collectives
from backendmap.parallel.context.attention.args import Mask
from backendmap.parallel.context.op_rules import op_name
from backendmap.parallel.context.seq_dim import SeqDim, read_seq_dim
from backendmap.parallel.context.seq_layout import Ranges, SeqLayout, num_tokens
from backendmap.parallel.context.state import ContextParallelError

Window = Callable[[range, range], torch.Tensor]
# Whether a window is all true or all false; None if it may be neither.
Uniformity = Callable[[range, range], bool | None]

_HIDDEN = -1000


class HiddenRows(NamedTuple):
    """The rows that an additive mask hides entirely, by a finite number.

    Such a row still attends, and its log-sum-exp would drown in that number.

    Attributes:
        offsets: that number for each row of the mask, and zero for the others.
        flags: on the host, whether a row is hidden in any sequence or head.
    """

    offsets: torch.Tensor
    flags: list[bool]

    @staticmethod
    def find(highest: torch.Tensor) -> HiddenRows | None:
        """Find them from the maximum of each row, with one wait for the device."""
        is_hidden = highest.isfinite() & (highest < _HIDDEN)
        flags = is_hidden.any((0, 1, 3)).tolist()
        return HiddenRows(highest.where(is_hidden, 0), flags) if any(flags) else None

    def window(self, rows: range) -> torch.Tensor | None:
        """Return the offsets of some rows; None if all are zero."""
        has_any = any(self.flags[rows.start : rows.stop])
        return narrow_mask(self.offsets, 2, rows) if has_any else None


class LazyMask(torch.Tensor):
    """A mask that takes no memory until something other than attention reads it.

    It is boolean, or additive: zero for a visible key, and else the lowest number of its dtype.

    Attributes:
        window: computes the boolean mask for a range of queries and a range of keys.
        uniformity: tells that of a window on the host, if the mask's structure is known.
        dense: holds the materialized mask, if any. It is a list so that aliases share it.
        uniform: the uniformity of each window that has been classified.
        is_causal: whether it is known to be the causal mask and no more.
        hidden_rows: those of an additive mask. Without them, a row that sees no key gives zeros.
        cast_from: the additive mask that this one came from; it is true where that one hides.
    """

    window: Window
    uniformity: Uniformity | None
    dense: list[torch.Tensor]
    uniform: dict[tuple[range, range], bool | None]
    is_causal = False
    hidden_rows: HiddenRows | None = None
    cast_from: LazyMask | None = None

    __torch_function__ = disabled_torch_function

    @staticmethod
    def create(
        shape: tuple[int, ...],
        device: torch.device,
        window: Window,
        uniformity: Uniformity | None = None,
        dtype: torch.dtype = torch.bool,
    ) -> LazyMask:
        mask = make_wrapper_subclass(LazyMask, shape, dtype=dtype, device=device)
        mask.window, mask.uniformity, mask.dense, mask.uniform = window, uniformity, [], {}
        return mask

    def read(self, rows: range, columns: range) -> torch.Tensor:
        """Return a window in the mask's own dtype."""
        is_visible = self.window(rows, columns)
        if self.dtype == torch.bool:
            return is_visible
        zero = is_visible.new_zeros((), dtype=self.dtype)
        return zero.where(is_visible, torch.finfo(self.dtype).min)

    def read_rows(self, rows: Ranges) -> torch.Tensor:
        """Return the rows of some queries, with all keys."""
        return torch.cat([self.read(chunk, range(self.shape[3])) for chunk in rows], 2)

    def classify(self, windows: Iterable[tuple[range, range]]) -> None:
        """Record the uniformity of these windows, with at most one wait for the device."""
        new = [window for window in windows if window not in self.uniform]
        if self.uniformity is not None:
            self.uniform.update((window, self.uniformity(*window)) for window in new)
        elif new:
            values = (self.window(*window) for window in new)
            flags = torch.stack([flag for each in values for flag in (each.any(), each.all())])
            for window, (some, every) in zip(new, flags.view(-1, 2).tolist(), strict=True):
                self.uniform[window] = some if some == every else None

    def materialize(self) -> torch.Tensor:
        """Return the mask as a ``torch.Tensor``, which is computed once."""
        if not self.dense:
            self.dense.append(self.read(*map(range, self.shape[2:])).contiguous())
        return self.dense[0]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyMask(shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        aten, kwargs = torch.ops.aten, kwargs or {}
        is_view = func is aten.view.default and tuple(args[1]) == first.shape
        if is_view or func in (aten.detach.default, aten.alias.default):
            alias = LazyMask.create(first.shape, first.device, first.window, dtype=first.dtype)
            vars(alias).update(vars(first))
            return alias
        to_boolean = op_name(func) == "_to_copy" and kwargs == {"dtype": torch.bool}
        if to_boolean and first.is_floating_point() and not first.dense:
            cast = LazyMask.create(first.shape, first.device, lambda *at: ~first.window(*at))
            cast.cast_from = first
            return cast
        args, kwargs = tree_map_only(LazyMask, LazyMask.materialize, (args, kwargs))
        return func(*args, **kwargs)


def narrow_mask(mask: torch.Tensor, dim: int, chunk: range) -> torch.Tensor:
    """Narrow a mask along ``dim``, unless it broadcasts there."""
    return mask if mask.shape[dim] == 1 else mask.narrow(dim, chunk.start, len(chunk))


def dense_window(mask: torch.Tensor, rows: range, columns: range) -> torch.Tensor:
    """Return a window of the mask, whatever it holds."""
    if isinstance(mask, LazyMask):
        return mask.read(rows, columns)
    return narrow_mask(narrow_mask(mask, 2, rows), 3, columns)


def mask_window(mask: torch.Tensor, rows: range, columns: range) -> torch.Tensor | bool:
    """Return a window of the mask, or if known True where it hides nothing and False where all."""
    if isinstance(mask, LazyMask):
        uniform = mask.uniform.get((rows, columns))
        return mask.window(rows, columns) if uniform is None else uniform
    window = dense_window(mask, rows, columns)
    if not window.is_cpu:
        # Asking would wait for the device at each tile. torch's own attention skips none either.
        return window
    if window.dtype != torch.bool:
        low, high = torch.stack(window.aminmax()).tolist()
        if high <= torch.finfo(window.dtype).min:
            return False
        return True if low == high == 0 and not mask.requires_grad else window
    num_visible = int(window.count_nonzero())
    return window if 0 < num_visible < window.numel() else bool(num_visible)


def with_all_keys(mask: torch.Tensor, queries: SeqLayout, keys: SeqLayout) -> Mask:
    """Return a mask for all keys. Collective if it is sharded, but not as the queries are."""
    if isinstance(mask, LazyMask):
        if not mask.dense and mask.shape[2:] == (queries.global_length, keys.global_length):
            return Mask(mask)
        mask = mask.materialize()
    for dim in range(4):
        if not mask.stride(dim):
            mask = narrow_mask(mask, dim, range(1))
    seq_dim = read_seq_dim(mask)
    is_sharded = seq_dim == SeqDim(2, queries) and seq_dim.is_unmerged(mask)
    if seq_dim is not None and not is_sharded:
        if seq_dim.dim < 2 or not seq_dim.is_unmerged(mask):
            raise ContextParallelError(
                "its mask is sharded along the batch or the heads. Have the cp_plan leave it "
                "unsharded, or split its queries or keys."
            )
        mask = seq_collectives.gather_sequence(mask, seq_dim)
    for dim, layout in [(3, keys)] if is_sharded else [(2, queries), (3, keys)]:
        if mask.shape[dim] not in (1, layout.global_length):
            raise ContextParallelError(
                f"its mask covers {mask.shape[dim]} {'queries' if dim == 2 else 'keys'}, and the "
                f"sequence has {layout.global_length}, of which this rank holds "
                f"{layout.local_length}. Pass the mask of the full sequence."
            )
    return Mask(mask, is_sharded)


def find_hidden_rows(mask: Mask, queries: Ranges, causal: bool) -> HiddenRows | None:
    """Return the hidden rows of a mask, at least those of these queries."""
    values = mask.values
    if isinstance(values, LazyMask):
        return values.hidden_rows
    if not values.is_floating_point():
        return None
    rows = queries if mask.is_sharded else (range(max(chunk.stop for chunk in queries)),)
    count = num_tokens(rows)
    values = narrow_mask(values.detach(), 2, range(count))
    if not causal:
        return HiddenRows.find(values.amax(3, keepdim=True).expand(-1, -1, count, -1))
    last = seq_collectives.positions(rows, values.device).clamp_(max=values.shape[3] - 1)
    running = values.cummax(3).values.expand(-1, -1, count, -1)
    return HiddenRows.find(running.take_along_dim(last.view(1, 1, -1, 1), 3))
