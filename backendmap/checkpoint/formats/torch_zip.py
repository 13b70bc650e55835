"""What ``torch.save`` writes, opened by torch's restricted unpickler and with no tensor read."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch

from backendmap.checkpoint import serialization
from backendmap.checkpoint.io.lazy_tensor import ChunkedTensor, FileLocation, storage_extent
from backendmap.checkpoint.io.reader import FileReader
from backendmap.core.errors import CheckpointError


class _Window(io.RawIOBase):
    def __init__(self, source: FileReader, start: int, length: int) -> None:
        self._source, self._start, self._length, self._at = source, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._length)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer).cast("B")[: max(0, self._length - self._at)]
        self._source.read_into(room, self._start + self._at)
        self._at += len(room)
        return len(room)


def load(source: FileReader, start: int, length: int) -> Any:
    """Return the value in a stretch of a file, with a ``Boxed`` for each tensor."""
    if start + length > source.size:
        raise source.truncated(start + length)
    if source.read(start, min(length, 4)) != b"PK\3\4":
        raise CheckpointError(
            f"{source.path} is not what torch.save has written since torch 1.6. It is corrupt, or "
            "must be loaded and saved again."
        )
    try:
        window: Any = _Window(source, start, length)
        value = torch.load(window, map_location="meta", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = str(error).partition("WeightsUnpickler error:")[2].split(". ")[0].strip()
        raise CheckpointError(
            f"{source.path} holds more than tensors and plain values ({cause:.200}), and such "
            "objects are never built. Save it again without them."
        ) from None
    except Exception as error:
        raise source.corrupt(
            f"torch cannot open it, so it may be truncated ({error!s:.120})"
        ) from None
    seen: dict[object, ChunkedTensor] = {}

    def located(tensor: torch.Tensor) -> ChunkedTensor:
        odd = tensor.layout != torch.strided or tensor.is_quantized or tensor.is_conj()
        odd = odd or tensor.is_neg() or hasattr(tensor, "__tensor_flatten__")
        first = None if odd else getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
        if first is None:
            raise CheckpointError(
                f"{source.path} holds a sparse, quantised, sharded or meta tensor. "
                "Save it again with ordinary ones."
            )
        shape, strides, width = tuple(tensor.shape), tensor.stride(), tensor.element_size()
        first += int(tensor.storage_offset()) * width
        if first + storage_extent(shape, strides) * width > length:
            raise source.corrupt("a tensor reaches past its end")
        made = ChunkedTensor.at(tensor.dtype, shape, FileLocation(source, start + first, strides))
        # Tied weights are the same view of one storage.
        return seen.setdefault((first, shape, strides, tensor.dtype), made) if all(shape) else made

    try:
        return serialization.map_leaves(value, torch.Tensor, located)
    except RecursionError:
        raise source.corrupt("its values are nested too deeply") from None
