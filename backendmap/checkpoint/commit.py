"""Atomically replacing the checkpoint in a folder.

New data files get new names, and take effect once the index lists them. The old ones are then
deleted.
"""

from __future__ import annotations

import fcntl
import os
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path

from backendmap.checkpoint import metadata
from backendmap.checkpoint.checksums import FileRecord
from backendmap.checkpoint.io import atomic, visibility
from backendmap.core.errors import CheckpointError
from backendmap.core.paths import AnyPath

_CHECKPOINT_FILE = re.compile(
    r"rank\d+-[0-9a-f]{16}\.safetensors|\.index\.json\.[0-9a-f]{16}\.draft"
)


def file_name(rank: int, token: str) -> str:
    """Return the name of a rank's data file. ``token`` is unique to one save."""
    return f"rank{rank}-{token}.safetensors"


def is_checkpoint_file(name: str) -> bool:
    """Whether a name is that of a save's data file or temporary index."""
    return _CHECKPOINT_FILE.fullmatch(name) is not None


def checkpoint_files(folder: AnyPath) -> set[str]:
    """Return the names of the data files and temporary indexes that saves left in a folder."""
    return {path.name for path in folder.iterdir() if is_checkpoint_file(path.name)}


def indexed_files(folder: AnyPath, *, strict: bool = False) -> set[str] | None:
    """Return the files that a folder's index lists, or None if that is unknown."""
    path = folder / metadata.NAME
    if not path.exists():
        return set()
    with suppress(CheckpointError, KeyError, TypeError):
        index = metadata.read_index_json(path)
        if index["format"] == metadata.FORMAT:
            is_intact = index["checksum"] == metadata.index_checksum(index)
            return {file["name"] for file in index["files"]} if is_intact else None
    if strict and not checkpoint_files(folder):
        raise FileExistsError(f"{path} is not a checkpoint's index. Choose another folder.")
    return None


def check_files_arrived(
    folder: AnyPath, records: Sequence[FileRecord], present: Container[str] = ()
) -> None:
    """Wait for each rank's file that is not known to be ``present``. Raise if one stays away."""
    deadline = visibility.new_deadline()
    for rank, record in enumerate(records):
        path = folder / record.name
        if record.name not in present and not visibility.wait_for(path, path.is_file, deadline):
            raise FileNotFoundError(
                f"The file of rank {rank} is not in {folder}. Every rank must pass the same "
                f"folder, on a file system that they share. {visibility.HINT}"
            )


class DirectoryLock:
    """One writer's exclusive lock on a checkpoint folder, held until ``close``."""

    def __init__(self, path: Path) -> None:
        self.path, self.token = path, atomic.unique_token()
        self._new_folders = atomic.make_folder(path)
        self._lock = os.open(path, os.O_RDONLY)
        try:
            self._acquire()
            # What a killed writer left may be what fills the disk.
            self._remove_stale(indexed_files(path, strict=True))
        except BaseException:
            os.close(self._lock)
            raise

    def _acquire(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(
                f"Another process is saving to {self.path}. Wait for it, or choose another folder."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.

    def _remove_stale(self, keep: set[str] | None) -> None:
        if keep is not None and (stale := checkpoint_files(self.path) - keep):
            # The index that no longer lists these files must be on the disk first.
            atomic.fsync(self.path)
            for name in stale:
                with suppress(OSError):
                    (self.path / name).unlink()

    def commit(self, text: bytes, records: Sequence[FileRecord]) -> None:
        """Replace the index with ``text``, and delete the data files that it does not list."""
        check_files_arrived(self.path, records)
        atomic.fsync(self.path)
        atomic.replace_files(self.path, {metadata.NAME: [text]})
        self._remove_stale({record.name for record in records})

    def close(self, *, failed: bool) -> None:
        """Release the lock. If the save ``failed``, delete the files and folders that it made."""
        try:
            if failed:
                with suppress(OSError):
                    self._remove_stale(indexed_files(self.path))
                    for folder in self._new_folders:
                        folder.rmdir()
        finally:
            # A process that was forked meanwhile, such as a data loader's, shares the lock.
            with suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)
