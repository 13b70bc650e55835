"""Runs the benchmarks on CPU processes, and rewrites their tables and plots in the docs.

Each script, run by itself, measures on the accelerator if there is one, and prints its table.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from plot import draw, draw_against
from ranks import VARIABLE
from report import HEAD, ROWS_FILE, Row, is_missed, line

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs/performance.md"
# A benchmark's results stand between its name and the end mark. The page says which to run.
SECTION = re.compile(r"<!-- benchmark: (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def hardware() -> str:
    chip = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {chip[1] if chip else platform.machine()}"
    return f"{cores}, Python {platform.python_version()}, torch {torch.__version__}"


def measure(name: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.json")
        # The peers choose their device for themselves.
        on_cpus = {VARIABLE: "cpu", "CUDA_VISIBLE_DEVICES": ""}
        environment = {**os.environ, **on_cpus, ROWS_FILE: str(rows)}
        subprocess.run([sys.executable, HERE / f"{name}.py"], env=environment, check=True)
        return json.loads(rows.read_text())


def publish(name: str, rows: list[Row]) -> None:
    picture = f"plots/{name}-cpu.svg"
    (draw_against if name == "estimates" else draw)(rows, PAGE.parent / picture)
    table = "\n".join([HEAD, *map(line, rows)])
    body = f"![The table's ratios]({picture})\n\n{table}\n\nOn {hardware()}."
    section = f"<!-- benchmark: {name} -->\n{body}\n<!-- end -->"
    PAGE.write_text(SECTION.sub(lambda m: section if m[1] == name else m[0], PAGE.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the default is all")
    options = parser.parse_args()
    known = SECTION.findall(PAGE.read_text())
    if unknown := set(options.names) - set(known):
        parser.error(f"{PAGE.name} has no {', '.join(unknown)}. Choose from {', '.join(known)}.")
    missed = []
    for name in options.names or known:
        print(f"\n{name}\n", flush=True)
        rows = measure(name)
        publish(name, rows)
        missed += [f"{name}: {row[0]}" for row in rows if is_missed(row)]
    if missed:
        print(f"\nCheck that {PAGE.name} gives the reason for each miss:", *missed, sep="\n  ")


if __name__ == "__main__":
    main()
