"""The format of torch.distributed.checkpoint. Its own reader would unpickle anything."""

from __future__ import annotations

import io
import pickle
import warnings
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from backendmap.checkpoint import serialization
from backendmap.checkpoint.formats import nested_dict, pickle_limits, torch_zip
from backendmap.checkpoint.io.lazy_tensor import (
    ChunkedTensor,
    ChunkIndex,
    FileLocation,
    LazyTensor,
    is_shape,
)
from backendmap.checkpoint.io.reader import FileReader, safe_sibling
from backendmap.checkpoint.state import Checkpoint
from backendmap.core.errors import CheckpointError
from backendmap.layout import ShardMetadata, validate_shards
from backendmap.layout.boxes import Box

FORMAT = "dcp"
TITLE = "a distributed checkpoint of torch"

_METADATA = ".metadata"


class _Stub:
    """Replaces each class that the metadata names. It only records its pickled state."""

    def __init__(self, *args: Any) -> None:
        self.state: Any = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch", "Size"):
            return tuple
        return _Stub


def is_checkpoint(path: Path) -> bool:
    return (path / _METADATA).is_file()


def read(path: Path, key: str | None) -> Checkpoint[LazyTensor]:
    """Open a checkpoint without running its pickles. ``key`` selects the model's state dict."""
    reader = FileReader(path / _METADATA)
    try:
        data, size = pickle_limits.read_pickle(reader, 0, reader.size)
        with pickle_limits.limit_memory(reader.path, size):
            metadata = _Unpickler(io.BytesIO(data)).load().state
        leaves = _read_leaves(reader, metadata)
        paths = metadata.get("planner_data") or {}
        nested = nested_dict.unflatten({tuple(paths.get(k, (k,))): v for k, v in leaves.items()})
        return nested_dict.from_state_dict(path, FORMAT, nested, key)
    except CheckpointError:
        raise
    except Exception as error:
        raise reader.corrupt(f"{type(error).__name__}: {error!s:.200}") from None


def _read_leaves(metadata_file: FileReader, metadata: dict[str, Any]) -> dict[str, Any]:
    open_reader = cache(lambda name: FileReader(safe_sibling(metadata_file.path, name)))
    locations = {}
    for index, info in metadata["storage_data"].items():
        offsets = index.state.get("offset")
        reader = open_reader(info.state["relative_path"])
        start, length = info.state["offset"], info.state["length"]
        if info.state.get("transform_descriptors"):
            raise CheckpointError(f"{reader.path} is compressed. Save it without extensions.")
        if start + length > reader.size:
            raise reader.truncated(start + length)
        locations[index.state["fqn"], (offsets and tuple(offsets)) or ()] = reader, start, length
    leaves: dict[str, Any] = {}
    for key, spec in metadata["state_dict_metadata"].items():
        state = vars(spec).get("state")
        if not isinstance(state, dict) or "chunks" not in state:
            leaves[key] = torch_zip.load(*locations[key, ()])
            continue
        dtype, shape = state["properties"].state[0], tuple(state["size"])
        chunks = [Box(tuple(c.state["offsets"]), tuple(c.state["sizes"])) for c in state["chunks"]]
        if not (is_shape(shape) and isinstance(dtype, torch.dtype) and isinstance(key, str)):
            raise ValueError(f"{key!r} is no tensor")
        validate_shards([ShardMetadata(*chunk) for chunk in chunks], shape)
        boxes = [chunk for chunk in chunks if all(chunk.sizes)]
        chunk_locations = [locations[key, box.offsets] for box in boxes]
        leaves[key] = ChunkedTensor(
            dtype, shape, ChunkIndex(boxes), cache(partial(_locate, dtype, boxes, chunk_locations))
        )
    return leaves


def _locate(
    dtype: torch.dtype, boxes: list[Box], locations: list[tuple[FileReader, int, int]], chunk: int
) -> FileLocation:
    tensor = torch_zip.load(*locations[chunk])
    if not isinstance(tensor, ChunkedTensor) or (tensor.dtype, tensor.shape) != (
        dtype,
        boxes[chunk].sizes,
    ):
        raise locations[chunk][0].corrupt("it holds other tensors than the metadata says")
    return tensor.locate(0)


def write(folder: Path, checkpoint: Checkpoint[LazyTensor]) -> None:
    """Write a checkpoint with torch's own writer, one tensor at a time."""
    import torch.distributed.checkpoint as dcp

    sources: dict[int, LazyTensor] = {}

    def to_meta(tensor: LazyTensor) -> torch.Tensor:
        placeholder = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        sources[id(placeholder)] = tensor
        return placeholder

    def read_values(value: torch.Tensor) -> torch.Tensor:
        return sources[id(value)].read() if id(value) in sources else value

    class Planner(dcp.DefaultSavePlanner):
        def lookup_object(self, index: Any) -> Any:
            return serialization.map_leaves(self.state_dict[index.fqn], torch.Tensor, read_values)

    state = serialization.map_leaves(nested_dict.to_state_dict(checkpoint), LazyTensor, to_meta)
    # With several tensors in a file, the writer keeps them all until that file is complete.
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save(state, storage_writer=writer, planner=Planner(), no_dist=True)
    except dcp.CheckpointException as error:
        _raise_cause(error)


def _raise_cause(error: Any) -> NoReturn:
    ((cause, _),) = error.failures.values()
    raise cause from None
