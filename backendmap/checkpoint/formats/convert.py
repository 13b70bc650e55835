"""Converting a checkpoint to another format, one tensor at a time."""

from __future__ import annotations

import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch

from backendmap.checkpoint import checksums, commit, metadata, reading, remote_commit, serialization
from backendmap.checkpoint.formats import dcp, huggingface, nested_dict, pt, quantization
from backendmap.checkpoint.io import atomic, upload
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.io.reader import FileReader
from backendmap.checkpoint.metadata import MetadataBuilder, PlannedTensor
from backendmap.checkpoint.state import Checkpoint, OptimizerState
from backendmap.core.paths import AnyPath, RemotePath
from backendmap.layout.boxes import Box

FORMATS = (metadata.FORMAT, huggingface.FORMAT, dcp.FORMAT, pt.FORMAT)

_CHUNK_BYTES = 4 << 20


@dataclass(eq=False)
class _CheckedTensor(LazyTensor):
    """A tensor that verifies its checksums when it is read, and then reports progress.

    With ``buffer``, it is read into that memory, and stays valid only until the next is read.
    """

    inner: LazyTensor
    checkpoint: Checkpoint[LazyTensor]
    advance: Callable[[int], None]
    buffer: mmap.mmap | None

    def __post_init__(self) -> None:
        self.dtype, self.shape = self.inner.dtype, self.inner.shape

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        return self.inner.spans(box)

    def fill(self, box: Box, target: torch.Tensor) -> None:
        with reading.verified(self.checkpoint, list(self.spans(box))):
            self.inner.fill(box, target)
        advance, self.advance = self.advance, lambda _: None
        advance(self.nbytes)

    def read(self, box: Box | None = None) -> torch.Tensor:
        if self.buffer is None or box is not None or not self.nbytes:
            return super().read(box)
        full = torch.frombuffer(self.buffer, dtype=self.dtype, count=prod(self.shape))
        self.fill(Box.full(self.shape), full.view(self.shape))
        return full.view(self.shape)


def drop_unsupported(
    target_format: str, checkpoint: Checkpoint[LazyTensor]
) -> tuple[Checkpoint[LazyTensor], list[str]]:
    """Return the part of a checkpoint that a format can hold, and the names of what it cannot."""
    if target_format == metadata.FORMAT:
        return checkpoint, []
    dropped: dict[str, Any] = {"buffers": {}, "rank_states": [], "loaders": []}
    if target_format != dcp.FORMAT:
        dropped |= {"optimizer": None, "extra": None, "modules": {}}
    if target_format != huggingface.FORMAT:
        dropped |= {"documents": {}}
    titles = {
        "optimizer": "the optimizer's state",
        "extra": "the extra state",
        "modules": "the modules' extra state",
        "documents": "transformers' config",
    }
    lost = [
        title
        for field, title in titles.items()
        if field in dropped and _is_set(getattr(checkpoint, field))
    ]
    if checkpoint.excluded:
        lost.append("the list of frozen parameters that were left out, so it is not a whole model")
    if checkpoint.loaders:
        lost.append("the state of the data loaders and random generators")
    if checkpoint.token_indices:
        lost.append("the ids of the trainable tokens")
    if checkpoint.loss_scale:
        lost.append("the loss scale")
    if checkpoint.scales:
        lost.append("the LoRA's alpha (merge it, or use adapters.save)")
    if (
        target_format == dcp.FORMAT
        and _is_set(checkpoint.extra)
        and not nested_dict.round_trips(checkpoint.extra)
    ):
        lost.append("the extra state's empty dicts, or keys other than names and integers")
    return replace(checkpoint, **dropped), lost


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, dict) and not value)


def total_bytes(checkpoint: Checkpoint[LazyTensor]) -> int:
    """Return the size of a checkpoint's distinct tensors."""
    return sum(tensor.nbytes for tensor in set(serialization.lazy_tensors(checkpoint.values())))


def _map_tensors(
    checkpoint: Checkpoint[LazyTensor], function: Callable[[LazyTensor], Any]
) -> Checkpoint[Any]:
    fields = serialization.map_leaves(checkpoint.values(), LazyTensor, function)
    state = fields.pop("optimizer")
    return replace(checkpoint, **fields, optimizer=state and OptimizerState(**state))


