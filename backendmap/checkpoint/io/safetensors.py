"""Reading and writing the safetensors format.

The safetensors library writes only tensors that are all in memory at once, and does not expose
their byte offsets.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import torch

from backendmap.checkpoint.io.lazy_tensor import (
    ChunkedTensor,
    FileLocation,
    Shape,
    is_shape,
)
from backendmap.checkpoint.io.reader import FileReader, as_memoryview
from backendmap.core import config_files, parse_limit
from backendmap.core.errors import CheckpointError
from backendmap.distributed.process_group import as_bytes
from backendmap.layout.boxes import contiguous_strides

# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_ALIGNMENT = 64

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
# torch packs two of these into one element, along the last dimension.
_FLOAT4 = "F4"


class TensorEntry(NamedTuple):
    """A tensor to write. ``values`` is called only when its bytes are needed."""

    key: str
    dtype: torch.dtype
    shape: Shape
    values: Callable[[], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def stored_dtype_and_shape(dtype: torch.dtype, shape: Shape) -> tuple[torch.dtype, Shape]:
    """Return a tensor's dtype and shape in a file.

    A dtype that the format lacks is stored as its bytes, along one more dimension.
    """
    return (dtype, shape) if dtype in CODES else (torch.uint8, (*shape, dtype.itemsize))


def sort_by_alignment(entries: Iterable[TensorEntry]) -> list[TensorEntry]:
    """Put the entries with the widest dtypes first, so that each is aligned."""
    return sorted(entries, key=lambda entry: -entry.dtype.itemsize)


def build_header(
    entries: Iterable[TensorEntry], metadata: Mapping[str, str] | None = None
) -> bytes:
    """Return the header, with its length prefix, for entries in the given order."""
    table: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    start = 0
    for entry in entries:
        dtype, shape = stored_dtype_and_shape(entry.dtype, entry.shape)
        assert entry.key not in table, entry.key
        offsets = [start, start := start + entry.nbytes]
        table[entry.key] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def iter_tensor_bytes(entries: Iterable[TensorEntry]) -> Iterator[memoryview]:
    """Yield each tensor's bytes, which stay valid only until the next are requested."""
    for entry in entries:
        values = entry.values()
        assert (values.dtype, values.shape) == (entry.dtype, entry.shape), entry.key
        if not values.is_cpu or not values.is_contiguous() or values.is_conj() or values.is_neg():
            values = as_bytes(values).cpu()
        yield as_memoryview(values)
        del values


def iter_file_bytes(
    entries: Iterable[TensorEntry], metadata: Mapping[str, str] | None = None
) -> Iterator[bytes | memoryview]:
    """Yield the bytes of a complete file, with one tensor in memory at a time."""
    ordered = sort_by_alignment(entries)
    yield build_header(ordered, metadata)
    yield from iter_tensor_bytes(ordered)


def read_header_bytes(reader: FileReader, start: int = 0) -> bytearray:
    """Return a file's header, with its length prefix."""
    first = reader.read(start, 8)
    length = int.from_bytes(first, "little")
    if first == b"version ":
        raise reader.corrupt("it is a pointer of Git LFS, and `git lfs pull` fetches the data")
    if length > _MAX_HEADER_BYTES:
        raise reader.corrupt("it does not start as a safetensors file does")
    text = reader.read(start + 8, length)
    parse_limit.check_json(reader.path, text)
    return first + text


class Header(Mapping[str, ChunkedTensor]):
    """The tensors of a safetensors file, by key. A dtype and a shape are validated on access.

    With ``start``, the header is at that byte, after other contents.
    """

    def __init__(self, reader: FileReader, start: int = 0) -> None:
        self.reader, self.raw = reader, read_header_bytes(reader, start)
        self._data_start = start + len(self.raw)
        try:
            table = config_files.parse_json(self.raw[8:].decode())
        except (RecursionError, ValueError) as error:
            raise reader.corrupt(f"its header is not JSON ({error})") from None
        if not isinstance(table, dict):
            raise reader.corrupt("its header is not a JSON object")
        metadata = table.pop("__metadata__", None)
        self.metadata = metadata if isinstance(metadata, dict) else {}
        self._table = table
        self._check_offsets()

    def _offsets(self, key: str) -> tuple[int, int]:
        with suppress(KeyError, TypeError, ValueError):
            start, stop = self._table[key]["data_offsets"]
            if type(start) is type(stop) is int and 0 <= start <= stop:
                return start, stop
        raise self.reader.corrupt(f"its header does not say where {key!r:.200} is")

    def _check_offsets(self) -> None:
        """Raise unless each byte after the header is in exactly one tensor, as the format says."""
        end, last = 0, None
        for (start, stop), key in sorted((self._offsets(key), key) for key in self._table):
            if start < end:
                raise self.reader.corrupt(f"the bytes of {last!r:.200} and {key!r:.200} overlap")
            if start > end:
                raise self.reader.corrupt(f"the bytes before {key!r:.200} are in no tensor")
            end, last = stop, key
        if self._data_start + end > self.reader.size:
            raise self.reader.truncated(self._data_start + end)
        if self._data_start + end < self.reader.size:
            raise self.reader.corrupt("its last bytes are in no tensor")

    def locate(self, key: str) -> tuple[torch.dtype, Shape, int]:
        """Return a tensor's dtype and shape, and the offset of its first byte."""
        try:
            spec = self._table[key]
            code, shape, (start, stop) = spec["dtype"], spec["shape"], spec["data_offsets"]
            dtype = DTYPES.get(code)
        except (KeyError, TypeError, ValueError):
            raise self.reader.corrupt(f"its header does not describe {key!r:.200}") from None
        if code == _FLOAT4 and is_shape(shape) and shape and shape[-1] % 2 == 0:
            dtype, shape = torch.float4_e2m1fn_x2, [*shape[:-1], shape[-1] // 2]
        if dtype is None:
            raise CheckpointError(
                f"{self.reader.path} holds {key!r:.200} of shape {shape!r:.100} in the dtype "
                f"{code!r:.40}, which torch cannot represent. Save it in a wider dtype."
            )
        if not is_shape(shape) or stop - start != prod(shape) * dtype.itemsize:
            raise self.reader.corrupt(f"the shape of {key!r:.200} does not fit its bytes")
        return dtype, tuple(shape), self._data_start + start

    def __getitem__(self, key: str) -> ChunkedTensor:
        if key not in self._table:
            raise KeyError(key)
        dtype, shape, start = self.locate(key)
        return ChunkedTensor.from_location(
            dtype, shape, FileLocation(self.reader, start, contiguous_strides(shape))
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)
