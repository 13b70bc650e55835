"""A pytest plugin that selects one part's tests, and records each result as it comes.

pytest writes its own JUnit file at the end, which a part that is stopped does not reach.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from gpu_kit.parts import find_part, framework_of, part_of


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--part", type=find_part, help="run only the tests of this part")
    parser.addoption("--passed", type=Path, help="leave out the tests in this list of JSON")
    parser.addoption("--record", type=Path, help="append a line of JSON for each result")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.record and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config.option.record))


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Leave out the folders of other frameworks, which may not be installed."""
    if not (config.option.part and collection_path.is_dir()):
        return None
    if collection_path.name == "docs":  # It imports every integration, and has no `gpu` test.
        return True
    return framework_of(collection_path.name) not in (None, config.option.part.framework) or None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if part := config.option.part:
        # pytest would sort a file that is named beside its folder in among the others.
        items[:] = sorted(
            (item for item in items if part_of(item.nodeid) == part),
            key=lambda item: [not item.nodeid.startswith(path) for path in part.paths],
        )
    passed = _read_passed(config.option.passed) if config.option.passed else ()
    items[:] = [item for item in _interleave_cases(items) if item.nodeid not in passed]


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    """An earlier run may have been stopped after its last test."""
    passed = session.config.option.passed
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and passed and _read_passed(passed):
        session.exitstatus = pytest.ExitCode.OK


def _read_passed(file: Path) -> set[str]:
    return set(json.loads(file.read_text()))


def _interleave_cases(items: list[pytest.Item]) -> list[pytest.Item]:
    """Put a case of each test before the second of any, so that a short run tells the most.

    Each test starts at another of its cases, or all would start on the same layout.
    """
    tests = defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    turns = {
        item: (index - start) % len(cases)
        for start, cases in enumerate(tests.values())
        for index, item in enumerate(cases)
    }
    return sorted(items, key=turns.__getitem__)


class Recorder:
    """Writes ``[test, outcome, reason]``. A test's last line counts, unless one says "failed"."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_listed = path, False

    def _write(self, test: str, outcome: str, reason: str = "") -> None:
        with self._path.open("a") as file:
            file.write(json.dumps([test, outcome, reason]) + "\n")

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        for test in () if self._is_listed else ids:
            self._write(test, "not run", "not reached")
        self._is_listed = True

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            print(f"\nFAILED {report.nodeid}", report.longreprtext, sep="\n", flush=True)
            print(*(text for _, text in report.sections), sep="\n", flush=True)
            self._write(report.nodeid, "failed", _cause(report))
        elif report.skipped:
            reason = getattr(report, "wasxfail", None)
            reason = report.longrepr[2] if reason is None else f"expected to fail: {reason}"
            self._write(report.nodeid, "not run", reason.removeprefix("Skipped: "))
        elif report.when == "setup":
            self._write(report.nodeid, "not run", "still running at the end")
        elif report.when == "call":
            self._write(report.nodeid, "passed")

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.pytest_runtest_logreport(report)


def _cause(report: Any) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else report.longreprtext).strip().splitlines()
    # Of a bare traceback, the last line says most.
    return lines[0 if crash and not lines[0].endswith(":") else -1] if lines else ""
