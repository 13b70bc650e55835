"""The format of torch.distributed.checkpoint. Its own reader would unpickle anything."""

from __future__ import annotations

import io
import pickle
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from backendmap.checkpoint import serialization
from backendmap.checkpoint.formats import dcp_safetensors, nested_dict, pickle_limits, torch_zip
from backendmap.checkpoint.io.lazy_tensor import (
    ChunkedTensor,
    ChunkIndex,
    FileLocation,
    LazyTensor,
    Shape,
    is_shape,
)
from backendmap.checkpoint.io.reader import RESTORE, FileReader, safe_sibling
from backendmap.checkpoint.io.safetensors import Header
from backendmap.checkpoint.state import Checkpoint
from backendmap.core.errors import CheckpointError
from backendmap.core.paths import AnyPath
from backendmap.distributed.process_group import as_bytes
from backendmap.layout import LayoutError, ShardMetadata, validate_shards
from backendmap.layout.boxes import Box

FORMAT = "dcp"
TITLE = "a distributed checkpoint of torch"

_METADATA = ".metadata"
# With use_collectives=False, each rank describes only what it has written.
_RANK_METADATA = re.compile(r"__(0|[1-9][0-9]{0,8})\.metadata")

_Headers = Callable[[FileReader, int], tuple[Header, dict[str, Box]]]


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


class _Item(NamedTuple):
    """Where one value, or one chunk of a tensor, was written."""

    reader: FileReader
    start: int
    length: int


@dataclass(eq=False)
class _SavedTensor:
    """A tensor's chunks. Ranks that save without collectives each write a copy of a replica."""

    dtype: torch.dtype
    shape: Shape
    chunks: dict[Box, list[_Item]]


@dataclass(eq=False)
class _ComparedTensor(LazyTensor):
    """A weight that several ranks wrote. Reading it raises unless their copies are equal."""

    copies: list[LazyTensor]
    error: str

    def __post_init__(self) -> None:
        self.dtype, self.shape = self.copies[0].dtype, self.copies[0].shape

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        for copy in self.copies:
            yield from copy.spans(box)

    def fill(self, box: Box, target: torch.Tensor) -> None:
        values = self.copies[0].read(box)
        for copy in self.copies[1:]:
            if not torch.equal(as_bytes(copy.read(box)), as_bytes(values)):
                raise CheckpointError(self.error)
        target.copy_(values)


def _list_metadata(path: AnyPath) -> list[AnyPath]:
    files = path.iterdir() if path.is_dir() else [path]
    found = [
        file for file in files if file.name == _METADATA or _RANK_METADATA.fullmatch(file.name)
    ]
    return sorted(found, key=lambda file: (len(file.name), file.name))


def is_checkpoint(path: AnyPath) -> bool:
    return bool(_list_metadata(path))


def _check_one_save(path: AnyPath, names: list[str]) -> None:
    if names[0] == _METADATA and names[1:]:
        raise CheckpointError(
            f"{path} has {_METADATA} and {names[1]}, from saves with and without use_collectives, "
            "which write over each other's data. Remove the metadata of the older one."
        )
    for rank, name in enumerate(names if path.is_dir() else ()):
        if name not in (_METADATA, expected := f"__{rank}{_METADATA}"):
            raise CheckpointError(f"{path / expected} is missing. {RESTORE}")


def read(path: AnyPath, key: str | None) -> Checkpoint[LazyTensor]:
    """Open a checkpoint without running its pickles. ``key`` selects the model's state dict."""
    files = _list_metadata(path)
    _check_one_save(path, [file.name for file in files])
    leaves: dict[tuple[Any, ...], Any] = {}
    headers = cache(_open_safetensors)
    try:
        for file in files:
            _add_leaves(reader := FileReader(file), leaves)
        copies = {}
        for place, leaf in leaves.items():
            if isinstance(leaf, _SavedTensor):
                own = _open_copies(path, place[0], leaf, headers)
                leaves[place], copies[own[0]] = own[0], own
        nested = nested_dict.unflatten({place[1:]: leaf for place, leaf in leaves.items()})
        checkpoint = nested_dict.from_state_dict(path, FORMAT, nested, key)
    except (CheckpointError, OSError):
        raise
    except Exception as error:
        raise reader.corrupt(f"{type(error).__name__}: {error!s:.200}") from None
    for name, tensor in checkpoint.weights.items():
        if len(copies.get(tensor, ())) > 1:
            checkpoint.weights[name] = _ComparedTensor(
                copies[tensor],
                f"The ranks saved {path} with use_collectives=False, and different values of "
                f"{name!r:.200}. For those of one rank, name its file, such as __0{_METADATA}.",
            )
    if files[0].name != _METADATA:
        checkpoint.remarks.append(
            f"The files of {len(files)} ranks are read. Of a value beside the weights that "
            "several have, the first rank's is taken."
        )
    return checkpoint


