"""The zip format of ``torch.save``, opened by torch's restricted unpickler with no tensor read."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch

from backendmap._compat.dispatch import checkpoint_offset
from backendmap.checkpoint import serialization
from backendmap.checkpoint.io.lazy_tensor import ChunkedTensor, FileLocation, storage_extent
from backendmap.checkpoint.io.reader import FileReader
from backendmap.core.errors import CheckpointError


class _Window(io.RawIOBase):
    """A byte range of a file, as a file object."""

    def __init__(self, reader: FileReader, start: int, length: int) -> None:
        self._reader, self._start, self._length, self._position = reader, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._length - self._position)]
        self._reader.read_into(view, self._start + self._position)
        self._position += len(view)
        return len(view)


def load(reader: FileReader, start: int, length: int) -> Any:
    """Return the value in a byte range of a file, with a ``ChunkedTensor`` for each tensor."""
    if start + length > reader.size:
        raise reader.truncated(start + length)
    if reader.read(start, min(length, 4)) != b"PK\3\4":
        raise CheckpointError(
            f"{reader.path} is not what torch.save has written since torch 1.6. It is corrupt, or "
            "must be loaded and saved again."
        )
    try:
        window: Any = _Window(reader, start, length)
        value = torch.load(window, map_location="meta", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = str(error).partition("WeightsUnpickler error:")[2].split(". ")[0].strip()
        raise CheckpointError(
            f"{reader.path} holds more than tensors and built-in values ({cause:.200}), and such "
            "objects are never built. Save it again without them."
        ) from None
    except Exception as error:
        raise reader.corrupt(
            f"torch cannot open it, so it may be truncated ({error!s:.120})"
        ) from None
    seen: dict[object, ChunkedTensor] = {}

    def to_lazy_tensor(tensor: torch.Tensor) -> ChunkedTensor:
        is_unsupported = tensor.layout != torch.strided or tensor.is_quantized or tensor.is_conj()
        is_unsupported = is_unsupported or tensor.is_neg() or hasattr(tensor, "__tensor_flatten__")
        offset = None if is_unsupported else checkpoint_offset(tensor)
        if offset is None:
            raise CheckpointError(
                f"{reader.path} holds a sparse, quantised, sharded or meta tensor. "
                "Save it again with ordinary ones."
            )
        shape, strides, itemsize = tuple(tensor.shape), tensor.stride(), tensor.element_size()
        offset += int(tensor.storage_offset()) * itemsize
        if offset + storage_extent(shape, strides) * itemsize > length:
            raise reader.corrupt("a tensor reaches past its end")
        lazy = ChunkedTensor.from_location(
            tensor.dtype, shape, FileLocation(reader, start + offset, strides)
        )
        # Tied weights are the same view of one storage.
        return seen.setdefault((offset, shape, strides, tensor.dtype), lazy) if all(shape) else lazy

    try:
        return serialization.map_leaves(value, torch.Tensor, to_lazy_tensor)
    except RecursionError:
        raise reader.corrupt("its values are nested too deeply") from None
