"""Reading a file at given offsets, with errors that name the file."""

from __future__ import annotations

import ctypes
import mmap
import os
import stat
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PureWindowsPath
from typing import ClassVar, TypeVar, cast

import torch

from backendmap.checkpoint.io.download import Download, RemoteFile, map_concurrently
from backendmap.checkpoint.progress import Advance, ignore, progress_bar
from backendmap.core.errors import CheckpointError
from backendmap.core.paths import AnyPath, RemotePath, RemoteStatus

PathT = TypeVar("PathT", bound=AnyPath)

RESTORE = "Copy it again from where it came, or use an earlier checkpoint."

# An open file outlives a save over its folder. A thousand would use up the descriptors.
_MAX_OPEN_FILES = 256


def as_memoryview(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a contiguous tensor on the CPU. Keep the tensor while they are in use."""
    # torch has no buffer protocol, and numpy is not a dependency.
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def safe_sibling(index: PathT, name: object) -> PathT:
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
    return cast(PathT, index.parent / name)


class FileReader:
    """Reads byte ranges of one regular file, here or in a store.

    Any failure is a ``CheckpointError``, except that a store's refusal or outage is an ``OSError``.

    Attributes:
        advance: is called with the number of bytes of each read.
    """

    _open: ClassVar[weakref.WeakSet[FileReader]] = weakref.WeakSet()

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self.advance: Advance = ignore
        self.remote: RemoteFile | None = None
        self._descriptor: int | None = None
        if isinstance(path, RemotePath):
            with self._name_if_missing():
                self.remote = RemoteFile(path)
            self._set_size(self.remote.status)
            return
        with self._open_descriptor() as descriptor:
            self._set_size(os.fstat(descriptor))
            if len(self._open) < _MAX_OPEN_FILES:
                self._descriptor = os.dup(descriptor)
                self._open.add(self)
                weakref.finalize(self, os.close, self._descriptor)

    def _set_size(self, status: os.stat_result | RemoteStatus) -> None:
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{self.path} is not a regular file. {RESTORE}")
        self.size = status.st_size

    @contextmanager
    def _name_if_missing(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self.missing() from None

    @contextmanager
    def _open_descriptor(self) -> Iterator[int]:
        descriptor = self._descriptor
        try:
            if descriptor is None:
                flags = os.O_RDONLY | os.O_NONBLOCK  # A pipe would wait.
                descriptor = os.open(str(self.path), flags)
            yield descriptor
        except FileNotFoundError:
            raise self.missing() from None
        except OSError as error:
            raise CheckpointError(f"{self.path} cannot be read: {error.strerror}.") from error
        finally:
            if descriptor is not None and self._descriptor != descriptor:
                os.close(descriptor)

    def missing(self) -> CheckpointError:
        """Return the error for a file that is not there."""
        return CheckpointError(f"{self.path} is missing. {RESTORE}")

    def truncated(self, needed: int) -> CheckpointError:
        """Return the error for a file that has fewer than ``needed`` bytes."""
        return CheckpointError(
            f"{self.path} is truncated: it has {self.size:,} bytes of {needed:,}. {RESTORE}"
        )

    def corrupt(self, cause: str) -> CheckpointError:
        """Return the error for a file with invalid contents."""
        # Parsers such as zipfile take a failed read for a bad file.
        if self.remote is not None and self.remote.failure is not None:
            raise self.remote.failure
        return CheckpointError(f"{self.path} is corrupt: {cause}. {RESTORE}")

    def read_into(self, buffer: memoryview, start: int) -> None:
        stop = start + len(buffer)
        if self.remote is None:
            with self._open_descriptor() as descriptor:
                if not _read_fully(descriptor, buffer, start):
                    self.size = os.fstat(descriptor).st_size
                    raise self.truncated(stop)
        elif stop > self.size:
            raise self.truncated(stop)
        elif copy := self.remote.find_copy(start, stop):
            _read_fully(copy[0].descriptor, buffer, copy[1])
        else:
            with self._name_if_missing():
                self.remote.read_into(buffer, start)
        self.advance(len(buffer))

    def read(self, start: int, length: int) -> bytearray:
        if start + length > self.size:
            raise self.truncated(start + length)
        data = bytearray(length)
        self.read_into(memoryview(data), start)
        return data

    def map_window(self, start: int, length: int) -> memoryview:
        """Memory-map a byte range. Only touched pages are read; the last reference unmaps it."""
        if self.remote is None:
            with self._open_descriptor() as descriptor:
                self.size = os.fstat(descriptor).st_size
                if start + length > self.size:
                    raise self.truncated(start + length)
                window = _map(descriptor, start, length)
        elif copy := self.remote.find_copy(start, start + length):
            window = _map(copy[0].descriptor, copy[1], length)
        else:
            return memoryview(self.read(start, length))
        self.advance(length)
        return window


def _read_fully(descriptor: int, buffer: memoryview, start: int) -> bool:
    """Fill a buffer, and return whether the file had that many bytes."""
    while buffer:
        if not (count := os.preadv(descriptor, [buffer], start)):
            return False
        buffer, start = buffer[count:], start + count
    return True


def _map(descriptor: int, start: int, length: int) -> memoryview:
    skipped = start % mmap.ALLOCATIONGRANULARITY
    window = mmap.mmap(
        descriptor, skipped + length, access=mmap.ACCESS_COPY, offset=start - skipped
    )
    return memoryview(window)[skipped:]


ByteRange = tuple[FileReader, int, int]


@contextmanager
def prefetch(ranges: Iterable[ByteRange], *, progress: bool = False) -> Iterator[None]:
    """Download those ranges that are in a store, so that the body reads them with no request.

    Whatever then happens to the store, they stay readable. Without room for them, only warn.
    """
    wanted: dict[RemoteFile, list[tuple[int, int]]] = {}
    readers: dict[RemoteFile, FileReader] = {}
    for reader, start, stop in ranges:
        if reader.remote is not None and start < stop and not reader.remote.find_copy(start, stop):
            if stop > reader.size:
                raise reader.truncated(stop)
            wanted.setdefault(reader.remote, []).append((start, stop))
            readers[reader.remote] = reader
    download = Download(wanted)
    if wanted and not download.reserve():
        warnings.warn(
            f"{tempfile.gettempdir()} has no room for what is read from the store. It is read "
            "piece by piece instead, which is slower, and an outage can then interrupt a load. "
            "Set TMPDIR to a larger disk.",
            stacklevel=4,
        )
        wanted = {}
    if wanted:
        with progress_bar("Downloading", download.size, enabled=progress) as advance:

            def fetch(request: tuple[RemoteFile, int, int, int]) -> None:
                file, start, stop, offset = request
                with readers[file]._name_if_missing():
                    download.write(file.fetch(start, stop), offset)
                advance(stop - start)

            map_concurrently(fetch, download.requests())
    for file in wanted:
        file.downloads.append(download)
    try:
        yield
    finally:
        for file in wanted:
            file.downloads.remove(download)
