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
PAGE, SUMMARY = HERE.parent / "docs/benchmarks.md", HERE.parent / "docs/performance.md"
# A benchmark's results stand between its name and the end mark. The page says which to run.
SECTION = re.compile(r"<!-- benchmark: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
HEADLINE_TABLE = re.compile(r"(?<=<!-- headline -->\n).*?(?=<!-- end -->)", re.DOTALL)
# The rows that stand in the headline table, and not in their own benchmark's.
HEADLINE = {
    "tensor_parallel": "1024 / (torch|transformers)",
    "tp_overhead": "token / the plain|(time of a|(sent|memory) in a step).* / torch's",
    "activations": "peak, `tp=2` / torch's",
    "context_parallel": "activations, auto, 4|causal attention, ring / torch's|step on 512",
    "experts": "256, dp /",
    "pipeline": "^1F1B, width (64|1024)",
    "training_step": "a rank(, `parallelize` / FSDP2| / BMTrain)",
    "checkpoints": "^(save|resharding load), 1 GB / torch(, from safetensors)?$",
    "memory": "`dp=2` /",
    "transfer": "`tp=2`, into float32",
}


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


def link_to(name: str) -> str:
    title = re.findall(r"^## (.+)", PAGE.read_text().split(f"benchmark: {name} ")[0], re.M)[-1]
    return f"[{title}]({PAGE.name}#{title.lower().replace(' ', '-')})"


def publish_headline(name: str, rows: list[Row]) -> None:
    """Replace one benchmark's rows of the headline table."""
    page = SUMMARY.read_text()
    titles, rule = HEAD.splitlines()
    lines = [f"| Benchmark {titles}", f"|---{rule}"]
    for each in HEADLINE:
        start = f"| {link_to(each)} "
        kept = [old for old in page.splitlines() if old.startswith(start)]
        lines += [start + line(row) for row in rows] if each == name else kept
    SUMMARY.write_text(HEADLINE_TABLE.sub(lambda _: "\n".join(lines) + "\n", page))


def publish(name: str, rows: list[Row]) -> None:
    picture = f"plots/{name}-cpu.svg"
    (draw_against if name == "estimates" else draw)(rows, PAGE.parent / picture)
    first = [row for row in rows if name in HEADLINE and re.search(HEADLINE[name], row[0])]
    publish_headline(name, first)
    table = "\n".join([HEAD, *(line(row) for row in rows if row not in first)])
    body = f"![The benchmark's ratios]({picture})\n\n{table}\n\nOn {hardware()}."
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
