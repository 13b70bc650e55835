"""Replacing the checkpoint in an object store, with no lock and no rename.

One request writes the index, on the condition that it is still the one that this save began with.
Files are deleted only once no index can come to name them:

- those of the replaced index, always;
- any others that were there before the commit, if the store enforces the condition: their writers
  began with an earlier index, so they can no longer commit;
- this save's own, if it has not sent its index or the store has refused it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from backendmap.checkpoint import commit, metadata
from backendmap.checkpoint.checksums import FileRecord
from backendmap.checkpoint.io import atomic, upload, visibility
from backendmap.checkpoint.io.download import map_concurrently
from backendmap.core.paths import AnyPath, RemotePath, error_code


@contextmanager
def begin_save(folder: AnyPath) -> Iterator[commit.DirectoryLock | RemoteCommit]:
    """Yield what commits one save to a folder or a store, and clear up if the body fails."""
    save = RemoteCommit(folder) if isinstance(folder, RemotePath) else commit.DirectoryLock(folder)
    try:
        yield save
    except BaseException:
        save.close(failed=True)
        raise
    save.close(failed=False)


class RemoteCommit:
    """One writer's save to a folder in a store."""

    def __init__(self, path: RemotePath) -> None:
        self.path, self.token = path, atomic.unique_token()
        self._index, self._may_be_indexed = path / metadata.NAME, False
        if path.is_file():
            raise NotADirectoryError(f"{path} is a file. Give the URL of a folder.")
        self._version = self._get_version()
        self._replaced = commit.indexed_files(path, strict=True) if self._version else None
        upload.make_folder(path)

    def _get_version(self) -> str | None:
        version = visibility.get_version(self._index)
        return None if version is None else str(version)

    def _lost_race(self) -> RuntimeError:
        return RuntimeError(
            f"Another process has saved to {self.path} meanwhile, and its checkpoint stays. Save "
            "again, or choose another folder."
        )

    def commit(self, text: bytes, records: Sequence[FileRecord]) -> None:
        """Replace the index with ``text``, and delete the data files that none can name again."""
        own = {record.name for record in records}
        uploads = upload.unfinished_uploads(self.path)
        present = commit.checkpoint_files(self.path)
        if self._get_version() != self._version:
            raise self._lost_race()
        commit.check_files_arrived(self.path, records, present)
        self._put_index(text, own)
        stale = present - own
        if stale - (replaced := self._replaced or set()):
            probe = self.path / f".{metadata.NAME}.{self.token}.draft"
            stale = stale if upload.has_conditional_puts(probe) else stale & replaced
        delete_files(self.path, stale, uploads)

    def _put_index(self, text: bytes, own: set[str]) -> None:
        self._may_be_indexed = True
        try:
            upload.put(self._index, text, self._version, self.token)
        except OSError as error:
            # The request may have arrived and its answer been lost. Then its retry is refused.
            if commit.indexed_files(self.path) == own:
                return
            if error_code(error) == "PreconditionFailed":
                self._may_be_indexed = False
            elif self._get_version() == self._version:
                raise
            raise self._lost_race() from None

    def close(self, *, failed: bool) -> None:
        """If the save ``failed``, delete its files, unless its index may yet arrive."""
        if failed and not self._may_be_indexed:
            with suppress(OSError):
                names = commit.checkpoint_files(self.path)
                delete_files(self.path, (name for name in names if self.token in name))


def delete_files(
    folder: RemotePath, names: Iterable[str], uploads: Iterable[tuple[str, str]] = ()
) -> None:
    """Delete files, and those multipart uploads that are of data files, as far as that works."""
    with suppress(OSError):
        map_concurrently(lambda name: (folder / name).unlink(), names)
    ours = [each for each in uploads if commit.is_checkpoint_file(each[0])]
    map_concurrently(lambda each: upload.abort_upload(folder / each[0], each[1]), ours)
