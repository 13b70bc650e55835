"""Reading index.json. Nothing in it is trusted. See docs/checkpoint-format.md."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, Strict, ValidationError
from xxhash import xxh3_64_hexdigest

from backendmap.checkpoint import serialization
from backendmap.checkpoint.checksums import DataFiles, FileRecord
from backendmap.checkpoint.io import safetensors
from backendmap.checkpoint.io.lazy_tensor import (
    ChunkedTensor,
    ChunkIndex,
    FileLocation,
    LazyTensor,
    Shape,
    contiguous_strides,
    is_shape,
)
from backendmap.checkpoint.io.reader import RESTORE, safe_sibling
from backendmap.checkpoint.io.safetensors import TensorEntry
from backendmap.checkpoint.state import Checkpoint, OptimizerState, state_key
from backendmap.core import config_files
from backendmap.core.errors import CheckpointError
from backendmap.layout import ShardMetadata, validate_shards
from backendmap.layout.boxes import Box

NAME = "index.json"
FORMAT = "backendmap"
VERSION = 1
MAX_MIB = 256
DOCUMENTS = ("config.json", "generation_config.json")


def _shape(sizes: list[int]) -> list[int]:
    if not is_shape(sizes):
        raise ValueError("no tensor has such sizes")
    return sizes


_Natural = Annotated[int, Field(ge=0, lt=1 << 56)]
_Shape = Annotated[list[int], AfterValidator(_shape)]


class _Record(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _File(_Record):
    name: str
    size: _Natural
    checksum: str


class _Tensor(_Record):
    dtype: str
    shape: _Shape
    layout: _Natural


class _Optimizer(_Record):
    kind: str | None
    groups: list[Any]
    elements: dict[str, list[str]]
    others: dict[str, dict[str, Any]]
    offloaded: list[str]


class _Index(_Record):
    format: str
    version: int
    checksum: str
    files: list[_File]
    layouts: list[list[Annotated[tuple[_Natural, _Shape, _Shape], Strict(False)]]]
    tensors: dict[str, _Tensor]
    ties: dict[str, str]
    scales: dict[str, float]
    modules: dict[str, Any]
    optimizer: _Optimizer | None
    extra: Any
    documents: dict[str, dict[str, Any]]


def index_checksum(table: Mapping[str, Any]) -> str:
    """It is of the values, so that an editor's spaces and line ends do not matter."""
    rest = {key: value for key, value in table.items() if key != "checksum"}
    return xxh3_64_hexdigest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def entry_key(key: str, box: Box, shape: tuple[int, ...]) -> str:
    """Return the name of a box inside its file."""
    return key if box.sizes == shape else f"{key}@{','.join(map(str, box.offsets))}"


def read_index_json(path: Path) -> dict[str, Any]:
    try:
        return config_files.read_config(path, "JSON", config_files.parse_json, MAX_MIB)
    except ValueError as error:
        raise CheckpointError(f"{error} {RESTORE}") from None


def read_metadata(path: Path) -> Checkpoint[LazyTensor]:
    """Open no other file than the index."""
    table = read_index_json(path)
    if table.get("format") != FORMAT:
        raise CheckpointError(f'{path} lacks "format": "{FORMAT}". It is corrupt, or not ours.')
    version = table.get("version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{path} has the newer format version {version}, and this backendmap reads up to "
            f"{VERSION}. Upgrade backendmap."
        )
    try:
        contents = _contents(path, _Index.model_validate(table))
        if version != VERSION or table["checksum"] != index_checksum(table):
            raise ValueError("it has changed since it was saved")
    except CheckpointError:
        raise
    except ValidationError as error:
        fault = error.errors(include_url=False)[0]
        cause = f"{'.'.join(map(str, fault['loc']))!r:.200}: {fault['msg']}"
        raise CheckpointError(f"{path} is corrupt: {cause}. {RESTORE}") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is corrupt: {error}. {RESTORE}") from None
    return contents


def _contents(path: Path, index: _Index) -> Checkpoint[LazyTensor]:
    records = [FileRecord(safe_sibling(path, f.name).name, f.size, f.checksum) for f in index.files]
    files = DataFiles(path, records, index.checksum)
    tensors = _tensors(index, files)

    def under(prefix: str) -> dict[str, LazyTensor]:
        return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}

    weights = under("model/")
    for alias, name in index.ties.items():
        if name not in weights or alias in weights:
            raise ValueError(f"the tie of {alias!r:.200} to {name!r:.200} is not possible")
    if strange := index.documents.keys() - set(DOCUMENTS):
        raise ValueError(f"{min(strange)!r:.200} is not a document of this format")
    return Checkpoint(
        path.parent,
        FORMAT,
        weights,
        index.ties,
        under("buffers/"),
        {key: serialization.decode(value, tensors) for key, value in index.modules.items()},
        _optimizer(index.optimizer, tensors, weights) if index.optimizer else None,
        serialization.decode(index.extra, tensors),
        index.documents,
        files,
        index.scales,
    )


def _tensors(index: _Index, files: DataFiles) -> dict[str, LazyTensor]:
    tilings: dict[tuple[int, tuple[int, ...]], tuple[ChunkIndex, list[int]]] = {}
    tensors: dict[str, LazyTensor] = {}
    for key, stated in index.tensors.items():
        dtype, shape = serialization.parse_dtype(stated.dtype), tuple(stated.shape)
        if (stated.layout, shape) not in tilings:
            tilings[stated.layout, shape] = _tiling(index, key, stated)
        tiling, numbers = tilings[stated.layout, shape]
        locate = partial(_locate, files, key, dtype, shape, tiling, numbers)
        tensors[key] = ChunkedTensor(dtype, shape, tiling, locate)
    return tensors


