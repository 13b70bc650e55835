"""Reading byte ranges from an object store, with few requests and many at once."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from backendmap.core.errors import CheckpointError
from backendmap.core.paths import RemotePath, error_code

T = TypeVar("T")
R = TypeVar("R")

# botocore keeps ten connections. Their product with the next is the memory of a download.
_REQUESTS = 8
_REQUEST_BYTES = 8 << 20
# A gap of this size takes less time to read than a request does to start.
_GAP_BYTES = 64 << 10
# Headers are parsed in small steps.
_READ_AHEAD_BYTES = 32 << 10
_ALIGNMENT = 64


def map_concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Call a function that waits for the network on each item. The first error stops the rest."""
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(_REQUESTS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _split(start: int, stop: int) -> list[tuple[int, int]]:
    return [(at, min(at + _REQUEST_BYTES, stop)) for at in range(start, stop, _REQUEST_BYTES)]


def _merge(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1] + _GAP_BYTES:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged


class RemoteFile:
    """One version of a file in a store. Several threads may read it.

    Attributes:
        failure: the error of the last request, if that failed.
    """

    def __init__(self, path: RemotePath) -> None:
        self.path, self.status = path, path.stat()
        self.downloads: list[Download] = []
        self.failure: OSError | None = None
        self._ahead = 0, b""

    def fetch(self, start: int, stop: int) -> bytes:
        """Return a byte range, from one request."""
        try:
            data = self.path.retry_read(lambda fs: self._request(fs, start, stop))
            is_same = self.path.is_s3 or self.path.stat().version == self.status.version
        except OSError as error:
            if error_code(error) != "PreconditionFailed":
                self.failure = error
                raise
            is_same = False
        self.failure = None
        if not is_same:
            raise CheckpointError(f"{self.path} was replaced while it was read. Open it again.")
        if len(data) != stop - start:
            raise OSError(
                f"{self.path} gave {len(data):,} bytes for a range of {stop - start:,}. Its server "
                "must answer requests for byte ranges; or copy it to a local folder."
            )
        return data

    def _request(self, fs: Any, start: int, stop: int) -> bytes:
        if not self.path.is_s3:
            return fs.cat_file(self.path.url, start=start, end=stop)
        from fsspec.asyn import sync

        # s3fs's cat_file takes no condition, and would mix the ranges of two versions.
        bucket, key, _ = fs.split_path(self.path.url)
        options = {"Range": f"bytes={start}-{stop - 1}", "IfMatch": self.status.version}
        body = fs.call_s3("get_object", Bucket=bucket, Key=key, **options, **fs.req_kw)["Body"]

        async def read() -> bytes:
            try:
                return await body.read()
            finally:
                body.close()

        return sync(fs.loop, read)

    def read_into(self, buffer: memoryview, start: int) -> None:
        stop = start + len(buffer)
        if len(buffer) < _READ_AHEAD_BYTES:
            at, data = self._ahead
            if buffer and not at <= start <= stop <= at + len(data):
                at, data = (
                    start,
                    self.fetch(start, min(start + _READ_AHEAD_BYTES, self.status.st_size)),
                )
                self._ahead = at, data
            buffer[:] = data[start - at : stop - at]
            return

        def read(part: tuple[int, int]) -> None:
            buffer[part[0] - start : part[1] - start] = self.fetch(*part)

        map_concurrently(read, _split(start, stop))

    def find_copy(self, start: int, stop: int) -> tuple[Download, int] | None:
        """Return a download that has a byte range, and the offset there."""
        for download in self.downloads.copy():
            if (offset := download.find(self, start, stop)) is not None:
                return download, offset
        return None


class Download:
    """Byte ranges of remote files, in a temporary file that has no name and so is never left."""

    def __init__(self, ranges: dict[RemoteFile, list[tuple[int, int]]]) -> None:
        self._places: dict[RemoteFile, list[tuple[int, int, int]]] = {}
        self.size = 0
        for file, own in ranges.items():
            places = self._places[file] = []
            for start, stop in _merge(own):
                # Each tensor stays as aligned as it is in its file.
                self.size += (start - self.size) % _ALIGNMENT
                places.append((start, stop, self.size))
                self.size += stop - start
        self.descriptor = -1

    def reserve(self) -> bool:
        """Make the temporary file, and return whether there is room for it."""
        try:
            if self.size > shutil.disk_usage(tempfile.gettempdir()).free:
                return False
            with tempfile.TemporaryFile() as file:
                if hasattr(os, "posix_fallocate"):  # The node's other ranks want room too.
                    os.posix_fallocate(file.fileno(), 0, self.size)
                self.descriptor = os.dup(file.fileno())
        except OSError:
            return False
        weakref.finalize(self, os.close, self.descriptor)
        return True

    def requests(self) -> list[tuple[RemoteFile, int, int, int]]:
        """Return each request's file, start and end, and its offset in the temporary file."""
        return [
            (file, *part, offset + part[0] - start)
            for file, places in self._places.items()
            for start, stop, offset in places
            for part in _split(start, stop)
        ]

    def write(self, data: bytes, offset: int) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.pwrite(self.descriptor, rest, offset + len(data) - len(rest)) :]

    def find(self, file: RemoteFile, start: int, stop: int) -> int | None:
        places = self._places[file]
        number = bisect_right(places, start, key=lambda place: place[0]) - 1
        if number < 0 or places[number][1] < stop:
            return None
        return places[number][2] + start - places[number][0]
