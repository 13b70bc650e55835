"""The page of measurements has every benchmark, and explains just the misses that it shows."""

import re

import pytest

from tests.support.processes import ROOT

PAGE = (ROOT / "docs/performance.md").read_text()
SCRIPTS = [path for path in (ROOT / "benchmarks").glob("*.py") if "    report(" in path.read_text()]


@pytest.mark.parametrize("name", sorted(path.stem for path in SCRIPTS))
def test_a_benchmark_has_its_table_and_a_reason_for_a_miss(name):
    (section,) = (part for part in re.split(r"\n#+ ", PAGE) if f"benchmark: {name} " in part)
    assert "| met |" in section or "| **missed** |" in section
    assert ("| **missed** |" in section) == ("\n**Missed:**" in section)
