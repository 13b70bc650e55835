"""Writing files to an object store, where each appears whole or not at all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from backendmap.checkpoint.io import visibility
from backendmap.core.paths import AnyPath, RemotePath, error_code

Chunks = Iterable[bytes | memoryview]

# A driver copies all that it is given into its buffer.
_WRITE_BYTES = 4 << 20


def make_folder(path: RemotePath) -> None:
    """Create a folder on a file system that has folders. s3fs would create a mistyped bucket."""
    with path.request("create") as fs:
        if not fs.async_impl:
            fs.makedirs(path.url, exist_ok=True)


@contextmanager
def _upload(path: RemotePath, chunks: Chunks, **options: Any) -> Iterator[tuple[Any, int]]:
    """Write a file, and yield it with its size. If either that or the body fails, discard it."""
    with path.request("write") as fs:
        file = fs.open(path.url, "wb", **options)
    try:
        size = 0
        for chunk in chunks:
            for start in range(0, len(chunk), _WRITE_BYTES):
                with path.request("write"):
                    file.write(memoryview(chunk)[start : start + _WRITE_BYTES])
            size += len(chunk)
        with path.request("write"):
            file.close()
        yield file, size
    except BaseException:
        with suppress(Exception):
            file.discard()
        # Closing it, as the garbage collector would, commits what has been written so far.
        with suppress(AttributeError):
            file.closed = True
        raise


def write_file(path: RemotePath, chunks: Chunks) -> int:
    """Stream a new file to the store, and return its size."""
    with _upload(path, chunks) as (_, size):
        return size


def write_files(folder: RemotePath, files: Iterable[tuple[str, Chunks]]) -> None:
    """Stream new files to a folder in turn. If one fails, delete them all."""
    make_folder(folder)
    with ExitStack() as undo:
        for name, chunks in files:
            undo.callback(_try_to_delete, folder / name)
            write_file(folder / name, chunks)
        undo.pop_all()


def _try_to_delete(path: RemotePath) -> None:
    with suppress(OSError):
        path.unlink()


def replace_files(
    folder: RemotePath, files: dict[str, Chunks], stale: Iterable[AnyPath], token: str
) -> None:
    """Upload all files out of sight, then delete ``stale``, then make the new files appear."""
    with ExitStack() as stack:
        # This is unwound last, when the uploads can no longer be completed.
        undo = stack.enter_context(ExitStack())
        commits: list[tuple[RemotePath, Callable[[], None]]] = []
        for name, chunks in files.items():
            path, draft = folder / name, folder / f".{name}.{token}.draft"
            if folder.is_s3:
                file, _ = stack.enter_context(_upload(path, chunks, autocommit=False))
                commits.append((path, file.commit))
            else:
                stack.callback(_try_to_delete, draft)
                write_file(draft, chunks)
                commits.append((path, partial(folder.fs.mv, draft.url, path.url)))
        for old in stale:
            first = commits[0][0]
            undo.callback(_restore, old, old.read_bytes(), first, visibility.get_version(first))
            old.unlink()
        for path, commit in commits:
            with path.request("write"):
                commit()
            undo.pop_all()


def _restore(path: AnyPath, data: bytes, companion: RemotePath, version: object) -> None:
    """Write a deleted file again, unless the file that it belongs with has been replaced."""
    with suppress(OSError):
        if isinstance(path, RemotePath) and visibility.get_version(companion) == version:
            write_file(path, [data])


def put(path: RemotePath, data: bytes, replaced: str | None, token: str) -> None:
    """Write a small file at once. S3 refuses unless it has the version ``replaced``, or none."""
    if not path.fs.async_impl:  # Those are the drivers of object stores.
        replace_files(path.parent, {path.name: [data]}, (), token)
        return
    with path.request("write") as fs:
        if path.is_s3:
            try:
                _put_if(path, data, replaced)
                return
            except Exception as error:
                # The server or botocore is older than conditional writes.
                is_unknown = type(error).__name__ == "ParamValidationError"
                if not is_unknown and error_code(error) != "NotImplemented":
                    raise
        fs.pipe_file(path.url, data)


def _put_if(path: RemotePath, data: bytes, version: str | None) -> None:
    bucket, key, _ = path.fs.split_path(path.url)
    condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
    path.fs.call_s3("put_object", Bucket=bucket, Key=key, Body=data, **condition)


def has_conditional_puts(probe: RemotePath) -> bool:
    """Try on a new file whether the store enforces the conditions of ``put``. Some ignore them."""
    if not probe.is_s3:
        return False
    codes = []
    with suppress(OSError):
        with probe.request("write") as fs:
            fs.pipe_file(probe.url, b"probe")
        for version in (None, f'"{"0" * 32}"'):
            try:
                _put_if(probe, b"probe", version)
            except Exception as error:
                codes.append(error_code(error))
        probe.unlink()
    return codes == ["PreconditionFailed"] * 2


def unfinished_uploads(folder: RemotePath) -> list[tuple[str, str]]:
    """Return the file name and the id of each multipart upload to a folder, if S3 tells."""
    if folder.is_s3:
        with suppress(OSError), folder.request("list") as fs:
            bucket, prefix, _ = fs.split_path(f"{folder.url}/")
            # MinIO lists the uploads of one file or of a whole bucket, but not those of a folder.
            for options in ({"Prefix": prefix}, {}):
                answer = fs.call_s3("list_multipart_uploads", Bucket=bucket, **options)
                if uploads := answer.get("Uploads"):
                    return [
                        (upload["Key"].removeprefix(prefix), upload["UploadId"])
                        for upload in uploads
                        if upload["Key"].startswith(prefix)
                    ]
    return []


def abort_upload(path: RemotePath, upload_id: str) -> None:
    """Delete the parts of a multipart upload, if it is still there and the store allows it."""
    with suppress(OSError), path.request("delete") as fs:
        bucket, key, _ = fs.split_path(path.url)
        fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload_id)
