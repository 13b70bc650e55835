"""The safetensors files of torch's distributed checkpoint, each with a shard of many tensors."""

from __future__ import annotations

import re
from collections.abc import Iterable

from backendmap.checkpoint.io.lazy_tensor import ChunkedTensor, ChunkIndex, LazyTensor, is_shape
from backendmap.checkpoint.io.reader import RESTORE, FileReader
from backendmap.checkpoint.io.safetensors import Header
from backendmap.core import config_files
from backendmap.core.errors import CheckpointError
from backendmap.core.paths import AnyPath
from backendmap.layout import LayoutError, ShardMetadata, validate_shards
from backendmap.layout.boxes import Box

# As HuggingFaceStorageWriter names them with save_distributed=True.
RANK_FILE = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")

_OFFSETS = "DCP_SHARDING_INFO"


def open_header(path: AnyPath) -> Header:
    """Open a safetensors file that HuggingFaceStorageWriter may have written."""
    reader = FileReader(path)
    if reader.read(0, min(reader.size, 4)) == b"PK\3\4":
        raise CheckpointError(
            f"{path} starts with the output of torch.save, and is no safetensors file. "
            "HuggingFaceStorageWriter writes such a file if the state dict has other values than "
            "tensors. Save only tensors with it."
        )
    return Header(reader)


def has_shards(header: Header) -> bool:
    return _OFFSETS in header.metadata


def read_boxes(header: Header) -> dict[str, Box]:
    """Return the part of its full tensor that each tensor of a file is."""
    try:
        table = config_files.parse_json(header.metadata[_OFFSETS])
        offsets = {key: table[key]["saved_offsets"] for key in header}
    except (KeyError, RecursionError, TypeError, ValueError):
        raise header.reader.corrupt(f"its {_OFFSETS} does not place each tensor") from None
    boxes = {}
    for key, start in offsets.items():
        shape = header[key].shape
        if not is_shape(start) or len(start) != len(shape):
            raise header.reader.corrupt(f"its {_OFFSETS} does not place {key!r:.200}")
        boxes[key] = Box(tuple(start), shape)
    return boxes


def join_shards(folder: AnyPath, headers: Iterable[Header]) -> dict[str, LazyTensor]:
    """Return the full tensors. No file has their shapes, so each ends where its last shard does."""
    shards: dict[str, list[tuple[Box, ChunkedTensor]]] = {}
    for header in headers:
        for key, box in read_boxes(header).items():
            shards.setdefault(key, []).append((box, header[key]))
    return {key: _join(folder, key, own) for key, own in shards.items()}


def _join(folder: AnyPath, key: str, shards: list[tuple[Box, ChunkedTensor]]) -> ChunkedTensor:
    shards = [shard for shard in shards if all(shard[0].sizes)] or shards[:1]
    boxes = [box for box, _ in shards]
    ends = ([at + size for at, size in zip(*box, strict=True)] for box in boxes)
    shape = tuple(map(max, zip(*ends, strict=False)))
    try:
        if len({tensor.dtype for _, tensor in shards}) > 1 or not is_shape(shape):
            raise LayoutError("They differ in dtype, or are too large.")
        validate_shards([ShardMetadata(*box) for box in boxes], shape)
    except LayoutError as error:
        raise CheckpointError(
            f"The shards of {key!r:.200} in {folder} are not one tensor. {error} A rank's file is "
            f"missing or of an earlier save, or save_distributed=True was left out. {RESTORE}"
        ) from None
    dtype = shards[0][1].dtype
    return ChunkedTensor(dtype, shape, ChunkIndex(boxes), lambda n: shards[n][1].locate(0))
