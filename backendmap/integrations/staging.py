"""Having a library write its files beside a folder's own, which stay until all are complete."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from backendmap.checkpoint.io import atomic


@contextmanager
def stage_files(folder: Path, is_stale: Callable[[str], object] | None = None) -> Iterator[Path]:
    """Yield an empty folder, whose files replace those of ``folder`` unless the body raises.

    Args:
        is_stale: given a name in ``folder``, whether to remove that file if none replaces it.
    """
    atomic.make_folder(folder)
    with TemporaryDirectory(prefix=".saving-", dir=folder) as name:
        yield (staged := Path(name))
        stale = {path for path in folder.iterdir() if is_stale and is_stale(path.name)}
        for path in sorted(path for path in staged.rglob("*") if path.is_file()):
            target = folder / path.relative_to(staged)
            target.parent.mkdir(parents=True, exist_ok=True)
            stale.discard(path.replace(target))
        for path in stale:
            path.unlink()
    atomic.fsync(folder)
