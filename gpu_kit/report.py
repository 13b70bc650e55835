"""The results of the parts, kept from one command to the next, and their report in Markdown."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from gpu_kit.parts import PARTS

OUTCOMES = ("passed", "failed", "not run")
_MOST_LISTED = 30


@dataclass
class Result:
    """What a part did.

    Attributes:
        outcome: one of `OUTCOMES`, or "stopped".
        tests: the outcome of each test, and the reason for it.
        output: a benchmark's table and notes.
    """

    outcome: str
    reason: str = ""
    tests: dict[str, list[str]] = field(default_factory=dict)
    output: str = ""
    seconds: float = 0.0
    machine: str = ""


def read_tests(record: Path) -> dict[str, list[str]]:
    """Read what the plugin recorded."""
    tests: dict[str, list[str]] = {}
    # What follows the last line end is nothing, or a line that was cut off.
    for line in record.read_text().split("\n")[:-1]:
        test, *result = json.loads(line)
        if tests.get(test, [""])[0] != "failed":
            tests[test] = result
    return tests


def merge(earlier: Result, later: Result) -> Result:
    """Return the later result, with the earlier outcome of each test that it has not run."""
    ran = {test: found for test, found in later.tests.items() if found[0] != "not run"}
    kept = {test: found for test, found in earlier.tests.items() if found[0] != "not run"}
    return replace(later, tests=later.tests | kept | ran)


def read_results(folder: Path) -> dict[str, Result]:
    file = folder / "results.json"
    kept = json.loads(file.read_text()) if file.exists() else {}
    return {name: Result(**fields) for name, fields in kept.items()}


def add(folder: Path, name: str, result: Result) -> None:
    """Put a part's result into the report, in place of an earlier one."""
    results = read_results(folder) | {name: result}
    (folder / "results.json").write_text(json.dumps(results, default=asdict, indent=1))
    (folder / "report.md").write_text(render(results))


def summary(result: Result) -> list[str]:
    counts = Counter(outcome for outcome, _ in result.tests.values())
    cells = [str(counts[outcome]) if counts else "" for outcome in OUTCOMES]
    reason = f": {_plain(result.reason)}" if result.reason else ""
    return [result.outcome + reason, *cells, f"{result.seconds:.0f}"]


def details_first(text: str) -> str:
    """Return a report with its table last, where a terminal leaves it in view."""
    table, heading, details = text.partition("\n### ")
    return f"{heading}{details}\n{table}"


def render(results: dict[str, Result]) -> str:
    machines = dict.fromkeys(result.machine for result in results.values() if result.machine)
    lines = [f"On {machine}.\n" for machine in machines]
    lines += ["| | Part | Result | Passed | Failed | Not run | Seconds |", "|---" * 7 + "|"]
    details = []
    for number, part in enumerate(PARTS, 1):
        if result := results.get(part.name):
            lines.append(f"| {number} | `{part.name}` | {' | '.join(summary(result))} |")
            if text := result.output or _list_tests(result):
                details += ["", f"### `{part.name}`", "", text]
    if others := [f"`{part.name}`" for part in PARTS if part.name not in results]:
        lines += ["", f"Not chosen or not reached, so not run: {', '.join(others)}."]
    return "\n".join(lines + details) + "\n"


def _list_tests(result: Result) -> str:
    failed, not_run = [], Counter[str]()
    for test, (outcome, reason) in result.tests.items():
        if outcome == "failed":
            failed.append(f"- Failed: `{test}`: {_plain(reason)}")
        elif outcome == "not run":
            not_run[f"`{test.partition('::')[0]}`: {_plain(reason)}"] += 1
    if len(failed) > _MOST_LISTED:
        failed[_MOST_LISTED:] = [f"- Failed: {len(failed) - _MOST_LISTED} more, in the log"]
    return "\n".join(failed + [f"- Not run: {count} of {why}" for why, count in not_run.items()])


def _plain(text: str) -> str:
    return text[:200].replace("|", "\\|").replace("<", "&lt;")
