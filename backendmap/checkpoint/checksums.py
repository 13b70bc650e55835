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
_SUM_BYTES = 8
_WINDOW_BLOCKS = 16

Span = tuple[FileReader, int, int]


class FileRecord(NamedTuple):
    """What the index says of a file. The checksum covers its header and its blocks' checksums."""

    name: str
    size: int
    checksum: str


def write_data_file(path: Path, entries: Iterable[TensorEntry]) -> FileRecord:
    ordered = safetensors.sort_by_alignment(entries)
    blocks = -(-sum(entry.nbytes for entry in ordered) // BLOCK)
    last = TensorEntry(_KEY, torch.uint8, (blocks, _SUM_BYTES), torch.Tensor)
    header, sums = safetensors.build_header([*ordered, last]), bytearray()

    def chunks() -> Iterator[bytes | memoryview]:
        yield header
        running, room = xxh3_64(), BLOCK
        for data in safetensors.iter_tensor_bytes(ordered):
            for start in range(0, len(data), _WINDOW_BLOCKS * BLOCK):
                yield (rest := data[start : start + _WINDOW_BLOCKS * BLOCK])
                while rest:
                    part, rest = rest[:room], rest[room:]
                    running.update(part)
                    if not (room := room - len(part)):
                        sums.extend(running.digest())
                        running, room = xxh3_64(), BLOCK
        if room < BLOCK:
            sums.extend(running.digest())
        yield bytes(sums)

    size = atomic.write_file(path, chunks())
    return FileRecord(path.name, size, xxh3_64(header + sums).hexdigest())


class _DataFile:
    def __init__(self, source: FileReader, record: FileRecord) -> None:
        self.source, self.header = source, Header(source)
        _, _, self._end = self.header.place(_KEY)
        self._first = len(self.header.raw)
        fits = source.size - self._end == -(-(self._end - self._first) // BLOCK) * _SUM_BYTES
        self._sums = source.read(self._end, source.size - self._end) if fits else b""
        if xxh3_64(self.header.raw + self._sums).hexdigest() != record.checksum:
            raise source.corrupt("its header or its checksums are not those that were saved")

    def blocks(self, start: int, stop: int) -> range:
        return range((start - self._first) // BLOCK, -(-(stop - self._first) // BLOCK))

    def check(self, blocks: range) -> None:
        for first in blocks[::_WINDOW_BLOCKS]:
            some = range(first, min(first + _WINDOW_BLOCKS, blocks.stop))
            start = self._first + first * BLOCK
            window = self.source.mapped(start, min(len(some) * BLOCK, self._end - start))
            for at, block in enumerate(some):
                found = xxh3_64_digest(window[at * BLOCK : (at + 1) * BLOCK])
                if found != self._sums[block * _SUM_BYTES : (block + 1) * _SUM_BYTES]:
                    raise self.source.corrupt(
                        f"the block at byte {start + at * BLOCK:,} is not as it was saved"
                    )


class DataFiles:
    """The files of one index, opened as they are needed. Their blocks are numbered throughout."""

    def __init__(self, index: Path, records: Sequence[FileRecord], checksum: str) -> None:
        self.index, self.records, self.checksum = index, records, checksum
        self._sources: dict[int, FileReader] = {}
        self._opened: dict[int, _DataFile] = {}
        self._numbers: dict[FileReader, int] = {}

    def source(self, number: int) -> FileReader:
        """Return a file, or raise if it is missing or has another size."""
        if number not in self._sources:
            record = self.records[number]
            path = self.index.parent / record.name
            # A cache of downloads links the index and the data to one folder of its own.
            homes = self.index.parent.resolve(), self.index.resolve().parent
            if path.is_symlink() and path.exists() and path.resolve().parent not in homes:
                raise CheckpointError(
                    f"{path} is a link to outside its folder. Put the file itself there."
                )
            source = FileReader(path)
            if source.size < record.size:
                raise source.truncated(record.size)
            if source.size > record.size:
                raise source.corrupt(f"it has {source.size:,} bytes, not {record.size:,}")
            self._sources[number], self._numbers[source] = source, number
        return self._sources[number]

    def _file(self, number: int) -> _DataFile:
        if number not in self._opened:
            self._opened[number] = _DataFile(self.source(number), self.records[number])
        return self._opened[number]

    def header(self, number: int) -> Header:
        return self._file(number).header

    def _firsts(self) -> list[int]:
        return list(accumulate((-(-r.size // BLOCK) for r in self.records), initial=0))

    def needed(self, spans: Iterable[Span]) -> bytearray:
        """Return a flag for each block: whether the spans touch it."""
        firsts = self._firsts()
        flags = bytearray(firsts[-1])
        for source, start, stop in spans:
            number = self._numbers[source]
            blocks = self._file(number).blocks(start, stop)
            first = firsts[number] + blocks.start
            flags[first : first + len(blocks)] = b"\1" * len(blocks)
        return flags

    def check_flagged(self, flags: bytearray) -> None:
        firsts = self._firsts()
        for number in self._opened:
            stop, end = firsts[number : number + 2]
            while (start := flags.find(1, stop, end)) >= 0:
                stop = end if (gap := flags.find(0, start, end)) < 0 else gap
                self._file(number).check(range(start - firsts[number], stop - firsts[number]))

    def check(self, spans: Iterable[Span]) -> None:
        for source, start, stop in spans:
            file = self._file(self._numbers[source])
            file.check(file.blocks(start, stop))
