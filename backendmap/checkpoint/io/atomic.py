"""Atomic writes: whenever the writer dies, a reader finds either the old file or the new one."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from backendmap.checkpoint.io import upload
from backendmap.checkpoint.io.upload import Chunks
from backendmap.core.paths import AnyPath, RemotePath

_WRITEBACK_BYTES = 4 << 20
# A file may be writable in a folder that is not, or be mounted by itself, as in a container.
_NO_RENAME = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


def unique_token() -> str:
    """Return a random name that no other writer has, whatever the RNG seeds are."""
    return os.urandom(8).hex()


@contextmanager
def _name_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = str(path)
        raise


def write_file(path: AnyPath, chunks: Chunks) -> int:
    """Make a new file, wait until it is on the disk, and return its size."""
    if isinstance(path, RemotePath):
        return upload.write_file(path, chunks)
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


def make_folder(path: AnyPath) -> list[Path]:
    """Create a folder durably. Return the folders that did not exist, the innermost first."""
    if isinstance(path, RemotePath):
        upload.make_folder(path)
        return []
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    nearest = new[-1].parent if new else path
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file. Give the path of a folder.")
    if new and new[-1].is_symlink():
        raise FileNotFoundError(
            f"Cannot write to {path}: {new[-1]} is a dangling link to {new[-1].readlink()}. "
            "Create or mount that folder, or remove the link."
        )
    path.mkdir(parents=True, exist_ok=True)
    for folder in new:
        fsync(folder.parent)
    return new


def replace_files(folder: AnyPath, files: dict[str, Chunks], stale: Iterable[AnyPath] = ()) -> None:
    """Write all files under temporary names, then delete ``stale``, then rename the new files."""
    if isinstance(folder, RemotePath):
        upload.replace_files(folder, files, stale, unique_token())
        return
    temporaries = {name: folder / f".{name:.50}.{unique_token()}.draft" for name in files}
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


def replace_file(path: Path, data: bytes) -> None:
    """Write a file as ``write_bytes`` does, but keep the old one if the disk fills."""
    if path.exists() and not path.is_file():  # A pipe or a terminal has nothing to lose.
        path.write_bytes(data)
        return
    target, mode = Path(os.path.realpath(path)), None
    if target.exists():
        os.close(os.open(path, os.O_WRONLY))  # A rename would replace a read-only file too.
        mode = stat.S_IMODE(target.stat().st_mode)
    try:
        replace_files(target.parent, {target.name: [data]})
    except OSError as error:
        if mode is None or error.errno not in _NO_RENAME:
            raise OSError(error.errno, error.strerror, str(path)) from None
        path.write_bytes(data)
    else:
        if mode is not None:
            target.chmod(mode)
