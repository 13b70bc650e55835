"""The table that every benchmark prints."""

import json
import os
from collections.abc import Callable, Iterable

# What is measured, ours, the peer's, the unit, and the ratio that must not be reached, if any.
Row = tuple[str, float, float, str, float | None]

HEAD = "| Measure / peer | Ours | Peer | Ratio | Target | |\n|---|---|---|---|---|---|"
# Names a file that gets the rows too.
ROWS_FILE = "BENCHMARK_ROWS"


def is_missed(row: Row) -> bool:
    _, ours, peer, _, limit = row
    return limit is not None and ours / peer >= limit


def line(row: Row) -> str:
    label, ours, peer, unit, limit = row
    figures = [f"{x if isinstance(x, int) else f'{x:.1f}'} {unit}".strip() for x in (ours, peer)]
    if limit is None:
        ratio = f"{ours / peer:.2f}" if peer else ""
        return f"| {' | '.join([label, *figures, ratio])} | | |"
    # Enough digits to tell a close ratio from its target.
    digits = 3 if ours / peer < 0.1 or abs(ours / peer - limit) < 0.01 else 2
    verdict = [f"< {limit:.4g}", "**missed**" if is_missed(row) else "met"]
    return f"| {' | '.join([label, *figures, f'{ours / peer:.{digits}f}', *verdict])} |"


def report(*measures: Callable[[], Iterable[Row]]) -> None:
    print(HEAD, flush=True)
    rows = []
    for measure in measures:
        for row in measure():
            print(line(row), flush=True)
            rows.append(row)
    if ROWS_FILE in os.environ:
        with open(os.environ[ROWS_FILE], "w") as file:
            json.dump(rows, file)
