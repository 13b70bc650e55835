"""Keeping what runs have seen, with one copy of equal values."""

from __future__ import annotations

from weakref import WeakValueDictionary

import torch
from xxhash import xxh3_128_digest

from backendmap.files.source import memory_of

_FEW_BYTES = 64 << 10


class Shelf:
    """Linears share their inputs, and all runs of a stand-in have most values in common."""

    def __init__(self) -> None:
        self._kept: WeakValueDictionary[object, torch.Tensor] = WeakValueDictionary()

    def keep(self, tensor: torch.Tensor) -> None:
        """Have a tensor that nobody will change give up its memory for that of an equal one."""
        is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
        if not (is_plain and tensor.nbytes > _FEW_BYTES and tensor.is_contiguous()):
            return
        # Each of these flags would go along with the memory.
        if not (tensor.is_conj() or tensor.is_neg() or tensor.is_inference()):
            key = tensor.shape, tensor.dtype, xxh3_128_digest(memory_of(tensor))
            if (first := self._kept.setdefault(key, tensor)) is not tensor:
                tensor.data = first.data
