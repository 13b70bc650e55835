"""The sizes that a sharded tensor reports.

A model's code reads the full length, so that every number that it computes is that of one process.
``operands`` translates the sizes and positions that it passes back. Hooks, and code outside the
model's call, read this rank's length. Call this module only with the ``__torch_function__`` of
``SeqShardedTensor`` disabled.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from types import FrameType
from typing import Any

import torch

from backendmap._compat import frames
from backendmap.parallel.context.seq_collectives import replace_sizes
from backendmap.parallel.context.seq_dim import SeqDim, read_seq_dim

SIZE_QUERIES = frozenset(
    (
        *(torch.Tensor.shape.__get__, torch.Tensor.size, torch.Tensor.__len__),  # type: ignore[attr-defined]
        *(torch.Tensor.numel, torch.Tensor.nelement, torch.numel),
    )
)
# The rest of torch, such as autograd, FSDP2 and the compiler, deals with a tensor's memory.
_MODEL_CODE = ("torch.nn.", "torch.functional", "torch.distributions", "torch.ao.")


class FullLength(int):
    """The full length in a shape, by which ``new_zeros`` knows a buffer for the tokens."""

    seq_dim: SeqDim
    local: int

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class LocalLength(int):
    """This rank's length in a hook. In an operation on a sharded tensor it stands for ``full``."""

    full: int

    def __rtruediv__(self, other: Any) -> Any:
        return other / self.full

    def __pow__(self, other: Any) -> Any:  # type: ignore[override]
        return self.full**other

    def __neg__(self) -> Any:
        return self * -1

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _local_length(local: int, full: int) -> LocalLength:
    length = LocalLength(local)
    length.full = full
    return length


def _arithmetic(name: str) -> Callable[[LocalLength, Any], Any]:
    method = getattr(int, f"__{name}__")

    def compute(self: LocalLength, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        return _local_length(method(self, other), method(self.full, getattr(other, "full", other)))

    return compute


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "floordiv"):
    setattr(LocalLength, f"__{_name}__", _arithmetic(_name))


def global_shape(tensor: torch.Tensor, seq_dim: SeqDim | None) -> list[int]:
    """Return the shape that a tensor has in one process."""
    sizes = {seq_dim.dim: seq_dim.global_size(tensor)} if seq_dim else {}
    return replace_sizes(tensor.shape, sizes)


def query_size(func: Any, args: Any, kwargs: dict[str, Any], frame: FrameType | None) -> Any:
    """Return the result of one of ``SIZE_QUERIES`` for the code that runs in ``frame``."""
    result, tensor = func(*args, **kwargs), args[0] if args else kwargs["input"]
    seq_dim = read_seq_dim(tensor)
    if seq_dim is None or not seq_dim.layout.cp_state.is_running:
        return result
    reader = next(frames.outer_frames(frame))
    module = reader.f_globals.get("__name__", "")
    if (call := seq_dim.layout.cp_state.call) and module == frames.VMAP_MODULE:
        call.has_vmapped = True
    is_shape, is_count = isinstance(result, torch.Size), func.__name__ in ("numel", "nelement")
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    if not (is_shape or is_count or dim % tensor.dim() == seq_dim.dim):
        return result
    if (module.startswith("torch.") and not module.startswith(_MODEL_CODE)) or (
        frames.is_in_pack_hook(reader)
    ):
        return result
    shape, local = global_shape(tensor, seq_dim), tensor.shape[seq_dim.dim]
    is_hook = frames.is_in_module_hook(reader)
    if is_count:
        return _local_length(result, prod(shape)) if is_hook else prod(shape)
    length: int
    if is_hook:
        length = _local_length(local, shape[seq_dim.dim])
    else:
        length = full = FullLength(shape[seq_dim.dim])
        full.seq_dim, full.local = seq_dim, local
    return torch.Size(replace_sizes(shape, {seq_dim.dim: length})) if is_shape else length
