"""The folder that ``save_pretrained`` writes: safetensors, single or sharded, and configs."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from backendmap.checkpoint.io import atomic, safetensors
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.io.reader import RESTORE, FileReader, safe_sibling
from backendmap.checkpoint.io.safetensors import Header, TensorEntry
from backendmap.checkpoint.metadata import CONFIG_FILES, MAX_MIB
from backendmap.checkpoint.state import Checkpoint
from backendmap.core import config_files
from backendmap.core.errors import CheckpointError
from backendmap.core.messages import point_out_misspelling

FORMAT = "huggingface"
OTHER_NAMES = ("hf",)

_SUFFIX = ".safetensors"
_STEMS = ("model", "diffusion_pytorch_model")
_INDEX = ".index.json"
_HEAD = "lm_head.weight"


def _find_main_file(path: Path) -> Path | None:
    if path.is_file():
        return path if path.name.lower().endswith((_SUFFIX, _SUFFIX + _INDEX)) else None
    names = (f"{stem}{_SUFFIX}{end}" for stem in _STEMS for end in ("", _INDEX))
    return next((path / name for name in names if (path / name).is_file()), None)


def is_checkpoint(path: Path) -> bool:
    return _find_main_file(path) is not None


def warn_if_both_formats(folder: Path) -> None:
    """Warn if a folder for a backendmap checkpoint also holds Hugging Face weights."""
    if folder.is_dir() and (main_file := _find_main_file(folder)):
        warnings.warn(
            f"backendmap's checkpoint in {folder} is separate from the {main_file.name} there: it "
            "reads and writes only its own, and from_pretrained() only the other. Give each a "
            "folder.",
            stacklevel=3,
        )


def _read_json(path: Path, max_mib: int) -> dict[str, Any]:
    try:
        return config_files.read_config(path, "JSON", json.loads, max_mib)
    except ValueError as error:
        raise CheckpointError(f"{error} {RESTORE}") from None


def read_shard_index(index: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield the files that an index lists, each with its weights."""
    table = _read_json(index, MAX_MIB)
    weight_map = table.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        hint = point_out_misspelling(["weight_map"], table.keys() - {"weight_map"})
        raise CheckpointError(f'{index} has no "weight_map" with names in it.{hint} {RESTORE}')
    shards: dict[str, list[str]] = {}
    for name, file in weight_map.items():
        if not isinstance(file, str):
            raise CheckpointError(f"{index} names no file for {name!r:.200}. {RESTORE}")
        shards.setdefault(file, []).append(name)
    for file, names in shards.items():
        yield safe_sibling(index, file), names


def read_configs(folder: Path) -> dict[str, Any]:
    return {
        name: _read_json(folder / name, 16) for name in CONFIG_FILES if (folder / name).is_file()
    }


def read(path: Path) -> Checkpoint[LazyTensor]:
    """Open a folder, a safetensors file or a shard index, without reading any tensor."""
    main_file = _find_main_file(path)
    assert main_file is not None
    weights: dict[str, LazyTensor] = {}
    if main_file.name.endswith(_INDEX):
        for file, names in read_shard_index(main_file):
            header = Header(FileReader(file))
            if missing := [name for name in names if name not in header]:
                raise header.reader.corrupt(f"it lacks {missing[0]!r:.200}, which its index lists")
            weights |= {name: header[name] for name in names}
    else:
        weights |= Header(FileReader(main_file))
    return Checkpoint(path, FORMAT, weights, documents=read_configs(main_file.parent))


def write(folder: Path, checkpoint: Checkpoint[LazyTensor], shard_bytes: int) -> None:
    """Write the weights and configs. Only a single larger tensor can exceed ``shard_bytes``."""
    shards: list[list[TensorEntry]] = [[]]
    used = 0
    # The format has no ties. transformers ties equal copies again, and the head by its config.
    weights = checkpoint.weights_with_aliases()
    if checkpoint.documents.get("config.json", {}).get("tie_word_embeddings") is True:
        weights = {n: t for n, t in weights.items() if n != _HEAD or n not in checkpoint.ties}
    for name, tensor in weights.items():
        if tensor.dtype not in safetensors.CODES:
            raise ValueError(f"{name} is {tensor.dtype}, which a Hugging Face folder cannot hold.")
        if shards[-1] and used + tensor.nbytes > shard_bytes:
            shards.append([])
            used = 0
        shards[-1].append(TensorEntry(name, tensor.dtype, tensor.shape, tensor.read))
        used += tensor.nbytes
    json_files = dict(checkpoint.documents)
    weight_map: dict[str, str] = {}
    for number, entries in enumerate(shards, 1):
        numbering = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        atomic.write_file(
            folder / (file := f"model{numbering}{_SUFFIX}"), safetensors.iter_file_bytes(entries)
        )
        weight_map |= {entry.key: file for entry in entries}
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in weights.values())
        json_files[f"model{_SUFFIX}{_INDEX}"] = {
            "metadata": {"total_size": total},
            "weight_map": weight_map,
        }
    for name, table in json_files.items():
        atomic.write_file(folder / name, [f"{json.dumps(table, indent=2)}\n".encode()])
