"""Every example in the README and the docs runs."""

import configparser
import re
import shlex

import pytest

from tests.support.processes import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example_runs(tmp_path, code):
    (tmp_path / "example.py").write_text(code)
    run("example.py", cwd=tmp_path)


@pytest.mark.parametrize("code", blocks("bash"))
def test_a_shell_example_runs(code):
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini")
    for line in code.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "backendmap":
            assert run("-m", program, *arguments).stdout
        else:
            # These start this very suite, or an environment that it is run beside.
            assert program == "scripts/tox"
            assert not arguments or arguments[1] in re.split(r",\s+", tox["tox"]["env_list"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
