"""Every example in the README and the docs runs."""

import configparser
import re
import shlex
import shutil

import pytest

from tests.support.pages import PAGES, blocks, run_example
from tests.support.processes import ROOT, run


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example_runs(tmp_path, code):
    run_example(tmp_path, code)


@pytest.mark.parametrize("code", blocks("bash"))
def test_a_shell_example_runs(tmp_path, code):
    shutil.copytree(ROOT / "tests/checkpoint/format1", tmp_path / "run")
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini")
    for line in code.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "backendmap":
            assert run("-m", program, *arguments, cwd=tmp_path).stdout
        elif program == "torchrun":
            # tests/nodes runs it.
            assert (ROOT / next(word for word in arguments if word.endswith(".py"))).exists()
        else:
            # These start this very suite, or an environment that it is run beside.
            assert program == "scripts/tox"
            assert not arguments or arguments[1] in re.split(r",\s+", tox["tox"]["env_list"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
