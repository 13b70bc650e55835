"""Opening a checkpoint of any format in one process."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from backendmap.checkpoint import commit, metadata, serialization
from backendmap.checkpoint.checksums import Span
from backendmap.checkpoint.formats import huggingface
from backendmap.checkpoint.io import atomic
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.state import Checkpoint
from backendmap.core.errors import CheckpointError
from backendmap.core.messages import suggest
from backendmap.distributed import background
from backendmap.layout.boxes import Box


class LazyStateDict(Mapping[str, torch.Tensor]):
    """The ``state_dict()`` of the plain model. Each lookup reads and checks one whole tensor."""

    def __init__(self, contents: Checkpoint[LazyTensor]) -> None:
        self._contents, self._named = contents, contents.named()

    @property
    def extra(self) -> Any:
        """What ``save`` was given as ``extra``."""
        return read_checked(self._contents, self._contents.extra)

    def __getitem__(self, name: str) -> torch.Tensor:
        if name in self._contents.modules:
            return read_checked(self._contents, self._contents.modules[name])
        if name not in self._named:
            raise KeyError(f"{self._contents.path} has no {name!r}.{suggest(name, list(self))}")
        return read_checked(self._contents, self._named[name])

    def __contains__(self, name: object) -> bool:
        return name in self._named or name in self._contents.modules

    def __iter__(self) -> Iterator[str]:
        return iter([*self._named, *self._contents.modules])

    def __len__(self) -> int:
        return len(self._named) + len(self._contents.modules)

    def __repr__(self) -> str:
        return f"<{len(self)} weights in {self._contents.path}>"


def read(path: str | os.PathLike[str]) -> LazyStateDict:
    """Return a lazy mapping of names to whole tensors on the CPU. Never communicates."""
    background.wait()
    contents = open_checkpoint(path)
    while True:
        try:
            check_files(contents)
        except CheckpointError:
            # Another process may have saved over it just now. Files that are open stay readable.
            earlier, contents = contents.files, open_checkpoint(path)
            if not (earlier and contents.files) or contents.files.checksum == earlier.checksum:
                raise
        else:
            return LazyStateDict(contents)


def check_files(contents: Checkpoint[LazyTensor], share: slice = slice(None)) -> None:
    """Raise if a file is missing or has another size."""
    if contents.files is not None:
        for number in range(len(contents.files.records))[share]:
            contents.files.source(number)


def check_locations(tensors: Iterable[LazyTensor]) -> list[Span]:
    """Raise unless the files have these tensors as the index says. Return where they lie."""
    return [span for tensor in tensors for span in tensor.spans(Box.full(tensor.shape))]


def check_tensors(contents: Checkpoint[LazyTensor], value: Any) -> None:
    """Raise if a tensor, or one in a plain value, is not there or not as it was saved."""
    spans = check_locations(serialization.lazy_tensors(value))
    if contents.files is not None:
        contents.files.check(spans)


def read_checked(contents: Checkpoint[LazyTensor], value: Any) -> Any:
    check_tensors(contents, value)
    return serialization.read_lazy_tensors(value)


def open_checkpoint(
    given: object, *, pickles: bool = False, key: str | None = None
) -> Checkpoint[LazyTensor]:
    """Tell the format from the files. Those that hold a pickle are opened only with ``pickles``.

    Those may hold several state dicts, of which ``key`` names one.
    """
    path = atomic.as_path(given)
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    if path.name == metadata.NAME and path.is_file():
        path = path.parent
    if (path / metadata.NAME).is_file():
        huggingface.warn_if_both_formats(path)
        return metadata.read_metadata(path / metadata.NAME)
    if path.is_dir() and commit.checkpoint_files(path) and not huggingface.is_checkpoint(path):
        raise CheckpointError(
            f"{path / metadata.NAME} is missing: the first save to this folder has not finished, or "
            "the file was not copied. Use an earlier checkpoint."
        )
    if huggingface.is_checkpoint(path):
        return huggingface.read(path)
    from backendmap.checkpoint.formats import dcp, pt

    for form in (dcp, pt):
        if form.is_checkpoint(path):
            if pickles:
                return form.read(path, key)
            raise CheckpointError(
                f"{path} is {form.TITLE}, which holds a pickle, and loading opens none. "
                f"Run `backendmap convert {path} NEW_FOLDER` first."
            )
    raise CheckpointError(
        f"{path} holds no checkpoint: it has no {metadata.NAME}, no model.safetensors and no "
        ".metadata. For an adapter, use adapters.load()."
    )
