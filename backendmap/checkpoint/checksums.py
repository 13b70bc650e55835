"""A checkpoint's data files. Each block has a checksum, so a reader checks only what it needs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from xxhash import xxh3_64, xxh3_64_digest

from backendmap.checkpoint.io import atomic, safetensors, visibility
from backendmap.checkpoint.io.download import map_concurrently
from backendmap.checkpoint.io.reader import ByteRange, FileReader
from backendmap.checkpoint.io.safetensors import Header, TensorEntry
from backendmap.core.errors import CheckpointError
from backendmap.core.paths import AnyPath, RemotePath

BLOCK = 256 << 10
_KEY = "checksums"
_TIME_KEY = "saved_at"
_CHECKSUM_BYTES = 8
_WINDOW_BLOCKS = 16


class FileRecord(NamedTuple):
    """A file's entry in the index. ``checksum`` covers its header and its block checksums."""

    name: str
    size: int
    checksum: str


def write_data_file(path: AnyPath, entries: Iterable[TensorEntry]) -> FileRecord:
    """Write a safetensors file whose last tensor holds the checksum of each block before it."""
    ordered = safetensors.sort_by_alignment(entries)
    blocks = -(-sum(entry.nbytes for entry in ordered) // BLOCK)
    checksum_entry = TensorEntry(_KEY, torch.uint8, (blocks, _CHECKSUM_BYTES), torch.Tensor)
    header = safetensors.build_header([*ordered, checksum_entry], {_TIME_KEY: f"{time.time():.6f}"})
    checksums = bytearray()

    def chunks() -> Iterator[bytes | memoryview]:
        yield header
        hasher, remaining = xxh3_64(), BLOCK
        for data in safetensors.iter_tensor_bytes(ordered):
            for start in range(0, len(data), _WINDOW_BLOCKS * BLOCK):
                yield (rest := data[start : start + _WINDOW_BLOCKS * BLOCK])
                while rest:
                    chunk, rest = rest[:remaining], rest[remaining:]
                    hasher.update(chunk)
                    if not (remaining := remaining - len(chunk)):
                        checksums.extend(hasher.digest())
                        hasher, remaining = xxh3_64(), BLOCK
        if remaining < BLOCK:
            checksums.extend(hasher.digest())
        yield bytes(checksums)

    size = atomic.write_file(path, chunks())
    return FileRecord(path.name, size, xxh3_64(header + checksums).hexdigest())


class _DataFile:
    def __init__(self, reader: FileReader, record: FileRecord) -> None:
        self.reader, self.header = reader, Header(reader)
        _, _, self._end = self.header.locate(_KEY)
        self._start = len(self.header.raw)
        fits = reader.size - self._end == -(-(self._end - self._start) // BLOCK) * _CHECKSUM_BYTES
        self._checksums = reader.read(self._end, reader.size - self._end) if fits else b""
        if xxh3_64(self.header.raw + self._checksums).hexdigest() != record.checksum:
            raise reader.corrupt("its header or its checksums are not those that were saved")

    def blocks(self, start: int, stop: int) -> range:
        """Return the numbers of the blocks that a byte range touches."""
        return range((start - self._start) // BLOCK, -(-(stop - self._start) // BLOCK))

    def span(self, blocks: range) -> ByteRange:
        """Return the byte range of some blocks."""
        start, stop = (self._start + block * BLOCK for block in (blocks.start, blocks.stop))
        return self.reader, start, min(stop, self._end)

    def check(self, blocks: range) -> None:
        """Raise if one of the blocks does not match its checksum."""
        for first in blocks[::_WINDOW_BLOCKS]:
            batch = range(first, min(first + _WINDOW_BLOCKS, blocks.stop))
            start = self._start + first * BLOCK
            window = self.reader.map_window(start, min(len(batch) * BLOCK, self._end - start))
            for index, block in enumerate(batch):
                found = xxh3_64_digest(window[index * BLOCK : (index + 1) * BLOCK])
                if (
                    found
                    != self._checksums[block * _CHECKSUM_BYTES : (block + 1) * _CHECKSUM_BYTES]
                ):
                    raise self.reader.corrupt(
                        f"the block at byte {start + index * BLOCK:,} is not as it was saved"
                    )


def _check_link(path: Path, index: Path) -> None:
    # A cache of downloads links the index and the data to one folder of its own.
    allowed_folders = index.parent.resolve(), index.resolve().parent
    if path.is_symlink() and path.exists() and path.resolve().parent not in allowed_folders:
        raise CheckpointError(f"{path} is a link to outside its folder. Put the file itself there.")


class DataFiles:
    """The data files of one index, opened on demand. Block numbers run on from file to file."""

    def __init__(
        self, index: AnyPath, records: Sequence[FileRecord], checksum: str, version: object
    ) -> None:
        self.index, self.records, self.checksum = index, records, checksum
        self._readers: dict[int, FileReader] = {}
        self._files: dict[int, _DataFile] = {}
        self._numbers: dict[FileReader, int] = {}
        self._version = version
        self._deadline: float | None = None

    def _for_each(self, function: Callable[[int], object], numbers: Iterable[int]) -> None:
        if isinstance(self.index, RemotePath):
            map_concurrently(function, numbers)
        else:
            for number in numbers:
                function(number)

    def open_readers(self, numbers: Iterable[int]) -> None:
        """Raise if one of these files is missing or has the wrong size."""
        self._for_each(self.open_reader, numbers)

    def open_headers(self, numbers: Iterable[int]) -> None:
        """Read and verify these files' headers, from a store all at once."""
        self._for_each(self._open_file, sorted(set(numbers) - self._files.keys()))

    def open_reader(self, number: int) -> FileReader:
        """Return a file's reader. Raise if the file is missing or has the wrong size."""
        while number not in self._readers:
            record = self.records[number]
            path = self.index.parent / record.name
            if isinstance(path, Path) and isinstance(self.index, Path):
                _check_link(path, self.index)
            try:
                reader = FileReader(path)
                if reader.size < record.size:
                    raise reader.truncated(record.size)
            except CheckpointError as error:
                if error.__cause__ is not None or not self._may_still_arrive():
                    raise
                visibility.pause(path)
                continue
            if reader.size > record.size:
                raise reader.corrupt(f"it has {reader.size:,} bytes, not {record.size:,}")
            self._numbers[reader] = number
            self._readers.setdefault(number, reader)
        return self._readers[number]

    def _may_still_arrive(self) -> bool:
        """Whether to wait for a file: the index is new, and no later save has replaced it."""
        if self._deadline is None:
            is_recent = visibility.is_recent(self.index)
            self._deadline = visibility.new_deadline() if is_recent else 0
        return time.monotonic() < self._deadline and not self.is_replaced()

    def is_replaced(self) -> bool:
        """Whether the index has been replaced or deleted since it was read."""
        return visibility.get_version(self.index) != self._version

    def _open_file(self, number: int) -> _DataFile:
        if number not in self._files:
            self._files[number] = _DataFile(self.open_reader(number), self.records[number])
        return self._files[number]

    def header(self, number: int) -> Header:
        return self._open_file(number).header

    def saved_at(self) -> float:
        """Return when these were saved. If they do not say, return the time of the index."""
        stated = self.header(0).metadata.get(_TIME_KEY, "") if self.records else ""
        with suppress(TypeError, ValueError):
            return float(stated)
        return self.index.stat().st_mtime

    def _block_offsets(self) -> list[int]:
        return list(accumulate((-(-r.size // BLOCK) for r in self.records), initial=0))

    def whole_blocks(self, ranges: Iterable[ByteRange]) -> Iterator[ByteRange]:
        """Widen byte ranges to the blocks that they touch, which is what verifying them reads."""
        for reader, start, stop in ranges:
            file = self._open_file(self._numbers[reader])
            yield file.span(file.blocks(start, stop))

    def flag_blocks(self, ranges: Iterable[ByteRange]) -> bytearray:
        """Return a flag for each block: whether one of the byte ranges touches it."""
        offsets = self._block_offsets()
        flags = bytearray(offsets[-1])
        for reader, start, stop in ranges:
            number = self._numbers[reader]
            blocks = self._open_file(number).blocks(start, stop)
            first = offsets[number] + blocks.start
            flags[first : first + len(blocks)] = b"\1" * len(blocks)
        return flags

    def check_flagged(self, flags: bytearray) -> None:
        """Verify the checksums of the flagged blocks."""
        offsets = self._block_offsets()
        for number in self._files:
            stop, end = offsets[number : number + 2]
            while (start := flags.find(1, stop, end)) >= 0:
                stop = end if (gap := flags.find(0, start, end)) < 0 else gap
                self._open_file(number).check(
                    range(start - offsets[number], stop - offsets[number])
                )

    def check(self, ranges: Iterable[ByteRange]) -> None:
        """Verify the checksums of the blocks that the byte ranges touch."""
        for reader, start, stop in ranges:
            file = self._open_file(self._numbers[reader])
            file.check(file.blocks(start, stop))
