"""Reading and writing index.json, whose contents are untrusted.

See docs/reference/checkpoint-format.md.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import prod
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, ConfigDict, Field, Strict, ValidationError
from xxhash import xxh3_64_hexdigest

from backendmap.checkpoint import serialization
from backendmap.checkpoint.checksums import DataFiles, FileRecord
from backendmap.checkpoint.io import safetensors, visibility
from backendmap.checkpoint.io.lazy_tensor import (
    ChunkedTensor,
    ChunkIndex,
    FileLocation,
    LazyTensor,
    Shape,
    is_shape,
)
from backendmap.checkpoint.io.reader import RESTORE, safe_sibling
from backendmap.checkpoint.io.safetensors import TensorEntry
from backendmap.checkpoint.state import Checkpoint, OptimizerState, rank_key, state_key
from backendmap.core import config_files
from backendmap.core.errors import CheckpointError
from backendmap.core.paths import AnyPath
from backendmap.layout import ShardMetadata, validate_shards
from backendmap.layout.boxes import Box, contiguous_strides
from backendmap.registry.config import StrictModel

NAME = "index.json"
FORMAT = "backendmap"
VERSION = 2
MAX_MIB = 256
CONFIG_FILES = ("config.json", "generation_config.json")


def _validate_shape(sizes: list[int]) -> list[int]:
    if not is_shape(sizes):
        raise ValueError("no tensor has such sizes")
    return sizes


_Natural = Annotated[int, Field(ge=0, lt=1 << 56)]
_Shape = Annotated[list[int], AfterValidator(_validate_shape)]


class _StrictModel(StrictModel):
    model_config = ConfigDict(strict=True)


class _File(_StrictModel):
    name: str
    size: _Natural
    checksum: str


class _Tensor(_StrictModel):
    dtype: str
    shape: _Shape
    layout: _Natural


class _Optimizer(_StrictModel):
    kind: str | None
    groups: list[Any]
    elements: dict[str, list[str]]
    others: dict[str, dict[str, Any]]
    offloaded: list[str]


_Size = Annotated[int, Field(ge=1, lt=1 << 32)]


class _Sizes(_StrictModel):
    dp: _Size
    cp: _Size
    tp: _Size


class _Ranks(_StrictModel):
    sizes: _Sizes
    loaders: list[str]


class _LossScale(_StrictModel):
    scale: Annotated[float, Field(ge=2.0**-126, le=2.0**127)]
    growth_tracker: Annotated[int, Field(ge=0, lt=1 << 31)]


class _Index(_StrictModel):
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
    ranks: _Ranks | None = None
    loss_scale: _LossScale | None = None
    excluded: list[str] = Field(default_factory=list)
    token_indices: dict[str, list[int]] = Field(default_factory=dict)


def index_checksum(table: Mapping[str, Any]) -> str:
    """Return the checksum of an index's values, so that spaces and line ends do not matter."""
    rest = {key: value for key, value in table.items() if key != "checksum"}
    return xxh3_64_hexdigest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def entry_key(key: str, box: Box, shape: tuple[int, ...]) -> str:
    """Return the key of a box inside its data file."""
    return key if box.sizes == shape else f"{key}@{','.join(map(str, box.offsets))}"


def read_index_json(path: AnyPath) -> dict[str, Any]:
    """Parse an index without validating its fields."""
    try:
        return config_files.read_config(path, "JSON", config_files.parse_json, MAX_MIB)
    except ValueError as error:
        raise CheckpointError(f"{error} {RESTORE}") from None


def read_metadata(path: AnyPath) -> Checkpoint[LazyTensor]:
    """Read and validate an index. No data file is opened."""
    file_version, table = visibility.get_version(path), read_index_json(path)
    if table.get("format") != FORMAT:
        raise CheckpointError(f'{path} lacks "format": "{FORMAT}". It is corrupt, or not ours.')
    version = table.get("version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{path} has the newer format version {version}, and this backendmap reads up to "
            f"{VERSION}. Upgrade backendmap."
        )
    try:
        index = _Index.model_validate(table)
        if index.version < 1 or index.checksum != index_checksum(table):
            raise ValueError("it has changed since it was saved")
        return _build_checkpoint(path, index, file_version)
    except CheckpointError:
        raise
    except ValidationError as error:
        first_error = error.errors(include_url=False)[0]
        cause = first_error["msg"].removeprefix("Value error, ").rstrip(".")
        if first_error["loc"]:
            cause = f"{'.'.join(map(str, first_error['loc']))!r:.200}: {cause}"
        raise CheckpointError(f"{path} is corrupt: {cause}. {RESTORE}") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is corrupt: {error}. {RESTORE}") from None


