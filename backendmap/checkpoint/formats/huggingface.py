"""The folder that ``save_pretrained`` writes: safetensors, single or sharded, and configs."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from backendmap.checkpoint.formats import dcp_safetensors, quantization
from backendmap.checkpoint.io import safetensors
from backendmap.checkpoint.io.download import map_concurrently
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.io.reader import RESTORE, safe_sibling
from backendmap.checkpoint.io.safetensors import Header, TensorEntry
from backendmap.checkpoint.io.upload import Chunks
from backendmap.checkpoint.metadata import CONFIG_FILES, MAX_MIB
from backendmap.checkpoint.state import Checkpoint
from backendmap.core import config_files
from backendmap.core.errors import CheckpointError
from backendmap.core.messages import format_names, point_out_misspelling
from backendmap.core.paths import AnyPath, RemotePath

FORMAT = "huggingface"
OTHER_NAMES = ("hf",)

_SUFFIX = ".safetensors"
_STEMS = ("model", "diffusion_pytorch_model")
_INDEX = ".index.json"
_CONVENTIONS = "backendmap.integrations.transformers.weight_files"
_HEAD = "lm_head.weight"
# A variant, such as fp16, stands before the last suffix; in older folders, before the index's.
_VARIANT = r"(\.[\w.]+)?"
_ANY_INDEX = re.compile(rf"\.safetensors{_VARIANT}\.index{_VARIANT}\.json$", re.I)
_ANY_MAIN_FILE = re.compile(rf"({'|'.join(_STEMS)})({_VARIANT}\.safetensors|{_ANY_INDEX.pattern})")


def _find_main_files(path: AnyPath) -> list[AnyPath]:
    """Return what ``from_pretrained`` would open; else the variants, of which it is told one."""
    if not path.is_dir():
        is_named = path.name.lower().endswith(_SUFFIX) or _ANY_INDEX.search(path.name)
        return [path] if is_named else []
    names = sorted(file.name for file in path.iterdir())
    named = None
    if "config.json" in names:
        with suppress(CheckpointError):  # `read` reports it.
            named = resolve_name(_CONVENTIONS).pop_main_file(_read_json(path / "config.json", 16))
    if isinstance(named, str) and named.endswith((_SUFFIX, _SUFFIX + _INDEX)):
        return [_file_under(path / "config.json", named)]
    for name in (f"{stem}{_SUFFIX}{end}" for stem in _STEMS for end in ("", _INDEX)):
        if name in names:
            return [path / name]
    if rank_files := list(filter(dcp_safetensors.RANK_FILE.fullmatch, names)):
        return [path / name for name in rank_files]
    if {"pytorch_model.bin", f"pytorch_model.bin{_INDEX}"}.intersection(names):
        return []
    return [path / name for name in filter(_ANY_MAIN_FILE.fullmatch, names)]


def _file_under(index: AnyPath, name: str) -> AnyPath:
    """Return the file that an index or a config names, in its own folder or one below."""
    *folders, last = name.removeprefix("./").split("/")
    for folder in folders:
        index = safe_sibling(index, folder if folder.strip(".") else name) / index.name
    return safe_sibling(index, last)


def is_checkpoint(path: AnyPath) -> bool:
    return bool(_find_main_files(path))


def warn_if_both_formats(folder: AnyPath) -> None:
    """Warn if a folder for a backendmap checkpoint also holds Hugging Face weights."""
    if folder.is_dir() and (files := _find_main_files(folder)):
        warnings.warn(
            f"backendmap's checkpoint in {folder} is separate from the {files[0].name} there: it "
            "reads and writes only its own, and from_pretrained() only the other. Give each a "
            "folder.",
            stacklevel=3,
        )


def _read_json(path: AnyPath, max_mib: int) -> dict[str, Any]:
    try:
        return config_files.read_config(path, "JSON", json.loads, max_mib)
    except ValueError as error:
        raise CheckpointError(f"{error} {RESTORE}") from None


def read_shard_index(index: AnyPath) -> Iterator[tuple[AnyPath, list[str]]]:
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
    for file in sorted(shards):
        yield _file_under(index, file), shards[file]


def read_configs(folder: AnyPath) -> dict[str, Any]:
    return {
        name: _read_json(folder / name, 16) for name in CONFIG_FILES if (folder / name).is_file()
    }


def read(path: AnyPath) -> Checkpoint[LazyTensor]:
    """Open a folder, a safetensors file or a shard index, without reading any tensor."""
    main_file, *others = files = _find_main_files(path)
    folder = path if path.is_dir() else path.parent
    checkpoint: Checkpoint[LazyTensor] = Checkpoint(path, FORMAT, {})
    if dcp_safetensors.RANK_FILE.fullmatch(main_file.name):
        if not path.is_dir():
            raise CheckpointError(f"{path} holds one rank's shards. Name its folder.")
        headers = _open_headers(files)
        checkpoint.weights = dcp_safetensors.join_shards(folder, headers)
        checkpoint.remarks.append(
            f"The shards of {len(files)} files are joined. This format records no full shapes, so "
            "check that the last rank's files are among them."
        )
    elif others:
        raise CheckpointError(
            f"{path} holds several variants of the weights: "
            f"{format_names(file.name for file in files)}. Name one of these files."
        )
    elif _ANY_INDEX.search(main_file.name):
        checkpoint.weights = _read_indexed(main_file)
    else:
        checkpoint.weights = _read_file(main_file)
        if path.is_dir() and (index := folder / f"{main_file.name}{_INDEX}").exists():
            _warn_if_stale(main_file, index)
    beside = path.iterdir() if path.is_dir() else ()
    if any(dcp_safetensors.RANK_FILE.fullmatch(f.name) for f in beside if f not in files):
        warnings.warn(
            f"{main_file} is read, as from_pretrained() would, and not the shard-* files of "
            "torch's HuggingFaceStorageWriter beside it. Remove the older of the two.",
            stacklevel=2,
        )
    checkpoint.documents = read_configs(folder)
    if config := checkpoint.documents.get("config.json"):
        conventions = resolve_name(_CONVENTIONS)
        conventions.pop_main_file(config)  # A copy's files have the usual names.
        for name in conventions.extra_files(config) if path.is_dir() else ():
            checkpoint.weights |= _read_file(folder / name) if (folder / name).exists() else {}
    quantization.dequantize_checkpoint(checkpoint)
    return checkpoint


def _open_headers(files: list[AnyPath]) -> Iterable[Header]:
    apply = map_concurrently if isinstance(files[0], RemotePath) else map
    return apply(dcp_safetensors.open_header, files)


def _read_file(path: AnyPath) -> dict[str, LazyTensor]:
    header = dcp_safetensors.open_header(path)
    if dcp_safetensors.has_shards(header):
        return dcp_safetensors.join_shards(path.parent, [header])
    return dict(header)


def _read_indexed(index: AnyPath) -> dict[str, LazyTensor]:
    """Open every tensor in the files of an index, listed there or not, as transformers does."""
    weights: dict[str, LazyTensor] = {}
    listed, is_from_torch = [], False
    shards = list(read_shard_index(index))
    for header, (_, names) in zip(_open_headers([file for file, _ in shards]), shards, strict=True):
        weights |= header
        if not any(name in header for name in names):
            raise header.reader.corrupt(f"it lacks {names[0]!r:.200}, which its index lists")
        is_from_torch |= dcp_safetensors.has_shards(header)
        listed += names
    if is_from_torch:
        sizes = _read_json(index, MAX_MIB).get("metadata")
        total = sum(tensor.nbytes for tensor in weights.values())
        if isinstance(sizes, dict) and sizes.get("total_size", total) != total:
            raise CheckpointError(
                f"The files of {index} hold only a part of what was saved: the ranks of torch's "
                "HuggingFaceStorageWriter write over each other unless save_distributed=True. "
                "Save it again with that."
            )
    if missing := [name for name in listed if name not in weights]:
        # As a tied head is in some folders. A model that needs one of these raises.
        warnings.warn(
            f"{index} lists {missing[0]!r:.200}, which is in none of its files.", stacklevel=2
        )
    return weights


def _warn_if_stale(single: AnyPath, index: AnyPath) -> None:
    with suppress(CheckpointError):
        files = [file for file, _ in read_shard_index(index)]
        if files != [single] and all(file.exists() for file in files):
            warnings.warn(
                f"{single} is read, as from_pretrained() would, and not the files of the "
                f"{index.name} beside it. Remove the older of the two, or name the index.",
                stacklevel=2,
            )


def iter_files(
    checkpoint: Checkpoint[LazyTensor], shard_bytes: int
) -> Iterator[tuple[str, Chunks]]:
    """Yield the name and bytes of each file. The last makes the folder a checkpoint.

    Only a single larger tensor can exceed ``shard_bytes``.
    """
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
    for name, table in checkpoint.documents.items():
        yield name, _format_json(table)
    weight_map: dict[str, str] = {}
    for number, entries in enumerate(shards, 1):
        numbering = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        yield (file := f"model{numbering}{_SUFFIX}"), safetensors.iter_file_bytes(entries)
        weight_map |= {entry.key: file for entry in entries}
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in weights.values())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        yield f"model{_SUFFIX}{_INDEX}", _format_json(index)


def _format_json(table: Any) -> list[bytes]:
    return [f"{json.dumps(table, indent=2)}\n".encode()]
