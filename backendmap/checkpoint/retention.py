"""The checkpoints of one run: finding the newest that is whole, and deleting the old ones."""

from __future__ import annotations

import os
import re
import stat
import warnings
from contextlib import suppress
from pathlib import Path

from backendmap.checkpoint import commit, metadata, reading, remote_commit
from backendmap.checkpoint.io import atomic, upload, visibility
from backendmap.checkpoint.io.download import map_concurrently
from backendmap.checkpoint.retrying import retry_if_replaced
from backendmap.core.errors import CheckpointError
from backendmap.core.paths import AnyPath, RemotePath, as_path_or_url
from backendmap.distributed import background, collectives, state
from backendmap.distributed.barrier import monitored_barrier
from backendmap.distributed.consensus import collective_check

_ACTION = "checkpoint.latest()"
_MAX_SEARCHES = 20
_LAST_NUMBER = re.compile(r"(.*?)([0-9]+)([^0-9]*)", re.DOTALL)


def latest(path: str | os.PathLike[str], *, checksums: bool = False) -> str | None:
    """Collective: find the newest whole checkpoint in a folder. All ranks get rank 0's answer.

    Of names that differ only in their last number, such as ``step-9`` and ``step-10``, the highest
    is the newest; of others, the one that was saved last. Unfinished checkpoints are skipped, and
    so are damaged ones, with a warning.

    Args:
        path: the folder or URL whose subfolders `save` has written. It may be a checkpoint itself.
        checksums: whether rank 0 also reads and verifies all data, and not only the index and the
            files' sizes and headers.

    Returns:
        The path or URL to pass to `load`, or None if there is no whole checkpoint or no folder.

    Raises:
        CheckpointError: the newest checkpoint has a newer format, or a writer keeps deleting all.
        OSError: ``path`` is a file, a file cannot be read, or the store refuses, is down or has no
            such bucket.
        TypeError: ``path`` is not a path.
        RuntimeError: not all ranks called `latest`.

    Examples:
        ```python
        import torch
        from backendmap import checkpoint

        model = torch.nn.Linear(2, 3)
        for step in (8, 9, 10):
            checkpoint.save(f"run/step-{step}", model, extra=step, keep_last=2)
        assert checkpoint.load(checkpoint.latest("run"), model) == 10
        ```
    """
    background.wait()
    monitored_barrier(_ACTION)
    groups, answer = state.world_groups(), b""
    with collective_check(groups, _ACTION, "Pass the same folder on every rank."):
        root = as_path_or_url(path)
        if state.rank() == 0 and (found := _find_latest(root, checksums)) is not None:
            answer = b"/" + os.fsencode("" if found == root else found.name)
    for group in groups:
        answer = collectives.all_gather_bytes(answer, group)[0]
    if not answer:
        return None
    # Each node may have the folder mounted elsewhere.
    found = root / os.fsdecode(answer[1:]) if answer[1:] else root
    return str(found)


def _parse_name(name: str) -> tuple[tuple[str, ...], int]:
    """Return what is around a name's last number, and that number."""
    match = _LAST_NUMBER.fullmatch(name)
    return ((match[1], match[3]), int(match[2])) if match else ((name,), 0)


def _list_series(root: AnyPath) -> dict[tuple[str, ...], list[tuple[int, AnyPath]]]:
    """Return the subfolders that differ only in a number, with those numbers, the highest first."""
    if isinstance(root, RemotePath):
        names = [name for name, status in root.scan().items() if stat.S_ISDIR(status.st_mode)]
    else:
        names = [each.name for each in root.iterdir() if each.is_dir()] if root.exists() else []
    series: dict[tuple[str, ...], list[tuple[int, AnyPath]]] = {}
    for (around, number), name in sorted(((_parse_name(n), n) for n in names), reverse=True):
        # `convert` has not finished the one, and only root may open the other.
        if not name.endswith((".draft", "lost+found")):
            series.setdefault(around, []).append((number, root / name))
    return series


def _find_latest(root: AnyPath, checksums: bool) -> AnyPath | None:
    if root.is_file():
        raise NotADirectoryError(f"{root} is a file. Give the folder of the run.")
    for _ in range(_MAX_SEARCHES):
        listed, newest = _list_series(root), []
        missed: dict[AnyPath, object] = {}
        for series in ([(0, root)], *listed.values()):
            skipped = {}
            for number, folder in series:
                index = folder / metadata.NAME
                skipped[index] = visibility.get_version(index)
                if (saved_at := _check_whole(folder, headers=True, data=checksums)) is not None:
                    newest.append((saved_at, number, folder.name, folder))
                    break
            else:
                missed |= skipped
        # A series only seems to have none if a writer has committed one and deleted the others.
        is_same = all(visibility.get_version(index) == was for index, was in missed.items())
        if is_same and (missed.keys() <= {root / metadata.NAME} or _list_series(root) == listed):
            break
    else:
        if not newest:
            raise CheckpointError(
                f"The checkpoints in {root} were replaced during each of {_MAX_SEARCHES} searches. "
                "Have the writer keep more of them, with keep_last."
            )
    return max(newest, key=lambda each: each[:3])[3] if newest else None


