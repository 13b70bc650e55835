"""torch's distributed checkpoint. Its own reader would unpickle anything, so it is not used."""

from __future__ import annotations

import io
import pickle
import warnings
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from backendmap.checkpoint import serialization
from backendmap.checkpoint.formats import nested_dict, torch_zip
from backendmap.checkpoint.io.lazy_tensor import (
    ChunkedTensor,
    ChunkIndex,
    FileLocation,
    LazyTensor,
    is_shape,
)
from backendmap.checkpoint.io.reader import FileReader, safe_sibling
from backendmap.checkpoint.metadata import MAX_MIB
from backendmap.checkpoint.state import Checkpoint
from backendmap.core.errors import CheckpointError
from backendmap.layout import ShardMetadata, validate_shards
from backendmap.layout.boxes import Box

FORMAT = "dcp"
TITLE = "a distributed checkpoint of torch"

_METADATA = ".metadata"


class _Inert:
    """Stands for each class that the metadata names. It keeps its state, and does nothing."""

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
        return _Inert


def is_checkpoint(path: Path) -> bool:
    return (path / _METADATA).is_file()


def read(path: Path, key: str | None) -> Checkpoint[LazyTensor]:
    source = FileReader(path / _METADATA)
    if source.size > 8 * MAX_MIB << 20:
        raise CheckpointError(f"{source.path} is over {8 * MAX_MIB} MiB, which is the limit.")
    try:
        metadata = _Unpickler(io.BytesIO(source.read(0, source.size))).load().state
        leaves = _leaves(source, metadata)
        paths = metadata.get("planner_data") or {}
        nested = nested_dict.unflatten({tuple(paths.get(k, (k,))): v for k, v in leaves.items()})
        return nested_dict.from_state_dict(path, FORMAT, nested, key)
    except CheckpointError:
        raise
    except Exception as error:
        raise source.corrupt(f"{type(error).__name__}: {error!s:.200}") from None


def _leaves(metadata_file: FileReader, metadata: dict[str, Any]) -> dict[str, Any]:
    source_of = cache(lambda name: FileReader(safe_sibling(metadata_file.path, name)))
    places = {}
    for index, info in metadata["storage_data"].items():
        offsets = index.state.get("offset")
        source = source_of(info.state["relative_path"])
        start, length = info.state["offset"], info.state["length"]
        if info.state.get("transform_descriptors"):
            raise CheckpointError(f"{source.path} is compressed. Save it without extensions.")
        if start + length > source.size:
            raise source.truncated(start + length)
        places[index.state["fqn"], (offsets and tuple(offsets)) or ()] = source, start, length
    leaves: dict[str, Any] = {}
    for key, stated in metadata["state_dict_metadata"].items():
        state = vars(stated).get("state")
        if not isinstance(state, dict) or "chunks" not in state:
            leaves[key] = torch_zip.load(*places[key, ()])
            continue
        dtype, shape = state["properties"].state[0], tuple(state["size"])
        chunks = [Box(tuple(c.state["offsets"]), tuple(c.state["sizes"])) for c in state["chunks"]]
        if not (is_shape(shape) and isinstance(dtype, torch.dtype) and isinstance(key, str)):
            raise ValueError(f"{key!r} is no tensor")
        validate_shards([ShardMetadata(*chunk) for chunk in chunks], shape)
        boxes = [chunk for chunk in chunks if all(chunk.sizes)]
        own = [places[key, box.offsets] for box in boxes]
        leaves[key] = ChunkedTensor(
            dtype, shape, ChunkIndex(boxes), cache(partial(_locate, dtype, boxes, own))
        )
    return leaves


def _locate(
    dtype: torch.dtype, boxes: list[Box], places: list[tuple[FileReader, int, int]], which: int
) -> FileLocation:
    found = torch_zip.load(*places[which])
    if not isinstance(found, ChunkedTensor) or (found.dtype, found.shape) != (
        dtype,
        boxes[which].sizes,
    ):
        raise places[which][0].corrupt("it holds other tensors than the metadata says")
    return found.locate(0)


def write(folder: Path, contents: Checkpoint[LazyTensor]) -> None:
    import torch.distributed.checkpoint as dcp

    sources: dict[int, LazyTensor] = {}

    def hollow(tensor: LazyTensor) -> torch.Tensor:
        made = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        sources[id(made)] = tensor
        return made

    def real(value: torch.Tensor) -> torch.Tensor:
        return sources[id(value)].read() if id(value) in sources else value

    class Planner(dcp.DefaultSavePlanner):
        def lookup_object(self, index: Any) -> Any:
            return serialization.map_leaves(self.state_dict[index.fqn], torch.Tensor, real)

    state = serialization.map_leaves(nested_dict.to_state_dict(contents), LazyTensor, hollow)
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
