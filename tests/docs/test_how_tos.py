"""Each page with files and commands does what it says, when a reader follows it."""

import os

import pytest
import torch
import transformers

from backendmap import checkpoint
from tests.support.pages import PAGES, commands_of, fenced, files_of, follow, losses_in, name_of
from tests.support.processes import ROOT

# torchrun's ranks start from nothing, and most load a real model. `tox -e manual` runs these.
pytestmark = pytest.mark.thorough

QUICKSTART, RESUME = ROOT / "docs/quickstart.md", ROOT / "docs/how-to/resume.md"


def test_the_quickstart_prints_the_losses_that_it_shows_on_each_layout(tmp_path):
    # tests/sweeps/install starts with the first command.
    _, *commands = commands_of(QUICKSTART)
    _, *runs = follow(QUICKSTART, tmp_path, commands)
    shown = losses_in(*fenced(QUICKSTART, "text"))
    assert [losses_in(text) for text in runs] == [pytest.approx(shown, abs=0.0011)] * 3
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained")


def test_a_run_that_moves_ends_with_the_weights_of_one_that_never_stopped(tmp_path_factory):
    moved, unbroken = tmp_path_factory.mktemp("moved"), tmp_path_factory.mktemp("unbroken")
    follow(RESUME, moved, commands_of(RESUME))
    follow(RESUME, unbroken, ["python run.py --until 6"])
    expected = checkpoint.read(unbroken / "run/step-6")
    torch.testing.assert_close(dict(checkpoint.read(moved / "weights")), dict(expected))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if files_of(p) and p not in (QUICKSTART, RESUME)], ids=name_of
)
def test_the_commands_of_a_how_to_run_its_files(tmp_path, page):
    commands, site = commands_of(page), str(tmp_path / "site")
    assert all(name.partition("/")[0] in " ".join(commands) for name in files_of(page))
    path = os.pathsep.join([site, os.environ.get("PYTHONPATH", "")])
    follow(page, tmp_path, commands, PIP_TARGET=site, PYTHONPATH=path)