def _check_whole(folder: AnyPath, *, headers: bool = False, data: bool = False) -> float | None:
    """Return when a checkpoint was saved if it is whole. Raise if that cannot be known."""
    index = folder / metadata.NAME

    def check() -> float:
        checkpoint = metadata.read_metadata(index)
        files = checkpoint.files
        assert files is not None
        reading.check_files(checkpoint)
        if headers:
            files.open_headers(range(len(files.records)))
        if data:
            reading.check_tensors(checkpoint, checkpoint.values())
        return files.saved_at()

    try:
        return retry_if_replaced(index, check) if index.is_file() else None
    except FileNotFoundError:
        return None
    except CheckpointError as error:
        if isinstance(error.__cause__, OSError) or (_stated_version(index) or 0) > metadata.VERSION:
            raise
        if commit.checkpoint_files(folder) or commit.indexed_files(folder):
            warnings.warn(f"The checkpoint {folder} is skipped: {error}", stacklevel=4)
        return None


def _stated_version(index: AnyPath) -> int | None:
    """Return the format version that an index states, 0 for another program's file, or None."""
    with suppress(CheckpointError, FileNotFoundError):
        table = metadata.read_index_json(index)
        if table.get("format") != metadata.FORMAT:
            return 0
        return table["version"] if type(table.get("version")) is int else None
    return None


def check_keep_last(folder: AnyPath, keep_last: object) -> None:
    """Raise unless ``keep_last`` is None, or a count that can apply to this folder."""
    if keep_last is None:
        return
    if not isinstance(keep_last, int) or isinstance(keep_last, bool):
        raise TypeError(f"Expected keep_last as a whole number or None, found {keep_last!r:.40}.")
    if keep_last < 1:
        raise ValueError(f"Expected keep_last of at least 1, found {keep_last}. None keeps all.")
    if not _LAST_NUMBER.fullmatch(folder.name) or folder.parent == folder:
        raise ValueError(
            f"keep_last deletes the checkpoints whose names have a lower number, and {folder} has "
            "none. Save each to a folder of its own, such as run/step-100."
        )


def delete_old(saved: AnyPath, keep_last: int) -> None:
    """Delete the checkpoints before the last ``keep_last`` whole ones, of which ``saved`` is one.

    The save has succeeded by now, so a failure is only a warning.
    """
    around, highest = _parse_name(saved.name)
    kept = 1
    try:
        linked = _link_targets(saved.parent)
        for number, folder in _list_series(saved.parent).get(around, []):
            if number >= highest or folder.is_symlink() or _resolve(folder) == _resolve(saved):
                continue
            if kept < keep_last:
                kept += _check_whole(folder) is not None
            elif _resolve(folder) not in linked:
                _delete_checkpoint(folder)
    except (CheckpointError, OSError) as error:
        warnings.warn(f"keep_last has left checkpoints before {saved}: {error}", stacklevel=4)


def _resolve(path: AnyPath) -> str:
    return os.path.realpath(path) if isinstance(path, Path) else str(path)


def _link_targets(root: AnyPath) -> set[str]:
    """Return where the links in a folder lead, such as ``best``."""
    entries = root.iterdir() if isinstance(root, Path) else ()
    return {_resolve(each) for each in entries if each.is_symlink()}


def _delete_checkpoint(folder: AnyPath) -> None:
    """Delete what saves have written to a folder. The index goes first, so no reader finds half."""
    index, names = folder / metadata.NAME, commit.checkpoint_files(folder)
    is_known = _stated_version(index) in (None, *range(1, metadata.VERSION + 1))
    is_ours = is_known and bool(names or commit.indexed_files(folder))
    if isinstance(folder, RemotePath):
        if is_ours:
            index.unlink()
            map_concurrently(lambda name: (folder / name).unlink(), names)
        remote_commit.delete_files(folder, (), upload.unfinished_uploads(folder))
    elif is_ours:
        _delete_local(folder)


def _delete_local(folder: Path) -> None:
    # The lock raises if another process is saving there.
    with suppress(RuntimeError), remote_commit.begin_save(folder):
        (folder / metadata.NAME).unlink(missing_ok=True)
        atomic.fsync(folder)
        for name in commit.checkpoint_files(folder):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # It has other files.
            folder.rmdir()
