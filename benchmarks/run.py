"""Runs the benchmarks, and rewrites their tables and plots in the docs."""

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
from plot import draw
from report import HEAD, ROWS_FILE, Row, is_met, line

HERE = Path(__file__).parent
PAGES = {"cpu": HERE.parent / "docs/performance.md", "cuda": HERE.parent / "docs/gpu.md"}
# A benchmark's results stand between its name and the end mark. The page says which to run.
SECTION = re.compile(r"<!-- benchmark: (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def hardware(device: str) -> str:
    chip = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [f"{len(os.sched_getaffinity(0))} cores of {chip[1] if chip else platform.machine()}"]
    if device == "cuda":
        parts.insert(0, f"{torch.cuda.device_count()} {torch.cuda.get_device_name()}")
    return ", ".join([*parts, f"Python {platform.python_version()}", f"torch {torch.__version__}"])


def measure(name: str, device: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.json")
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        environment = {**os.environ, **hidden, ROWS_FILE: str(rows)}
        subprocess.run([sys.executable, HERE / f"{name}.py"], env=environment, check=True)
        return json.loads(rows.read_text())


def publish(name: str, rows: list[Row], device: str) -> None:
    page, picture = PAGES[device], f"plots/{name}-{device}.svg"
    if rows:
        draw(rows, page.parent / picture)
        table = "\n".join([HEAD, *map(line, rows)])
        body = f"![The table's ratios]({picture})\n\n{table}\n\nOn {hardware(device)}."
    else:
        body = f"Not measured: it needs more GPUs than {torch.cuda.device_count()}."
    section = f"<!-- benchmark: {name} -->\n{body}\n<!-- end -->"
    page.write_text(SECTION.sub(lambda m: section if m[1] == name else m[0], page.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the default is all")
    parser.add_argument("--device", choices=PAGES, default="cpu")
    options = parser.parse_args()
    page = PAGES[options.device]
    known = SECTION.findall(page.read_text())
    if unknown := set(options.names) - set(known):
        parser.error(f"{page.name} has no {', '.join(unknown)}. Choose from {', '.join(known)}.")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Leave out --device to measure on CPU processes.")
    missed = []
    for name in options.names or known:
        print(f"\n{name}\n", flush=True)
        rows = measure(name, options.device)
        publish(name, rows, options.device)
        missed += [f"{name}: {row[0]}" for row in rows if not is_met(row)]
    if missed:
        print(f"\nCheck that {page.name} gives the reason for each miss:", *missed, sep="\n  ")


if __name__ == "__main__":
    main()
