"""Every example in the README and the docs runs."""

import configparser
import re
import shlex
import shutil

import pytest
from typer.testing import CliRunner

from backendmap.cli import app
from tests.support.pages import PAGES, blocks, name_of, run_example
from tests.support.processes import ROOT, run


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example_runs(tmp_path, code):
    run_example(tmp_path, code)


@pytest.mark.parametrize("code", blocks("bash"))
def test_a_shell_example_runs(tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/checkpoint/format1", tmp_path / "run")
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini")
    # tests/sweeps/nodes submits the batch script.
    for line in [] if "#SBATCH" in code else code.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "backendmap" and arguments[0] == "doctor":
            assert run("-m", program, *arguments, fork=True).stdout
        elif program == "backendmap":
            # A new process would spend seconds on importing transformers.
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert (result.exit_code, bool(result.stdout)) == (0, True), result.output
        elif program in ("torchrun", "sbatch"):
            # tests/sweeps/nodes runs it.
            assert (ROOT / next(word for word in arguments if word.endswith(".py"))).exists()
        else:
            # These start this very suite, or another environment of the workflow.
            assert program == "scripts/tox"
            assert not arguments or f"testenv:{arguments[1]}" in tox


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in set(re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no heading {anchor}."


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