def _build_checkpoint(path: AnyPath, index: _Index, file_version: object) -> Checkpoint[LazyTensor]:
    records = [FileRecord(safe_sibling(path, f.name).name, f.size, f.checksum) for f in index.files]
    files = DataFiles(path, records, index.checksum, file_version)
    tensors = _build_tensors(index, files)

    def with_prefix(prefix: str) -> dict[str, LazyTensor]:
        return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}

    weights = with_prefix("model/")
    for alias, name in index.ties.items():
        if name not in weights or alias in weights:
            raise ValueError(f"the tie of {alias!r:.200} to {name!r:.200} is not possible")
    if unknown := index.documents.keys() - set(CONFIG_FILES):
        raise ValueError(f"{min(unknown)!r:.200} is not a document of this format")
    checkpoint = Checkpoint(
        path.parent,
        FORMAT,
        weights,
        index.ties,
        with_prefix("buffers/"),
        {key: serialization.decode(value, tensors) for key, value in index.modules.items()},
        _build_optimizer_state(index.optimizer, tensors, weights) if index.optimizer else None,
        serialization.decode(index.extra, tensors),
        index.documents,
        files,
        index.scales,
        loss_scale=index.loss_scale.model_dump() if index.loss_scale else None,
        excluded=index.excluded,
        token_indices=index.token_indices,
    )
    if index.ranks is not None:
        checkpoint.parallel_sizes = index.ranks.sizes.model_dump()
        checkpoint.loaders = index.ranks.loaders
        # The sizes are those of one pipeline stage. The ranks of any further stages follow.
        stage_size = prod(checkpoint.parallel_sizes.values())
        for rank in count():
            if rank and not rank % stage_size and rank_key(rank) not in tensors:
                break
            tensor = tensors.get(rank_key(rank))
            if tensor is None or tensor.dtype != torch.uint8 or len(tensor.shape) != 1:
                raise ValueError(f"it lacks the state of rank {rank}")
            checkpoint.rank_states.append(tensor)
    return checkpoint


def _build_tensors(index: _Index, files: DataFiles) -> dict[str, LazyTensor]:
    # Without its empty boxes a layout tiles one shape, or is empty, and so is checked only once.
    index.layouts[:] = ([box for box in layout if all(box[2])] for layout in index.layouts)
    chunk_indexes: dict[tuple[int, tuple[int, ...]], tuple[ChunkIndex, list[int]]] = {}
    tensors: dict[str, LazyTensor] = {}
    for key, spec in index.tensors.items():
        dtype, shape = serialization.parse_dtype(spec.dtype), tuple(spec.shape)
        if (spec.layout, shape) not in chunk_indexes:
            chunk_indexes[spec.layout, shape] = _build_chunk_index(index, key, spec)
        chunks, file_numbers = chunk_indexes[spec.layout, shape]
        locate = partial(_locate, files, key, dtype, shape, chunks, file_numbers)
        tensors[key] = ChunkedTensor(dtype, shape, chunks, locate, file_numbers)
    return tensors


def _build_chunk_index(index: _Index, key: str, spec: _Tensor) -> tuple[ChunkIndex, list[int]]:
    if spec.layout >= len(index.layouts):
        raise ValueError(f"{key!r:.200} has a layout that is not listed")
    layout = index.layouts[spec.layout]
    if any(number >= len(index.files) for number, _, _ in layout):
        raise ValueError(f"{key!r:.200} is in a file that is not listed")
    try:
        validate_shards([ShardMetadata(offsets, sizes) for _, offsets, sizes in layout], spec.shape)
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
    chunks: ChunkIndex,
    file_numbers: list[int],
    chunk: int,
) -> FileLocation:
    header, box = files.header(file_numbers[chunk]), chunks.boxes[chunk]
    *found, start = header.locate(entry_key(key, box, shape))
    if tuple(found) != safetensors.stored_dtype_and_shape(dtype, box.sizes):
        raise header.reader.corrupt(f"it has another shape or dtype of {key!r:.200} than the index")
    return FileLocation(header.reader, start, contiguous_strides(box.sizes))


def _build_optimizer_state(
    spec: _Optimizer, tensors: dict[str, LazyTensor], weights: dict[str, LazyTensor]
) -> OptimizerState[LazyTensor]:
    groups = serialization.decode(spec.groups, tensors)
    for group in groups:
        names = group.get("params") if isinstance(group, dict) else None
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError("a group of the optimizer does not list its weights")
    state: OptimizerState[LazyTensor] = OptimizerState(spec.kind, groups, offloaded=spec.offloaded)
    for name, keys in spec.elements.items():
        for key in keys:
            tensor = tensors.get(state_key(name, key))
            if tensor is None or name not in weights or tensor.shape != weights[name].shape:
                raise ValueError(f"{state_key(name, key)!r:.200} does not fit its weight")
            state.elements.setdefault(name, {})[key] = tensor
    for name, others in spec.others.items():
        state.others[name] = {key: serialization.decode(v, tensors) for key, v in others.items()}
    return state


