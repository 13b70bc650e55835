"""Opening a checkpoint of any format in one process."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from backendmap.checkpoint import commit, metadata, serialization
from backendmap.checkpoint.formats import huggingface
from backendmap.checkpoint.io.lazy_tensor import ChunkedTensor, LazyTensor
from backendmap.checkpoint.io.reader import ByteRange, prefetch
from backendmap.checkpoint.retrying import retry_if_replaced
from backendmap.checkpoint.state import Checkpoint
from backendmap.core.errors import CheckpointError
from backendmap.core.messages import suggest
from backendmap.core.paths import AnyPath, RemotePath, as_path_or_url
from backendmap.distributed import background
from backendmap.layout.boxes import Box

# How much of a store is on the local disk at once while all of it is verified.
_BATCH_BYTES = 256 << 20


class LazyStateDict(Mapping[str, torch.Tensor]):
    """The ``state_dict()`` of the logical model. Each lookup reads and verifies one full tensor."""

    def __init__(self, path: AnyPath) -> None:
        self._path, self._has_read = path, False
        self._checkpoint = retry_if_replaced(index_path(path), self._open)
        self._weights = self._checkpoint.weights_with_aliases()

    def _open(self) -> Checkpoint[LazyTensor]:
        checkpoint = open_checkpoint(self._path)
        check_files(checkpoint)
        return checkpoint

    def _is_replaced(self) -> bool:
        return self._checkpoint.files is not None and self._checkpoint.files.is_replaced()

    def _read(self, select: Callable[[], Any]) -> Any:
        """Read a value. Only the first may follow a save, so that two are never mixed."""

        def reopen_and_read() -> Any:
            checkpoint = self._open()
            weights = checkpoint.weights_with_aliases()
            if [*weights, *checkpoint.modules] != list(self):
                raise replaced
            self._checkpoint, self._weights = checkpoint, weights
            return read_checked(checkpoint, select())

        try:
            value = read_checked(self._checkpoint, select())
        except CheckpointError as error:
            if not self._is_replaced():
                raise
            replaced = CheckpointError(
                f"{self._checkpoint.path} has been saved over or deleted since read() opened it. "
                f"Call read() again. The old checkpoint fails with: {error}"
            )
            if self._has_read:
                raise replaced from None
            value = retry_if_replaced(index_path(self._path), reopen_and_read)
        self._has_read = True
        return value

    @property
    def extra(self) -> Any:
        """The ``extra`` that was passed to ``save``."""
        return self._read(lambda: self._checkpoint.extra)

    def __getitem__(self, name: str) -> torch.Tensor:
        if name in self._checkpoint.modules:
            return self._read(lambda: self._checkpoint.modules[name])
        if name not in self._weights:
            raise KeyError(f"{self._checkpoint.path} has no {name!r}.{suggest(name, list(self))}")
        return self._read(lambda: self._weights[name])

    def __contains__(self, name: object) -> bool:
        return name in self._weights or name in self._checkpoint.modules

    def __iter__(self) -> Iterator[str]:
        return iter([*self._weights, *self._checkpoint.modules])

    def __len__(self) -> int:
        return len(self._weights) + len(self._checkpoint.modules)

    def __repr__(self) -> str:
        return f"<{len(self)} weights in {self._checkpoint.path}>"


def read(path: str | os.PathLike[str]) -> LazyStateDict:
    """Open a checkpoint as a lazy mapping of names to full CPU tensors. Never communicates.

    No model is needed. A tensor is read, and its checksums verified, each time it is looked up.

    Args:
        path: a folder or URL from `save` or from transformers' ``save_pretrained``.

    Returns:
        A read-only mapping like the unsharded model's ``state_dict()``. Its attribute ``extra``
        is the ``extra`` that was passed to `save`.

    Raises:
        FileNotFoundError: ``path`` does not exist.
        CheckpointError: ``path`` holds no checkpoint, a pickle or a newer format, or a file is
            missing, truncated or corrupt. Corrupt tensor data raises at the lookup. So does a
            checkpoint in a store that a save has replaced since an earlier lookup.
        TypeError: ``path`` is not a path.
        OSError: the store refuses or is down.
        ImportError: fsspec's driver for the URL is not installed.

    Examples:
        ```python
        import torch
        from backendmap import checkpoint

        checkpoint.save("run", torch.nn.Linear(2, 3), extra={"step": 7})
        weights = checkpoint.read("run")
        assert weights["weight"].shape == (3, 2) and weights.extra == {"step": 7}
        ```
    """
    background.wait()
    return LazyStateDict(as_path_or_url(path))


def index_path(path: AnyPath) -> AnyPath:
    """Return the file whose replacement commits a save to ``path``."""
    return path if path.name == metadata.NAME and path.is_file() else path / metadata.NAME


def check_files(checkpoint: Checkpoint[LazyTensor], subset: slice = slice(None)) -> None:
    """Raise if a data file, of those in ``subset``, is missing or has the wrong size."""
    if checkpoint.files is not None:
        checkpoint.files.open_readers(range(len(checkpoint.files.records))[subset])


def locate_boxes(
    checkpoint: Checkpoint[LazyTensor], boxes: Iterable[tuple[LazyTensor, Box]]
) -> list[ByteRange]:
    """Return the boxes' byte ranges. Raise unless the files hold them as the index says."""
    boxes = list(boxes)
    if checkpoint.files is not None and isinstance(checkpoint.path, RemotePath):
        checkpoint.files.open_headers(
            tensor.file_numbers[chunk]
            for tensor, box in boxes
            if isinstance(tensor, ChunkedTensor) and tensor.file_numbers
            for chunk, _, _ in tensor.chunks.overlaps(box)
        )
    return [byte_range for tensor, box in boxes for byte_range in tensor.spans(box)]