def _add_leaves(metadata_file: FileReader, leaves: dict[tuple[Any, ...], Any]) -> None:
    """Add what a file describes, each under its flat key followed by its path in the state dict."""
    data, size = pickle_limits.read_pickle(metadata_file, 0, metadata_file.size)
    with pickle_limits.limit_memory(metadata_file.path, size):
        metadata = _Unpickler(io.BytesIO(data)).load().state
    items, paths = _read_items(metadata_file, metadata), metadata.get("planner_data") or {}
    for key, spec in metadata["state_dict_metadata"].items():
        state, place = vars(spec).get("state"), (key, *paths.get(key, (key,)))
        if not isinstance(state, dict) or "chunks" not in state:
            if place not in leaves:
                leaves[place] = torch_zip.load(*items[key, ()])
            continue
        dtype, shape = state["properties"].state[0], tuple(state["size"])
        if not (is_shape(shape) and isinstance(dtype, torch.dtype) and isinstance(key, str)):
            raise ValueError(f"{key!r} is no tensor")
        saved = leaves.setdefault(place, _SavedTensor(dtype, shape, {}))
        if (saved.dtype, saved.shape) != (dtype, shape):
            raise CheckpointError(
                f"{metadata_file.path} has {key!r:.200} in another shape or dtype than a lower "
                f"rank. For one rank's tensors, name its file, such as __0{_METADATA}."
            )
        for chunk in state["chunks"]:
            box = Box(tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"]))
            if all(box.sizes):
                saved.chunks.setdefault(box, []).append(items[key, box.offsets])


def _read_items(metadata_file: FileReader, metadata: dict[str, Any]) -> dict[Any, _Item]:
    open_reader = cache(lambda name: FileReader(safe_sibling(metadata_file.path, name)))
    items = {}
    for index, info in metadata["storage_data"].items():
        offsets = index.state.get("offset")
        reader = open_reader(info.state["relative_path"])
        start, length = info.state["offset"], info.state["length"]
        if extensions := info.state.get("transform_descriptors"):
            raise CheckpointError(
                f"{reader.path} was written through the extension {extensions[0]!r:.60}. Load it "
                "with torch, and save it again without extensions."
            )
        if start + length > reader.size:
            raise reader.truncated(start + length)
        items[index.state["fqn"], (offsets and tuple(offsets)) or ()] = _Item(reader, start, length)
    return items


def _open_copies(
    path: AnyPath, key: str, saved: _SavedTensor, headers: _Headers
) -> list[LazyTensor]:
    """Return the tensor once for each copy of its chunks."""
    boxes, items = list(saved.chunks), list(saved.chunks.values())
    try:
        validate_shards([ShardMetadata(*box) for box in boxes], saved.shape)
    except LayoutError as error:
        raise CheckpointError(
            f"The shards of {key!r:.200} in {path} are not one tensor. {error} A rank's files are "
            f"missing or of an earlier save. {RESTORE}"
        ) from None

    def locate(copy: int, chunk: int) -> FileLocation:
        item, box = items[chunk][copy % len(items[chunk])], boxes[chunk]
        # The metadata does not say which of the two serializations was used.
        if item.reader.read(item.start, 4) == b"PK\3\4":
            tensor = torch_zip.load(*item)
        else:
            header, stored_boxes = headers(item.reader, item.start)
            tensor = header[key] if stored_boxes.get(key) == box else None
        found = (tensor.dtype, tensor.shape) if isinstance(tensor, ChunkedTensor) else None
        if found != (saved.dtype, box.sizes):
            raise item.reader.corrupt("it holds other tensors than the metadata says")
        return tensor.locate(0)

    index = ChunkIndex(boxes)
    return [
        ChunkedTensor(saved.dtype, saved.shape, index, cache(partial(locate, copy)))
        for copy in range(max(map(len, items), default=1))
    ]


def _open_safetensors(reader: FileReader, start: int) -> tuple[Header, dict[str, Box]]:
    header = Header(reader, start)
    return header, dcp_safetensors.read_boxes(header)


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
