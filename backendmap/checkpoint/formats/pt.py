"""A state dict in a file of ``torch.save``, as BMTrain and older transformers write it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from backendmap.checkpoint.contents import Contents
from backendmap.checkpoint.formats import archives, huggingface
from backendmap.core.errors import CheckpointError
from backendmap.files.source import Source, memory_of
from backendmap.files.stored import Box, Stored

FORMAT = "pt"
TITLE = "a file of torch.save"
SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")

_IN_A_FOLDER = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_WRAPPERS = ("model", "state_dict", "model_state_dict", "module")


def holds(path: Path) -> bool:
    if path.is_file():
        return (
            path.suffix.lower() in SUFFIXES
            or Source(path).read(0, min(2, path.stat().st_size)) == b"PK"
        )
    return any((path / name).is_file() for name in _IN_A_FOLDER)


def read(path: Path) -> Contents[Stored]:
    contents: Contents[Stored] = Contents(path, FORMAT, {})
    files = [path]
    if path.is_dir():
        single, listed = (path / name for name in _IN_A_FOLDER)
        files = [single] if single.is_file() else list(huggingface.shards_in(listed))
        contents.documents = huggingface.documents_in(path)
    first_names: dict[Stored, str] = {}
    for source in map(Source, files):
        for name, value in _state(source, archives.load(source, 0, source.size)).items():
            if not isinstance(value, Stored):
                contents.modules[name] = value
            elif first_names.setdefault(value, name) == name:
                contents.weights[name] = value
            else:
                contents.ties[name] = first_names[value]
    return contents


def _state(source: Source, value: Any) -> dict[str, Any]:
    inner = [value.get(key) for key in _WRAPPERS] if isinstance(value, dict) else []
    for state in (value, *inner):
        if (
            isinstance(state, dict)
            and state
            and all(
                isinstance(name, str)
                and (isinstance(item, Stored) or name.endswith("_extra_state"))
                for name, item in state.items()
            )
        ):
            return state
    raise CheckpointError(
        f"{source.path} holds no state dict: names with a tensor each, at the top or under "
        f"{', '.join(map(repr, _WRAPPERS))}. Save the model's weights alone."
    )


def write(path: Path, contents: Contents[Stored]) -> None:
    """torch writes the file with holes for the tensors, which are then filled one by one."""
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        state = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            for name, tensor in contents.weights.items()
        }
    state |= {alias: state[name] for alias, name in contents.ties.items()}
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(state, path)
    source = Source(path)
    holes = archives.load(source, 0, source.size)
    with path.open("r+b") as file:
        for name, tensor in contents.weights.items():
            for _, start, _ in holes[name].spans(Box.whole(tensor.shape)):
                file.seek(start, os.SEEK_SET)
                values = tensor.read()
                file.write(memory_of(values))
                del values
