"""Reading a file at given offsets, with errors that name the file."""

from __future__ import annotations

import ctypes
import mmap
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import ClassVar

import torch

from backendmap.core.errors import CheckpointError

RESTORE = "Copy it again from where it came, or use an earlier checkpoint."

# An open file outlives a save over its folder. A thousand would use up the descriptors.
_MAX_OPEN_FILES = 256


def as_memoryview(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a contiguous tensor on the CPU. Keep the tensor while they are in use."""
    # torch has no buffer protocol, and numpy is not a dependency.
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def safe_sibling(index: Path, name: object) -> Path:
    """Return the file that an index names, which must be in the index's own folder."""
    if not (
        isinstance(name, str)
        and name.isprintable()
        and name not in ("", "..")
        and PureWindowsPath(name).name == name
        and len(name.encode()) < 256
    ):
        raise CheckpointError(
            f"{index} names the file {name!r:.100}, which is outside its folder or no file name. "
            "An index may name only the files beside it."
        )
    return index.parent / name


class FileReader:
    """Reads byte ranges of one regular file. Any failure is a ``CheckpointError``."""

    _open: ClassVar[weakref.WeakSet[FileReader]] = weakref.WeakSet()

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        with self._open_descriptor() as descriptor:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise CheckpointError(f"{path} is not a regular file. {RESTORE}")
            if len(self._open) < _MAX_OPEN_FILES:
                self._descriptor = os.dup(descriptor)
                self._open.add(self)
                weakref.finalize(self, os.close, self._descriptor)
        self.size = status.st_size

    @contextmanager
    def _open_descriptor(self) -> Iterator[int]:
        descriptor = self._descriptor
        try:
            if descriptor is None:
                descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would wait.
            yield descriptor
        except FileNotFoundError:
            raise CheckpointError(f"{self.path} is missing. {RESTORE}") from None
        except OSError as error:
            raise CheckpointError(f"{self.path} cannot be read: {error.strerror}.") from error
        finally:
            if descriptor is not None and self._descriptor != descriptor:
                os.close(descriptor)

    def truncated(self, needed: int) -> CheckpointError:
        """Return the error for a file that has fewer than ``needed`` bytes."""
        return CheckpointError(
            f"{self.path} is truncated: it has {self.size:,} bytes of {needed:,}. {RESTORE}"
        )

    def corrupt(self, cause: str) -> CheckpointError:
        """Return the error for a file with invalid contents."""
        return CheckpointError(f"{self.path} is corrupt: {cause}. {RESTORE}")

    def read_into(self, buffer: memoryview, start: int) -> None:
        stop = start + len(buffer)
        with self._open_descriptor() as descriptor:
            while buffer:
                count = os.preadv(descriptor, [buffer], stop - len(buffer))
                if not count:
                    self.size = os.fstat(descriptor).st_size
                    raise self.truncated(stop)
                buffer = buffer[count:]

    def read(self, start: int, length: int) -> bytearray:
        if start + length > self.size:
            raise self.truncated(start + length)
        data = bytearray(length)
        self.read_into(memoryview(data), start)
        return data

    def map_window(self, start: int, length: int) -> memoryview:
        """Memory-map a byte range. Only touched pages are read; the last reference unmaps it."""
        skipped = start % mmap.ALLOCATIONGRANULARITY
        with self._open_descriptor() as descriptor:
            self.size = os.fstat(descriptor).st_size
            if start + length > self.size:
                raise self.truncated(start + length)
            window = mmap.mmap(
                descriptor, skipped + length, access=mmap.ACCESS_COPY, offset=start - skipped
            )
        return memoryview(window)[skipped:]