def _tiling(index: _Index, key: str, stated: _Tensor) -> tuple[ChunkIndex, list[int]]:
    if stated.layout >= len(index.layouts):
        raise ValueError(f"{key!r:.200} has a layout that is not listed")
    layout = index.layouts[stated.layout]
    if any(number >= len(index.files) for number, _, _ in layout):
        raise ValueError(f"{key!r:.200} is in a file that is not listed")
    try:
        validate_shards(
            [ShardMetadata(offsets, sizes) for _, offsets, sizes in layout], stated.shape
        )
    except ValueError as error:
        cause = str(error).partition(". ")[0]
        raise ValueError(f"the boxes of {key!r:.200} do not tile it ({cause})") from None
    boxes = [Box(tuple(offsets), tuple(sizes)) for _, offsets, sizes in layout]
    return ChunkIndex(boxes), [number for number, _, _ in layout]


def _locate(
    files: DataFiles,
    key: str,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    tiling: ChunkIndex,
    numbers: list[int],
    which: int,
) -> FileLocation:
    header, box = files.header(numbers[which]), tiling.boxes[which]
    *found, start = header.place(entry_key(key, box, shape))
    if tuple(found) != safetensors.stored_dtype_and_shape(dtype, box.sizes):
        raise header.source.corrupt(f"it has another shape or dtype of {key!r:.200} than the index")
    return FileLocation(header.source, start, contiguous_strides(box.sizes))


def _optimizer(
    stated: _Optimizer, tensors: dict[str, LazyTensor], weights: dict[str, LazyTensor]
) -> OptimizerState[LazyTensor]:
    groups = serialization.decode(stated.groups, tensors)
    for group in groups:
        names = group.get("params") if isinstance(group, dict) else None
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError("a group of the optimizer does not list its weights")
    state: OptimizerState[LazyTensor] = OptimizerState(
        stated.kind, groups, offloaded=stated.offloaded
    )
    for name, keys in stated.elements.items():
        for key in keys:
            tensor = tensors.get(state_key(name, key))
            if tensor is None or name not in weights or tensor.shape != weights[name].shape:
                raise ValueError(f"{state_key(name, key)!r:.200} does not fit its weight")
            state.elements.setdefault(name, {})[key] = tensor
    for name, others in stated.others.items():
        state.others[name] = {key: serialization.decode(v, tensors) for key, v in others.items()}
    return state


# Each box after the rank that writes it.
WriterMap = tuple[tuple[int, Box], ...]


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor that is about to be written. ``mine`` gives the values of this rank's boxes."""

    dtype: torch.dtype
    shape: Shape
    layout: WriterMap
    mine: dict[Box, Callable[[], torch.Tensor]]

    @classmethod
    def by_first(cls, tensor: torch.Tensor | LazyTensor) -> PlannedTensor:
        box = Box.full(tensor.shape)
        get = tensor.read if isinstance(tensor, LazyTensor) else tensor.detach
        if not all(box.sizes):
            return cls(tensor.dtype, box.sizes, (), {})
        return cls(tensor.dtype, box.sizes, ((0, box),), {box: get})


def file_entries(tensors: dict[str, PlannedTensor]) -> list[TensorEntry]:
    return [
        TensorEntry(entry_key(key, box, tensor.shape), tensor.dtype, box.sizes, get)
        for key, tensor in tensors.items()
        for box, get in tensor.mine.items()
    ]


class MetadataBuilder:
    """An index that lacks only its files. It holds copies of the plain values."""

    def __init__(self, contents: Checkpoint[PlannedTensor]) -> None:
        self.tensors = dict(contents.tensors())
        state = contents.optimizer
        self._plain = {
            "ties": contents.ties,
            "scales": contents.scales,
            "modules": {key: self._encoded(v, key) for key, v in contents.modules.items()},
            "optimizer": state
            and {
                "kind": state.kind,
                "groups": self._encoded(state.groups, "optimizer.param_groups"),
                "elements": {name: list(keys) for name, keys in state.elements.items()},
                "others": {
                    name: {k: self._encoded(v, f"the {k} of {name}") for k, v in others.items()}
                    for name, others in state.others.items()
                },
                "offloaded": state.offloaded,
            },
            "extra": self._encoded(contents.extra, "extra"),
            "documents": contents.documents,
        }

    def _encoded(self, value: Any, where: str) -> Any:
        return serialization.encode(value, where, self._keep)

    def _keep(self, tensor: torch.Tensor | LazyTensor) -> str:
        key = f"values/{len(self.tensors)}"
        self.tensors[key] = PlannedTensor.by_first(tensor)
        return key

    def text(self, records: Sequence[FileRecord]) -> bytes:
        """``records`` has each rank's file."""
        numbers: dict[WriterMap, int] = {}
        # Many tensors have the very same one, which for a thousand ranks is slow to hash.
        by_id: dict[int, int] = {}
        for tensor in self.tensors.values():
            if id(tensor.layout) not in by_id:
                by_id[id(tensor.layout)] = numbers.setdefault(tensor.layout, len(numbers))
        table = {
            "format": FORMAT,
            "version": VERSION,
            "checksum": "",
            "files": [record._asdict() for record in records],
            "layouts": [[(rank, *box) for rank, box in layout] for layout in numbers],
            "tensors": {
                key: {
                    "dtype": serialization.dtype_name(tensor.dtype),
                    "shape": tensor.shape,
                    "layout": by_id[id(tensor.layout)],
                }
                for key, tensor in self.tensors.items()
            },
            **self._plain,
        }
        table["checksum"] = index_checksum(table)
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
        if len(text) > MAX_MIB << 20:
            raise ValueError(
                f"The index would be over {MAX_MIB} MiB. Pass large extra values as tensors."
            )
        return text
