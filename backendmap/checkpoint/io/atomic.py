"""Writing files so that, whenever the writer dies, a reader finds the old or the new."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

Chunks = Iterable[bytes | memoryview]

_EARLY_BYTES = 4 << 20


def unique_token() -> str:
    """Return a name that no other writer has, whatever the seeds are."""
    return os.urandom(8).hex()


def as_path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise TypeError(f"Expected the path of a folder, found {given!r:.60}.")
    if "://" in os.fspath(given):
        raise ValueError(f"{given} is a URL. Give a folder on a local or mounted file system.")
    return Path(given).expanduser().absolute()


@contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = str(path)
        raise


def write_file(path: Path, chunks: Chunks) -> int:
    """Make a new file, wait until it is on the disk, and return its size."""
    with _named(path), path.open("xb") as file:
        started = written = 0
        for chunk in chunks:
            written += file.write(chunk)
            if written - started >= _EARLY_BYTES and sys.platform == "linux":
                # This sets the disk to work now. Pages that are not yet on it stay in the cache.
                os.posix_fadvise(file.fileno(), started, written - started, os.POSIX_FADV_DONTNEED)
                started = written
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def fsync(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with _named(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> list[Path]:
    """Return the folders that did not exist, the innermost first."""
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    if not new and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. Give the path of a folder.")
    path.mkdir(parents=True, exist_ok=True)
    for folder in new:
        fsync(folder.parent)
    return new


def replace_files(folder: Path, files: dict[str, Chunks], stale: Iterable[Path] = ()) -> None:
    """Write files in full beside their names. Only then remove the stale, and name the new."""
    drafts = {name: folder / f".{name}.{unique_token()}.draft" for name in files}
    try:
        for name, chunks in files.items():
            write_file(drafts[name], chunks)
        for path in stale:
            path.unlink()
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    fsync(folder)
