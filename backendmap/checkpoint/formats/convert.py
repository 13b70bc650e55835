"""From one format to another, one tensor at a time."""

from __future__ import annotations

import mmap
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import torch

from backendmap.checkpoint import checksums, commit, metadata, reading, serialization
from backendmap.checkpoint.formats import dcp, huggingface, nested_dict, pt
from backendmap.checkpoint.io import atomic
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.io.reader import FileReader
from backendmap.checkpoint.metadata import MetadataBuilder, PlannedTensor
from backendmap.checkpoint.state import Checkpoint, OptimizerState
from backendmap.layout.boxes import Box

FORMATS = (metadata.FORMAT, huggingface.FORMAT, dcp.FORMAT, pt.FORMAT)


@dataclass(eq=False)
class _Watched(LazyTensor):
    """A tensor that is checked when it is read, and then counted.

    With ``room``, it is read into that memory, and lasts only until the next is read.
    """

    inner: LazyTensor
    contents: Checkpoint[LazyTensor]
    advance: Callable[[int], None]
    room: mmap.mmap | None

    def __post_init__(self) -> None:
        self.dtype, self.shape = self.inner.dtype, self.inner.shape

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        return self.inner.spans(box)

    def fill(self, box: Box, target: torch.Tensor) -> None:
        if self.contents.files is not None:
            self.contents.files.check(self.spans(box))
        self.inner.fill(box, target)
        advance, self.advance = self.advance, lambda _: None
        advance(self.nbytes)

    def read(self, box: Box | None = None) -> torch.Tensor:
        if self.room is None or box is not None or not self.nbytes:
            return super().read(box)
        whole = torch.frombuffer(self.room, dtype=self.dtype, count=prod(self.shape))
        self.fill(Box.full(self.shape), whole.view(self.shape))
        return whole.view(self.shape)


def drop_unsupported(
    form: str, contents: Checkpoint[LazyTensor]
) -> tuple[Checkpoint[LazyTensor], list[str]]:
    """Return what a format has room for, and the names of what it has not."""
    if form == metadata.FORMAT:
        return contents, []
    dropped: dict[str, Any] = {"buffers": {}}
    if form != dcp.FORMAT:
        dropped |= {"optimizer": None, "extra": None, "modules": {}}
    if form != huggingface.FORMAT:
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
        if field in dropped and _is_set(getattr(contents, field))
    ]
    if contents.scales:
        lost.append("the LoRA's alpha (merge it, or use adapters.save)")
    if (
        form == dcp.FORMAT
        and _is_set(contents.extra)
        and not nested_dict.round_trips(contents.extra)
    ):
        lost.append("the extra state's empty dicts, or keys other than names and whole numbers")
    return replace(contents, **dropped), lost


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, dict) and not value)


def total_bytes(contents: Checkpoint[LazyTensor]) -> int:
    return sum(tensor.nbytes for tensor in set(serialization.lazy_tensors(contents.values())))


def _with(contents: Checkpoint[LazyTensor], change: Callable[[LazyTensor], Any]) -> Checkpoint[Any]:
    fields = serialization.map_leaves(contents.values(), LazyTensor, change)
    state = fields.pop("optimizer")
    return replace(contents, **fields, optimizer=state and OptimizerState(**state))


def convert(
    contents: Checkpoint[LazyTensor],
    target: Path,
    form: str,
    *,
    shard_bytes: int,
    advance: Callable[[int], None],
) -> None:
    """Write what ``kept_by`` left. ``target`` appears whole or not at all."""
    is_empty = target.is_dir() and form != pt.FORMAT and not any(target.iterdir())
    if (target.exists() or target.is_symlink()) and not is_empty:
        raise FileExistsError(f"{target} exists. Remove it, or name a new path.")
    if is_empty and (target.is_mount() or target.samefile(".")):
        raise FileExistsError(f"{target} is in use, and cannot be replaced. Name a path inside it.")
    reading.check_files(contents)
    # One stretch of memory for all, because the allocator would not reuse what they free.
    large = {tensor for _, tensor in contents.tensors()}
    reading.check_locations(large)
    room = mmap.mmap(-1, 1 + max((tensor.nbytes for tensor in large), default=0))
    watched = _with(
        contents, lambda t: _Watched(t, contents, advance, room if t in large else None)
    )
    target = target.resolve()
    atomic.make_folder(target.parent)
    draft = target.with_name(f".{target.name:.100}.{atomic.unique_token()}.draft")
    try:
        if form == pt.FORMAT:
            pt.write(draft, watched)
        else:
            draft.mkdir()
            if form == huggingface.FORMAT:
                huggingface.write(draft, watched, shard_bytes)
            else:
                (dcp.write if form == dcp.FORMAT else _write_ours)(draft, watched)
        atomic.fsync(draft)
        draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)
    atomic.fsync(target.parent)


def _write_ours(path: Path, contents: Checkpoint[LazyTensor]) -> None:
    def dealt(tensors: dict[str, LazyTensor]) -> dict[str, PlannedTensor]:
        return {name: PlannedTensor.by_first(tensor) for name, tensor in tensors.items()}

    whole: Checkpoint[Any] = replace(contents)
    whole.weights, whole.buffers = dealt(contents.weights), dealt(contents.buffers)
    if state := contents.optimizer:
        elements: Any = {name: dealt(own) for name, own in state.elements.items()}
        whole.optimizer = replace(state, elements=elements)
    draft = MetadataBuilder(whole)
    file = path / commit.file_name(0, atomic.unique_token())
    record = checksums.write_data_file(file, metadata.file_entries(draft.tensors))
    atomic.write_file(path / metadata.NAME, [draft.text([record])])
