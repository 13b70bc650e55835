"""Opening a checkpoint of any format in one process."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from backendmap.checkpoint import commit, metadata, serialization
from backendmap.checkpoint.checksums import ByteRange
from backendmap.checkpoint.formats import huggingface
from backendmap.checkpoint.io import atomic
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.state import Checkpoint
from backendmap.core.errors import CheckpointError
from backendmap.core.messages import suggest
from backendmap.distributed import background
from backendmap.layout.boxes import Box


class LazyStateDict(Mapping[str, torch.Tensor]):
    """The ``state_dict()`` of the logical model. Each lookup reads and verifies one full tensor."""

    def __init__(self, checkpoint: Checkpoint[LazyTensor]) -> None:
        self._checkpoint, self._weights = checkpoint, checkpoint.weights_with_aliases()

    @property
    def extra(self) -> Any:
        """The ``extra`` that was passed to ``save``."""
        return read_checked(self._checkpoint, self._checkpoint.extra)

    def __getitem__(self, name: str) -> torch.Tensor:
        if name in self._checkpoint.modules:
            return read_checked(self._checkpoint, self._checkpoint.modules[name])
        if name not in self._weights:
            raise KeyError(f"{self._checkpoint.path} has no {name!r}.{suggest(name, list(self))}")
        return read_checked(self._checkpoint, self._weights[name])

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
        path: a folder from `save` or from transformers' ``save_pretrained``.

    Returns:
        A read-only mapping like the unsharded model's ``state_dict()``. Its attribute ``extra``
        is the ``extra`` that was passed to `save`.

    Raises:
        FileNotFoundError: ``path`` does not exist.
        CheckpointError: ``path`` holds no checkpoint, a pickle or a newer format, or a file is
            missing, truncated or corrupt. Corrupt tensor data raises at the lookup.
        TypeError: ``path`` is not a path.
        ValueError: ``path`` is a URL.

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
    checkpoint = open_checkpoint(path)
    while True:
        try:
            check_files(checkpoint)
        except CheckpointError:
            # Another process may have saved over it just now. Files that are open stay readable.
            old_files, checkpoint = checkpoint.files, open_checkpoint(path)
            if (
                not (old_files and checkpoint.files)
                or checkpoint.files.checksum == old_files.checksum
            ):
                raise
        else:
            return LazyStateDict(checkpoint)


def check_files(checkpoint: Checkpoint[LazyTensor], subset: slice = slice(None)) -> None:
    """Raise if a data file, of those in ``subset``, is missing or has the wrong size."""
    if checkpoint.files is not None:
        for number in range(len(checkpoint.files.records))[subset]:
            checkpoint.files.open_reader(number)


def check_locations(tensors: Iterable[LazyTensor]) -> list[ByteRange]:
    """Return the tensors' byte ranges. Raise unless the files hold them as the index says."""
    return [byte_range for tensor in tensors for byte_range in tensor.spans(Box.full(tensor.shape))]


def check_tensors(checkpoint: Checkpoint[LazyTensor], value: Any) -> None:
    """Raise if a tensor, or one in a nested container, is missing or corrupt."""
    ranges = check_locations(serialization.lazy_tensors(value))
    if checkpoint.files is not None:
        checkpoint.files.check(ranges)


def read_checked(checkpoint: Checkpoint[LazyTensor], value: Any) -> Any:
    """Verify and read a tensor, or all tensors in a nested container."""
    check_tensors(checkpoint, value)
    return serialization.read_lazy_tensors(value)


def open_checkpoint(
    location: object, *, pickles: bool = False, key: str | None = None
) -> Checkpoint[LazyTensor]:
    """Detect a checkpoint's format from its files, and open it without reading any tensor.

    Formats that contain a pickle are opened only with ``pickles``. They may hold several state
    dicts, of which ``key`` selects one.
    """
    path = atomic.as_path(location)
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    if path.name == metadata.NAME and path.is_file():
        path = path.parent
    if (path / metadata.NAME).is_file():
        huggingface.warn_if_both_formats(path)
        return metadata.read_metadata(path / metadata.NAME)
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
        ".metadata. For an adapter, use adapters.load()."
    )
