"""Which dimension of a tensor holds this rank's tokens.

The tag is on the storage, and gives the number of bytes from one token to the next. So the
sequence dimension of any view, however it was made, follows from its strides.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch

from backendmap._compat.dispatch import has_storage
from backendmap.parallel.context.seq_layout import SeqLayout
from backendmap.parallel.context.state import GATHER_HINT, ContextParallelError

_TAG = "_backendmap_tokens"

REGROUPS_ERROR = f"it regroups the positions of a sharded sequence. {GATHER_HINT}"
PICKS_ERROR = (
    "it picks or shifts positions of a sharded sequence by number, and those that a rank holds are "
    f"not contiguous. {GATHER_HINT}"
)


class SeqDim(NamedTuple):
    """The sharded sequence dimension of a tensor.

    It may be flattened together with other dimensions: each token is ``inner`` indices long.
    """

    dim: int
    layout: SeqLayout
    inner: int = 1

    def is_unmerged(self, tensor: torch.Tensor) -> bool:
        """Whether the dimension holds only tokens, with no other dimension flattened in."""
        return tensor.shape[self.dim] == self.layout.local_length

    def global_size(self, tensor: torch.Tensor) -> int:
        """Return the size that the dimension has in the full tensor."""
        return tensor.shape[self.dim] // self.layout.local_length * self.layout.global_length


def set_seq_dim(tensor: torch.Tensor, seq_dim: SeqDim) -> torch.Tensor:
    """Tag the tensor's storage with its sequence dimension, and return the tensor."""
    step = tensor.stride(seq_dim.dim) * seq_dim.inner * tensor.element_size()
    if step and tensor.numel():
        setattr(tensor.untyped_storage(), _TAG, (step, seq_dim.layout))
    return tensor


def get_tag(tensor: torch.Tensor) -> tuple[int, SeqLayout] | None:
    """Return the storage's tag, which is the bytes per token and the layout, or None."""
    return getattr(tensor.untyped_storage(), _TAG, None) if has_storage(tensor) else None


def read_seq_dim(tensor: torch.Tensor) -> SeqDim | None:
    """Return the sharded sequence dimension of a tensor; None if the tensor is replicated.

    Raises:
        ContextParallelError: the tensor is a view that regroups or slices the sharded tokens.
    """
    tag = get_tag(tensor)
    if tag is None or not tensor.numel():
        return None
    step, layout = tag
    strides, offset, itemsize = tensor.stride(), int(tensor.storage_offset()), tensor.element_size()
    dim, inner, part = _locate_tokens(
        step, layout.local_length, tensor.shape, strides, offset, itemsize
    )
    view_layout = layout.slice_local(*part) if part else layout
    if view_layout is None:
        raise ContextParallelError(PICKS_ERROR)
    return SeqDim(dim, view_layout, inner) if view_layout.is_sharded else None


@lru_cache(maxsize=1024)
def _locate_tokens(
    step: int, length: int, shape: torch.Size, strides: tuple[int, ...], offset: int, itemsize: int
) -> tuple[int, int, tuple[int, int] | None]:
    """Return a view's ``SeqDim.dim`` and ``.inner``, and its tokens' bounds if it lacks some."""
    start, extent = divmod(offset * itemsize % (step * length), step)
    token_dims = []
    for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        stride *= itemsize
        if size > 1 and stride % (step * length):
            if stride * (size - 1) < step:
                extent += stride * (size - 1)
            else:
                token_dims.append((dim, size, stride))
    dim, size, stride = token_dims[0] if token_dims else (0, 1, step)
    count, rest = divmod(size * stride, step)
    if len(token_dims) > 1 or step % stride or rest or extent >= stride:
        raise ContextParallelError(REGROUPS_ERROR)
    return dim, step // stride, (start, start + count) if start or count % length else None
