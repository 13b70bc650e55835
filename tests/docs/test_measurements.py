"""The docs have every benchmark, and explain just the misses that they show."""

import re

import pytest

from tests.support.processes import ROOT

PAGE = (ROOT / "docs/benchmarks.md").read_text()
HEADLINE = (ROOT / "docs/performance.md").read_text().splitlines()
SCRIPTS = [path for path in (ROOT / "benchmarks").glob("*.py") if "    report(" in path.read_text()]


@pytest.mark.parametrize("name", sorted(path.stem for path in SCRIPTS))
def test_a_benchmark_has_its_table_and_a_reason_for_a_miss(name):
    (section,) = (part for part in re.split(r"\n#+ ", PAGE) if f"benchmark: {name} " in part)
    title = section.partition("\n")[0]
    rows = "\n".join([section, *(row for row in HEADLINE if row.startswith(f"| [{title}]"))])
    assert "| met |" in rows or "| **missed** |" in rows
    assert ("| **missed** |" in rows) == ("\n**Missed:**" in section)
