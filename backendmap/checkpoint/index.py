"""Reading index.json. Nothing in it is trusted. See docs/checkpoint-format.md."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, Strict, ValidationError
from xxhash import xxh3_64_hexdigest

from backendmap.checkpoint import values
from backendmap.checkpoint.checksums import FileRecord, Files
from backendmap.checkpoint.contents import Contents, OptimizerState, state_key
from backendmap.core import documents
from backendmap.core.errors import CheckpointError
from backendmap.files import safetensors
from backendmap.files.source import RESTORE, beside
from backendmap.files.stored import Box, Boxed, Place, Stored, Tiling, is_shape, row_major
from backendmap.layout import ShardMetadata, validate_shards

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


def checksum_of(table: Mapping[str, Any]) -> str:
    """It is of the values, so that an editor's spaces and line ends do not matter."""
    rest = {key: value for key, value in table.items() if key != "checksum"}
    return xxh3_64_hexdigest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def entry_key(key: str, box: Box, shape: tuple[int, ...]) -> str:
    """Return the name of a box inside its file."""
    return key if box.sizes == shape else f"{key}@{','.join(map(str, box.offsets))}"


def table_of(path: Path) -> dict[str, Any]:
    try:
        return documents.read(path, "JSON", documents.parse_json, MAX_MIB)
    except ValueError as error:
        raise CheckpointError(f"{error} {RESTORE}") from None


def read(path: Path) -> Contents[Stored]:
    """Open no other file than the index."""
    table = table_of(path)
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
        if version != VERSION or table["checksum"] != checksum_of(table):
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


def _contents(path: Path, index: _Index) -> Contents[Stored]:
    records = [FileRecord(beside(path, f.name).name, f.size, f.checksum) for f in index.files]
    files = Files(path, records, index.checksum)
    tensors = _tensors(index, files)

    def under(prefix: str) -> dict[str, Stored]:
        return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}

    weights = under("model/")
    for alias, name in index.ties.items():
        if name not in weights or alias in weights:
            raise ValueError(f"the tie of {alias!r:.200} to {name!r:.200} is not possible")
    if strange := index.documents.keys() - set(DOCUMENTS):
        raise ValueError(f"{min(strange)!r:.200} is not a document of this format")
    return Contents(
        path.parent,
        FORMAT,
        weights,
        index.ties,
        under("buffers/"),
        {key: values.decoded(value, tensors) for key, value in index.modules.items()},
        _optimizer(index.optimizer, tensors, weights) if index.optimizer else None,
        values.decoded(index.extra, tensors),
        index.documents,
        files,
        index.scales,
    )


def _tensors(index: _Index, files: Files) -> dict[str, Stored]:
    tilings: dict[tuple[int, tuple[int, ...]], tuple[Tiling, list[int]]] = {}
    tensors: dict[str, Stored] = {}
    for key, stated in index.tensors.items():
        dtype, shape = values.dtype_named(stated.dtype), tuple(stated.shape)
        if (stated.layout, shape) not in tilings:
            tilings[stated.layout, shape] = _tiling(index, key, stated)
        tiling, numbers = tilings[stated.layout, shape]
        locate = partial(_locate, files, key, dtype, shape, tiling, numbers)
        tensors[key] = Boxed(dtype, shape, tiling, locate)
    return tensors


def _tiling(index: _Index, key: str, stated: _Tensor) -> tuple[Tiling, list[int]]:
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
    return Tiling(boxes), [number for number, _, _ in layout]


def _locate(
    files: Files,
    key: str,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    tiling: Tiling,
    numbers: list[int],
    which: int,
) -> Place:
    header, box = files.header(numbers[which]), tiling.boxes[which]
    *found, start = header.place(entry_key(key, box, shape))
    if tuple(found) != safetensors.as_written(dtype, box.sizes):
        raise header.source.corrupt(f"it has another shape or dtype of {key!r:.200} than the index")
    return Place(header.source, start, row_major(box.sizes))


def _optimizer(
    stated: _Optimizer, tensors: dict[str, Stored], weights: dict[str, Stored]
) -> OptimizerState[Stored]:
    groups = values.decoded(stated.groups, tensors)
    for group in groups:
        names = group.get("params") if isinstance(group, dict) else None
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError("a group of the optimizer does not list its weights")
    state: OptimizerState[Stored] = OptimizerState(stated.kind, groups, offloaded=stated.offloaded)
    for name, keys in stated.elements.items():
        for key in keys:
            tensor = tensors.get(state_key(name, key))
            if tensor is None or name not in weights or tensor.shape != weights[name].shape:
                raise ValueError(f"{state_key(name, key)!r:.200} does not fit its weight")
            state.elements.setdefault(name, {})[key] = tensor
    for name, others in stated.others.items():
        state.others[name] = {key: values.decoded(v, tensors) for key, v in others.items()}
    return state