def convert(
    checkpoint: Checkpoint[LazyTensor],
    target: AnyPath,
    target_format: str,
    *,
    shard_bytes: int,
    advance: Callable[[int], None],
) -> None:
    """Write the result of ``drop_unsupported``. ``target`` appears complete or not at all.

    ``advance`` is called with the size in bytes of each tensor that has been read.
    """
    is_empty = target.is_dir() and target_format != pt.FORMAT and not any(target.iterdir())
    if (target.exists() or target.is_symlink()) and not is_empty:
        raise FileExistsError(f"{target} exists. Remove it, or name a new path.")
    if is_empty and isinstance(target, Path) and (target.is_mount() or target.samefile(".")):
        raise FileExistsError(f"{target} is in use, and cannot be replaced. Name a path inside it.")
    reading.check_files(checkpoint)
    quantization.check_readable(checkpoint.weights.values())
    # One buffer for all tensors, because the allocator would not reuse the memory that they free.
    top_level = {tensor for _, tensor in checkpoint.tensors()}
    reading.locate_boxes(checkpoint, reading.full_boxes(list(top_level)))
    buffer = mmap.mmap(-1, 1 + max((tensor.nbytes for tensor in top_level), default=0))
    checked = _map_tensors(
        checkpoint,
        lambda t: _CheckedTensor(t, checkpoint, advance, buffer if t in top_level else None),
    )
    if isinstance(target, RemotePath):
        _write_to_store(target, target_format, checked, shard_bytes)
    else:
        _write_to_disk(target.resolve(), target_format, checked, shard_bytes)


def _write_to_disk(
    target: Path, target_format: str, checked: Checkpoint[LazyTensor], shard_bytes: int
) -> None:
    atomic.make_folder(target.parent)
    temporary = target.with_name(f".{target.name:.100}.{atomic.unique_token()}.draft")
    try:
        if target_format == pt.FORMAT:
            pt.write(temporary, checked)
        else:
            temporary.mkdir()
            if target_format == huggingface.FORMAT:
                for name, chunks in huggingface.iter_files(checked, shard_bytes):
                    atomic.write_file(temporary / name, chunks)
            elif target_format == dcp.FORMAT:
                dcp.write(temporary, checked)
            else:
                _write_backendmap(temporary, checked)
        atomic.fsync(temporary)
        temporary.replace(target)
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary, ignore_errors=True)
        temporary.unlink(missing_ok=True)
    atomic.fsync(target.parent)


def _write_to_store(
    target: RemotePath, target_format: str, checked: Checkpoint[LazyTensor], shard_bytes: int
) -> None:
    if target_format == metadata.FORMAT:
        _write_backendmap(target, checked)
    elif target_format == huggingface.FORMAT:
        upload.write_files(target, huggingface.iter_files(checked, shard_bytes))
    else:
        # torch's writers need files that they can seek in and rename.
        with tempfile.TemporaryDirectory() as folder:
            if target_format == pt.FORMAT:
                pt.write(Path(folder, target.name), checked)
                target = target.parent
            else:
                dcp.write(Path(folder), checked)
            # Sorted so that .metadata comes last.
            files = sorted(Path(folder).iterdir(), reverse=True)
            upload.write_files(target, ((file.name, _iter_chunks(file)) for file in files))


def _iter_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")


def _write_backendmap(path: AnyPath, checkpoint: Checkpoint[LazyTensor]) -> None:
    def plan_tensors(tensors: dict[str, LazyTensor]) -> dict[str, PlannedTensor]:
        return {name: PlannedTensor.on_first_rank(tensor) for name, tensor in tensors.items()}

    planned: Checkpoint[Any] = replace(checkpoint)
    planned.weights, planned.buffers = (
        plan_tensors(checkpoint.weights),
        plan_tensors(checkpoint.buffers),
    )
    planned.rank_states = list(map(PlannedTensor.on_first_rank, checkpoint.rank_states))
    if state := checkpoint.optimizer:
        elements: Any = {name: plan_tensors(tensors) for name, tensors in state.elements.items()}
        planned.optimizer = replace(state, elements=elements)
    builder = MetadataBuilder(planned)
    with remote_commit.begin_save(path) as save:
        file = path / commit.file_name(0, save.token)
        record = checksums.write_data_file(file, metadata.file_entries(builder.tensors))
        save.commit(builder.text([record]), [record])