# Pairs of a rank and a box that it writes.
WriterMap = tuple[tuple[int, Box], ...]


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor that is about to be written.

    Attributes:
        layout: the rank that writes each box.
        local_boxes: for each box that this rank writes, a function that returns its values.
    """

    dtype: torch.dtype
    shape: Shape
    layout: WriterMap
    local_boxes: dict[Box, Callable[[], torch.Tensor]]

    @classmethod
    def on_first_rank(cls, tensor: torch.Tensor | LazyTensor) -> PlannedTensor:
        """Plan for rank 0 to write the full tensor."""
        box = Box.full(tensor.shape)
        get = tensor.read if isinstance(tensor, LazyTensor) else tensor.detach
        if not all(box.sizes):
            return cls(tensor.dtype, box.sizes, (), {})
        return cls(tensor.dtype, box.sizes, ((0, box),), {box: get})


def file_entries(tensors: dict[str, PlannedTensor]) -> list[TensorEntry]:
    """Return the entries of this rank's data file."""
    return [
        TensorEntry(entry_key(key, box, tensor.shape), tensor.dtype, box.sizes, get)
        for key, tensor in tensors.items()
        for box, get in tensor.local_boxes.items()
    ]


class MetadataBuilder:
    """An index that lacks only its list of files. It holds copies of the nested values."""

    def __init__(self, checkpoint: Checkpoint[PlannedTensor]) -> None:
        self.tensors = dict(checkpoint.tensors())
        state = checkpoint.optimizer
        self._fields = {
            "ties": checkpoint.ties,
            "scales": checkpoint.scales,
            **({"token_indices": checkpoint.token_indices} if checkpoint.token_indices else {}),
            **({"loss_scale": checkpoint.loss_scale} if checkpoint.loss_scale else {}),
            "modules": {key: self._encode(v, key) for key, v in checkpoint.modules.items()},
            "optimizer": state
            and {
                "kind": state.kind,
                "groups": self._encode(state.groups, "optimizer.param_groups"),
                "elements": {name: list(keys) for name, keys in state.elements.items()},
                "others": {
                    name: {k: self._encode_state(name, k, v) for k, v in others.items()}
                    for name, others in state.others.items()
                },
                "offloaded": state.offloaded,
            },
            "extra": self._encode(checkpoint.extra, "extra"),
            "documents": checkpoint.documents,
            "excluded": checkpoint.excluded,
            "ranks": {"sizes": checkpoint.parallel_sizes, "loaders": checkpoint.loaders}
            if checkpoint.rank_states
            else None,
        }

    def _encode(self, value: Any, where: str) -> Any:
        return serialization.encode(value, where, self._store_tensor)

    def _encode_state(self, name: str, key: str, value: Any) -> Any:
        if not isinstance(value, PlannedTensor):
            return self._encode(value, f"the {key} of {name}")
        # Another rank may write it, and that rank does not know the numbers of rank 0's values.
        self.tensors[state_key(name, key)] = value
        return {"$stored": state_key(name, key)}

    def _store_tensor(self, tensor: torch.Tensor | LazyTensor) -> str:
        key = f"values/{len(self.tensors)}"
        self.tensors[key] = PlannedTensor.on_first_rank(tensor)
        return key

    def text(self, records: Sequence[FileRecord]) -> bytes:
        """Return the bytes of index.json. ``records`` has each rank's data file."""
        layout_numbers: dict[WriterMap, int] = {}
        # Many tensors share one layout object, which for a thousand ranks is slow to hash.
        by_id: dict[int, int] = {}
        for tensor in self.tensors.values():
            if id(tensor.layout) not in by_id:
                by_id[id(tensor.layout)] = layout_numbers.setdefault(
                    tensor.layout, len(layout_numbers)
                )
        table = {
            "format": FORMAT,
            "version": VERSION,
            "checksum": "",
            "files": [record._asdict() for record in records],
            "layouts": [[(rank, *box) for rank, box in layout] for layout in layout_numbers],
            "tensors": {
                key: {
                    "dtype": serialization.dtype_name(tensor.dtype),
                    "shape": tensor.shape,
                    "layout": by_id[id(tensor.layout)],
                }
                for key, tensor in self.tensors.items()
            },
            **self._fields,
        }
        table["checksum"] = index_checksum(table)
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
        if len(text) > MAX_MIB << 20:
            raise ValueError(
                f"The index would be over {MAX_MIB} MiB. Pass large extra values as tensors."
            )
        return text
