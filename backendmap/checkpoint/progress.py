"""Progress bars on rank 0's terminal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from backendmap.distributed import state

Advance = Callable[[int], None]


def ignore(count: int) -> None:
    """The ``Advance`` of a bar that is not shown."""


@contextmanager
def progress_bar(title: str, total: int, *, enabled: bool = True) -> Iterator[Advance]:
    """Yield a function that advances a bar by a number of bytes. The bar is erased at the end."""
    is_terminal = getattr(sys.stderr, "isatty", bool)()
    if not (enabled and total and is_terminal) or state.rank():
        yield ignore
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        *progress.Progress.get_default_columns(),
        progress.DownloadColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, min(count, total - bar.tasks[0].completed))
        bar.update(task, completed=total)
