"""A state dict in a file of ``torch.save``, as BMTrain and older transformers write it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import torch

from backendmap._compat.dispatch import fake_tensor_mode
from backendmap.checkpoint.formats import huggingface, nested_dict, quantization, torch_zip
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.io.reader import FileReader, as_memoryview
from backendmap.checkpoint.state import Checkpoint
from backendmap.core.paths import AnyPath
from backendmap.layout.boxes import Box

FORMAT = "pt"
OTHER_NAMES = ("bmt", "bmtrain")
TITLE = "a file of torch.save"
SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")

_FOLDER_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def is_checkpoint(path: AnyPath) -> bool:
    if path.is_file():
        return (
            path.suffix.lower() in SUFFIXES
            or FileReader(path).read(0, min(2, path.stat().st_size)) == b"PK"
        )
    return any((path / name).is_file() for name in _FOLDER_FILES)


def read(path: AnyPath, key: str | None) -> Checkpoint[LazyTensor]:
    """Open the weights, with their ties. ``key`` selects the model's state dict."""
    checkpoint: Checkpoint[LazyTensor] = Checkpoint(path, FORMAT, {})
    files: Iterable[AnyPath] = [path]
    if path.is_dir():
        single, index = (path / name for name in _FOLDER_FILES)
        shards = [(single, [])] if single.is_file() else huggingface.read_shard_index(index)
        files = (file for file, _ in shards)
        checkpoint.documents = huggingface.read_configs(path)
    first_names: dict[LazyTensor, str] = {}
    for reader in map(FileReader, files):
        state = torch_zip.load(reader, 0, reader.size)
        for name, value in nested_dict.pop_model_state(checkpoint, state, key).items():
            if nested_dict.is_extra_state(name):
                checkpoint.modules[name] = value
            elif first_names.setdefault(value, name) == name:
                checkpoint.weights[name] = value
            else:
                checkpoint.ties[name] = first_names[value]
        if rest := ", ".join(f"{skipped!r:.60}" for skipped in list(state)[:10]):
            checkpoint.remarks.append(
                f"Only weights are read from this format, and nothing of {rest}."
            )
    if checkpoint.documents:
        quantization.dequantize_checkpoint(checkpoint)
    return checkpoint


def write(path: Path, checkpoint: Checkpoint[LazyTensor]) -> None:
    """Write the weights: torch leaves holes for the tensors, which are then filled one by one."""
    with fake_tensor_mode():
        state = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            for name, tensor in checkpoint.weights.items()
        }
    state |= {alias: state[name] for alias, name in checkpoint.ties.items()}
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(state, path)
    reader = FileReader(path)
    holes = torch_zip.load(reader, 0, reader.size)
    with path.open("r+b") as file:
        for name, tensor in checkpoint.weights.items():
            for _, start, _ in holes[name].spans(Box.full(tensor.shape)):
                file.seek(start, os.SEEK_SET)
                values = tensor.read()
                file.write(as_memoryview(values))
                del values
