"""The examples in the README and the docs."""

import re

import pytest

from tests.support.processes import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
THOROUGH = pytest.mark.thorough
# Each rank of these examples takes seconds to import its library.
SLOW = re.compile(r"integrations\.(lightning|trl)")
PLUGINS = ("megatron", "deepspeed", "bitsandbytes", "torchao")


def blocks(language, plugin=None):
    """Return the examples that name one plugin, which its environment runs, or that name none."""
    found = [
        pytest.param(code, id=f"{page.stem}-{number}", marks=[THOROUGH] * bool(SLOW.search(code)))
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
        if next((name for name in PLUGINS if f'"{name}"' in code), None) == plugin
    ]
    assert found
    return found


def run_example(folder, code):
    (folder / "example.py").write_text(code)
    run("example.py", cwd=folder, fork=True)
