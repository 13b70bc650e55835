"""A checkpoint's data files. Each block has a checksum, so a reader checks only what it needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from xxhash import xxh3_64, xxh3_64_digest

from backendmap.checkpoint.io import atomic, safetensors
from backendmap.checkpoint.io.reader import FileReader
from backendmap.checkpoint.io.safetensors import Header, TensorEntry
from backendmap.core.errors import CheckpointError

BLOCK = 256 << 10
_KEY = "checksums"
_CHECKSUM_BYTES = 8
_WINDOW_BLOCKS = 16

ByteRange = tuple[FileReader, int, int]


class FileRecord(NamedTuple):
    """A file's entry in the index. ``checksum`` covers its header and its block checksums."""

    name: str
    size: int
    checksum: str


def write_data_file(path: Path, entries: Iterable[TensorEntry]) -> FileRecord:
    """Write a safetensors file whose last tensor holds the checksum of each block before it."""
    ordered = safetensors.sort_by_alignment(entries)
    blocks = -(-sum(entry.nbytes for entry in ordered) // BLOCK)
    checksum_entry = TensorEntry(_KEY, torch.uint8, (blocks, _CHECKSUM_BYTES), torch.Tensor)
    header, checksums = safetensors.build_header([*ordered, checksum_entry]), bytearray()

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


class DataFiles:
    """The data files of one index, opened on demand. Block numbers run on from file to file."""

    def __init__(self, index: Path, records: Sequence[FileRecord], checksum: str) -> None:
        self.index, self.records, self.checksum = index, records, checksum
        self._readers: dict[int, FileReader] = {}
        self._files: dict[int, _DataFile] = {}
        self._numbers: dict[FileReader, int] = {}

    def open_reader(self, number: int) -> FileReader:
        """Return a file's reader. Raise if the file is missing or has the wrong size."""
        if number not in self._readers:
            record = self.records[number]
            path = self.index.parent / record.name
            # A cache of downloads links the index and the data to one folder of its own.
            allowed_folders = self.index.parent.resolve(), self.index.resolve().parent
            if path.is_symlink() and path.exists() and path.resolve().parent not in allowed_folders:
                raise CheckpointError(
                    f"{path} is a link to outside its folder. Put the file itself there."
                )
            reader = FileReader(path)
            if reader.size < record.size:
                raise reader.truncated(record.size)
            if reader.size > record.size:
                raise reader.corrupt(f"it has {reader.size:,} bytes, not {record.size:,}")
            self._readers[number], self._numbers[reader] = reader, number
        return self._readers[number]

    def _open_file(self, number: int) -> _DataFile:
        if number not in self._files:
            self._files[number] = _DataFile(self.open_reader(number), self.records[number])
        return self._files[number]

    def header(self, number: int) -> Header:
        return self._open_file(number).header

    def _block_offsets(self) -> list[int]:
        return list(accumulate((-(-r.size // BLOCK) for r in self.records), initial=0))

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
