"""Masks over the full sequence, of which attention reads one window at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from backendmap._compat.dispatch import disabled_torch_function, make_wrapper_subclass
from backendmap._compat.pytree import tree_map_only
from backendmap.parallel.context import seq_collectives
from backendmap.parallel.context.seq_dim import read_seq_dim
from backendmap.parallel.context.seq_layout import SeqLayout
from backendmap.parallel.context.state import ContextParallelError

Window = Callable[[range, range], torch.Tensor]
# Whether a window is all true or all false; None if it may be neither.
Uniformity = Callable[[range, range], bool | None]

_HIDDEN = -1000


class LazyMask(torch.Tensor):
    """A boolean mask that takes no memory until something other than attention reads it.

    Attributes:
        window: computes the mask for a range of queries and a range of keys.
        uniformity: tells that of a window on the host, if the mask's structure is known.
        dense: holds the materialized mask, if any. It is a list so that aliases share it.
        uniform: the uniformity of each window that has been classified.
    """

    window: Window
    uniformity: Uniformity | None
    dense: list[torch.Tensor]
    uniform: dict[tuple[range, range], bool | None]

    __torch_function__ = disabled_torch_function

    @staticmethod
    def create(
        shape: tuple[int, ...],
        device: torch.device,
        window: Window,
        uniformity: Uniformity | None = None,
    ) -> LazyMask:
        mask = make_wrapper_subclass(LazyMask, shape, dtype=torch.bool, device=device)
        mask.window, mask.uniformity, mask.dense, mask.uniform = window, uniformity, [], {}
        return mask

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
            self.dense.append(self.window(*map(range, self.shape[2:])).contiguous())
        return self.dense[0]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyMask(shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        is_view = func is torch.ops.aten.view.default and tuple(args[1]) == first.shape
        if is_view or func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            alias = LazyMask.create(first.shape, first.device, first.window, first.uniformity)
            alias.dense, alias.uniform = first.dense, first.uniform
            return alias
        args, kwargs = tree_map_only(LazyMask, LazyMask.materialize, (args, kwargs or {}))
        return func(*args, **kwargs)


def narrow_mask(mask: torch.Tensor, dim: int, chunk: range) -> torch.Tensor:
    """Narrow a mask along ``dim``, unless it broadcasts there."""
    return mask if mask.shape[dim] == 1 else mask.narrow(dim, chunk.start, len(chunk))


def mask_window(mask: torch.Tensor, rows: range, columns: range) -> torch.Tensor | bool:
    """Return a window of the mask, or if known True where it hides nothing and False where all."""
    if isinstance(mask, LazyMask):
        uniform = mask.uniform.get((rows, columns))
        return mask.window(rows, columns) if uniform is None else uniform
    window = narrow_mask(narrow_mask(mask, 2, rows), 3, columns)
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
        mask = seq_collectives.gather_sequence(mask, seq_dim)
    for dim, layout in ((2, queries), (3, keys)):
        if mask.shape[dim] not in (1, layout.global_length):
            raise ContextParallelError(
                f"its mask covers {mask.shape[dim]} {'queries' if dim == 2 else 'keys'}, and the "
                f"sequence has {layout.global_length}, of which this rank holds "
                f"{layout.local_length}. Pass the mask of the full sequence."
            )
    return mask


def hidden_row_offsets(mask: torch.Tensor, queries: int, causal: bool) -> torch.Tensor | None:
    """Return the finite number by which an additive mask hides each entire row, or else zero.

    None if it hides no row so. Such a row still attends, and its log-sum-exp would drown.
    """
    if not mask.is_floating_point():
        return None
    if causal:
        last = torch.arange(queries, device=mask.device).clamp_(max=mask.shape[3] - 1)
        running = mask.detach().cummax(3).values.expand(-1, -1, queries, -1)
        highest = running.take_along_dim(last.view(1, 1, -1, 1), 3)
    else:
        highest = mask.detach().amax(3, keepdim=True)
    is_hidden = highest.isfinite() & (highest < _HIDDEN)
    return highest.where(is_hidden, 0) if is_hidden.any() else None
