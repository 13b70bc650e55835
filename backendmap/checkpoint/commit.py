"""Replacing the checkpoint in a folder, in one step.

New files get new names, and count only once the index names them. Then the old ones go.
"""

from __future__ import annotations

import fcntl
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from backendmap.checkpoint import metadata
from backendmap.checkpoint.checksums import FileRecord
from backendmap.checkpoint.io import atomic
from backendmap.core.errors import CheckpointError

_OURS = re.compile(r"rank\d+-[0-9a-f]{16}\.safetensors|\.index\.json\.[0-9a-f]{16}\.draft")


def file_name(rank: int, token: str) -> str:
    return f"rank{rank}-{token}.safetensors"


def checkpoint_files(folder: Path) -> set[str]:
    return set(filter(_OURS.fullmatch, os.listdir(folder)))


class DirectoryLock:
    """One writer's hold on a folder, until ``close``."""

    def __init__(self, path: Path) -> None:
        self.path, self.token = path, atomic.unique_token()
        self._made = atomic.make_folder(path)
        self._lock = os.open(path, os.O_RDONLY)
        try:
            self._take()
            # What a killed writer left may be what fills the disk.
            self._sweep(self._named(strict=True))
        except BaseException:
            os.close(self._lock)
            raise

    def _take(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(
                f"Another process is saving to {self.path}. Wait for it, or choose another folder."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.

    def _named(self, *, strict: bool = False) -> set[str] | None:
        """Return the files that the present index names, or None if it cannot tell."""
        path = self.path / metadata.NAME
        if not path.exists():
            return set()
        with suppress(CheckpointError, KeyError, TypeError):
            table = metadata.read_index_json(path)
            if table["format"] == metadata.FORMAT:
                sound = table["checksum"] == metadata.index_checksum(table)
                return {file["name"] for file in table["files"]} if sound else None
        if strict and not checkpoint_files(self.path):
            raise FileExistsError(f"{path} is not a checkpoint's index. Choose another folder.")
        return None

    def _sweep(self, kept: set[str] | None) -> None:
        if kept is not None and (stale := checkpoint_files(self.path) - kept):
            # The index that has dropped them must be on the disk first.
            atomic.fsync(self.path)
            for name in stale:
                with suppress(OSError):
                    (self.path / name).unlink()

    def commit(self, text: bytes, records: Sequence[FileRecord]) -> None:
        for rank, record in enumerate(records):
            if not (self.path / record.name).is_file():
                raise FileNotFoundError(
                    f"The file of rank {rank} is not in {self.path}. Every rank must pass the same "
                    "folder, on a file system that they share."
                )
        atomic.fsync(self.path)
        atomic.replace_files(self.path, {metadata.NAME: [text]})
        self._sweep({record.name for record in records})

    def close(self, *, failed: bool) -> None:
        try:
            if failed:
                with suppress(OSError):
                    self._sweep(self._named())
                    for folder in self._made:
                        folder.rmdir()
        finally:
            # A process that was forked meanwhile, such as a data loader's, shares the lock.
            with suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)
