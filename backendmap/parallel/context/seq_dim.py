"""Which dimension of a tensor holds this rank's tokens.

The tag is on the storage, and gives the number of bytes from one token to the next. So the
sequence dimension of any view, however it was made, follows from its strides.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from backendmap._compat.dispatch import has_storage
from backendmap.parallel.context.seq_layout import SeqLayout
from backendmap.parallel.context.state import GATHER_HINT, ContextParallelError

_TAG = "_backendmap_tokens"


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
    itemsize = tensor.element_size()
    start, extent = divmod(
        int(tensor.storage_offset()) * itemsize % (step * layout.local_length), step
    )
    token_dims = []
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        stride *= itemsize
        if size > 1 and stride % (step * layout.local_length):
            if stride * (size - 1) < step:
                extent += stride * (size - 1)
            else:
                token_dims.append((dim, size, stride))
    dim, size, stride = token_dims[0] if token_dims else (0, 1, step)
    count, rest = divmod(size * stride, step)
    if len(token_dims) > 1 or step % stride or rest or extent >= stride:
        raise ContextParallelError(
            f"it regroups the positions of a sharded sequence. {GATHER_HINT}"
        )
    has_all_tokens = not start and not count % layout.local_length
    view_layout = layout if has_all_tokens else layout.slice_local(start, start + count)
    if view_layout is None:
        raise ContextParallelError(
            "it picks or shifts positions of a sharded sequence, and those that a rank holds are "
            f"not contiguous. {GATHER_HINT}"
        )
    return SeqDim(dim, view_layout, step // stride) if view_layout.is_sharded else None