def full_boxes(value: Any) -> list[tuple[LazyTensor, Box]]:
    """Return a tensor, or each in a nested container, with the box that is all of it."""
    return [(tensor, Box.full(tensor.shape)) for tensor in serialization.lazy_tensors(value)]


@contextmanager
def verified(checkpoint: Checkpoint[LazyTensor], ranges: list[ByteRange]) -> Iterator[None]:
    """Verify the checksums of byte ranges. The body reads them without downloading them again."""
    files = checkpoint.files
    with prefetch(files.whole_blocks(ranges) if files else ranges):
        if files is not None:
            files.check(ranges)
        yield


def check_tensors(checkpoint: Checkpoint[LazyTensor], value: Any) -> None:
    """Raise if a tensor, or one in a nested container, is missing or corrupt."""
    ranges = locate_boxes(checkpoint, full_boxes(value))
    if checkpoint.files is None:
        return
    ranges.sort(key=lambda each: (each[0].path.name, each[1]))
    for _, batch in groupby(ranges, lambda each: (each[0], each[1] // _BATCH_BYTES)):
        with verified(checkpoint, list(batch)):
            pass


def read_checked(checkpoint: Checkpoint[LazyTensor], value: Any) -> Any:
    """Verify and read a tensor, or all tensors in a nested container."""
    with verified(checkpoint, locate_boxes(checkpoint, full_boxes(value))):
        return serialization.read_lazy_tensors(value)


def warn_if_both_formats(folder: AnyPath) -> None:
    """Warn if a checkpoint's folder also holds Hugging Face weights. A store is asked once."""
    if not isinstance(folder, RemotePath) or any(folder.glob("*model*.safetensors*")):
        huggingface.warn_if_both_formats(folder)


def open_checkpoint(
    location: object, *, pickles: bool = False, key: str | None = None
) -> Checkpoint[LazyTensor]:
    """Detect a checkpoint's format from its files, and open it without reading any tensor.

    Formats that contain a pickle are opened only with ``pickles``. They may hold several state
    dicts, of which ``key`` selects one.
    """
    path = as_path_or_url(location)
    if (index := index_path(path)).is_file():
        warn_if_both_formats(index.parent)
        return metadata.read_metadata(index)
    if not path.exists():
        is_link = isinstance(path, Path) and path.is_symlink()
        cause = f": it is a dangling link to {os.readlink(str(path))}" if is_link else ""
        raise FileNotFoundError(f"There is no checkpoint at {path}{cause}.")
    if path.is_dir() and commit.checkpoint_files(path) and not huggingface.is_checkpoint(path):
        raise CheckpointError(
            f"{path / metadata.NAME} is missing: the first save to this folder has not finished, "
            "or the file was not copied. Use an earlier checkpoint."
        )
    if huggingface.is_checkpoint(path):
        return huggingface.read(path)
    from backendmap.checkpoint.formats import dcp, pt

    for file_format in (dcp, pt):
        if file_format.is_checkpoint(path):
            if pickles:
                return file_format.read(path, key)
            raise CheckpointError(
                f"{path} is {file_format.TITLE}, which holds a pickle, and loading opens none. "
                f"Run `backendmap convert {path} NEW_FOLDER` first."
            )
    raise CheckpointError(
        f"{path} holds no checkpoint: it has no {metadata.NAME}, no model.safetensors and no "
        ".metadata. For an adapter, use adapters.load(); for a run's folder, checkpoint.latest()."
    )
