"""Atomic writes: whenever the writer dies, a reader finds either the old file or the new one."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

Chunks = Iterable[bytes | memoryview]

_WRITEBACK_BYTES = 4 << 20


def unique_token() -> str:
    """Return a random name that no other writer has, whatever the RNG seeds are."""
    return os.urandom(8).hex()


def as_path(value: object) -> Path:
    """Return a user's path as an absolute ``Path``. Raise for a URL or another type."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"Expected the path of a folder, found {value!r:.60}.")
    if "://" in os.fspath(value):
        raise ValueError(f"{value} is a URL. Give a folder on a local or mounted file system.")
    return Path(value).expanduser().absolute()


@contextmanager
def _name_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = str(path)
        raise


def write_file(path: Path, chunks: Chunks) -> int:
    """Make a new file, wait until it is on the disk, and return its size."""
    with _name_in_errors(path), path.open("xb") as file:
        started = written = 0
        for chunk in chunks:
            written += file.write(chunk)
            if written - started >= _WRITEBACK_BYTES and sys.platform == "linux":
                # Start the writeback now. Pages that are not yet on the disk stay in the cache.
                os.posix_fadvise(file.fileno(), started, written - started, os.POSIX_FADV_DONTNEED)
                started = written
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def fsync(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with _name_in_errors(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> list[Path]:
    """Create a folder durably. Return the folders that did not exist, the innermost first."""
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    if not new and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. Give the path of a folder.")
    path.mkdir(parents=True, exist_ok=True)
    for folder in new:
        fsync(folder.parent)
    return new


def replace_files(folder: Path, files: dict[str, Chunks], stale: Iterable[Path] = ()) -> None:
    """Write all files under temporary names, then delete ``stale``, then rename the new files."""
    temporaries = {name: folder / f".{name}.{unique_token()}.draft" for name in files}
    try:
        for name, chunks in files.items():
            write_file(temporaries[name], chunks)
        for path in stale:
            path.unlink()
        for name, temporary in temporaries.items():
            temporary.replace(folder / name)
    finally:
        for temporary in temporaries.values():
            temporary.unlink(missing_ok=True)
    fsync(folder)
