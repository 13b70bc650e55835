"""The zip format of ``torch.save``, opened by torch's restricted unpickler with no tensor read."""

from __future__ import annotations

import io
import pickle
import struct
import zipfile
from typing import Any

import torch

from backendmap._compat.dispatch import checkpoint_offset
from backendmap.checkpoint import serialization
from backendmap.checkpoint.formats import pickle_limits
from backendmap.checkpoint.io.lazy_tensor import (
    ChunkedTensor,
    FileLocation,
    is_shape,
)
from backendmap.checkpoint.io.reader import FileReader
from backendmap.core.errors import CheckpointError
from backendmap.layout.boxes import storage_extent

# A zip entry's header ends in the lengths of its name and of its padding, which the data follows.
_LOCAL_HEADER = struct.Struct("<26xHH")
_MAX_EXPANDED_BYTES = 256 << 20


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
        with pickle_limits.limit_memory(reader.path):
            records = _read_records(reader, window)
        pickles = [place for name, place in records.items() if name.endswith("/data.pkl")]
        size = sum(pickle_limits.read_pickle(reader, start + at, n)[1] for at, n in pickles)
        window.seek(0)
        with pickle_limits.limit_memory(reader.path, size):
            value = torch.load(window, map_location="meta", weights_only=True)
    except CheckpointError:
        raise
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
    record_sizes = dict(records.values())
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
        skipped = int(tensor.storage_offset()) * itemsize
        end = skipped + storage_extent(shape, strides) * itemsize
        # torch computes the offset, as if no other program had packed the archive again.
        if all(shape) and end > min(record_sizes.get(offset, 0), length - offset):
            raise reader.corrupt("a tensor's data is cut short, or not where torch.save puts it")
        if not is_shape(shape) or tensor.nbytes > max(length, _MAX_EXPANDED_BYTES):
            raise CheckpointError(
                f"{reader.path} holds a tensor of shape {shape!s:.100}, which has too many "
                "dimensions or is expanded far beyond its data. Save it again with .clone()."
            )
        offset += skipped
        lazy = ChunkedTensor.from_location(
            tensor.dtype, shape, FileLocation(reader, start + offset, strides)
        )
        # Tied weights are the same view of one storage.
        return seen.setdefault((offset, shape, strides, tensor.dtype), lazy) if all(shape) else lazy

    return serialization.map_leaves(value, torch.Tensor, to_lazy_tensor)


def _read_records(reader: FileReader, window: Any) -> dict[str, tuple[int, int]]:
    """Return the offset and size of each file in the archive, by name."""
    records = {}
    with zipfile.ZipFile(window) as archive:
        for info in archive.infolist():
            if info.compress_type != zipfile.ZIP_STORED:
                raise CheckpointError(
                    f"{reader.path} is compressed, which torch.save does not do. Load it with "
                    "torch, and save it again."
                )
            window.seek(info.header_offset)
            lengths = _LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))
            offset = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
            records[info.filename] = offset, info.file_size
    return records
