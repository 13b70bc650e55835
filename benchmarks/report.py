"""The table that every benchmark prints."""

import json
import os
from collections.abc import Callable, Iterable

# What is measured, ours, the peer's, the unit, and the ratio that must not be reached.
Row = tuple[str, float, float, str, float]

HEAD = "| Measure / peer | Ours | Peer | Ratio | Target | |\n|---|---|---|---|---|---|"
# Names a file that gets the rows too.
ROWS_FILE = "BENCHMARK_ROWS"


def is_met(row: Row) -> bool:
    _, ours, peer, _, limit = row
    return ours / peer < limit


def line(row: Row) -> str:
    label, ours, peer, unit, limit = row
    ratio = ours / peer
    # Enough digits to tell a close ratio from its target.
    digits = 3 if ratio < 0.1 or abs(ratio - limit) < 0.01 else 2
    figures = f"{ours:.1f} {unit} | {peer:.1f} {unit} | {ratio:.{digits}f} | < {limit:.4g}"
    return f"| {label} | {figures} | {'met' if is_met(row) else '**missed**'} |"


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
