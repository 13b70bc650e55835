"""Which dimension of a tensor holds this rank's tokens.

The tag is on the memory: a new token begins every so many bytes. So any view, however it was
made, says by its own strides where the tokens went.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from backendmap._compat.dispatch import has_storage
from backendmap.parallel.context.seq_layout import SeqLayout
from backendmap.parallel.context.state import GATHER_HINT, ContextParallelError

_TAG = "_backendmap_tokens"


class SeqDim(NamedTuple):
    """A dimension of tokens. It may be merged with others: each token is ``inner`` indices long."""

    dim: int
    tokens: SeqLayout
    inner: int = 1

    def is_alone(self, tensor: torch.Tensor) -> bool:
        return tensor.shape[self.dim] == self.tokens.local

    def whole_size(self, tensor: torch.Tensor) -> int:
        return tensor.shape[self.dim] // self.tokens.local * self.tokens.total


def set_seq_dim(tensor: torch.Tensor, axis: SeqDim) -> torch.Tensor:
    step = tensor.stride(axis.dim) * axis.inner * tensor.element_size()
    if step and tensor.numel():
        setattr(tensor.untyped_storage(), _TAG, (step, axis.tokens))
    return tensor


def is_tagged(tensor: torch.Tensor) -> tuple[int, SeqLayout] | None:
    return getattr(tensor.untyped_storage(), _TAG, None) if has_storage(tensor) else None


def read_seq_dim(tensor: torch.Tensor) -> SeqDim | None:
    """Return None for a tensor that all ranks hold alike. Raise for a view that cuts the tokens."""
    found = is_tagged(tensor)
    if found is None or not tensor.numel():
        return None
    step, tokens = found
    width = tensor.element_size()
    start, reach = divmod(int(tensor.storage_offset()) * width % (step * tokens.local), step)
    moving = []
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        stride *= width
        if size > 1 and stride % (step * tokens.local):
            if stride * (size - 1) < step:
                reach += stride * (size - 1)
            else:
                moving.append((dim, size, stride))
    dim, size, stride = moving[0] if moving else (0, 1, step)
    count, rest = divmod(size * stride, step)
    if len(moving) > 1 or step % stride or rest or reach >= stride:
        raise ContextParallelError(f"it regroups the positions of a split sequence. {GATHER_HINT}")
    is_all = not start and not count % tokens.local
    kept = tokens if is_all else tokens.sliced(start, start + count)
    if kept is None:
        raise ContextParallelError(
            "it picks or shifts positions of a split sequence, and those that a rank holds are "
            f"not in a row. {GATHER_HINT}"
        )
    return SeqDim(dim, kept, step // stride) if kept.is_split else None
