"""What a user installs is complete, and does the main job far from this checkout."""

import json
import math
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.pages import commands_of, fenced, follow, losses_in
from tests.support.processes import ROOT


def call(*command, cwd):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=outside, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def files():
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return {name for name in listed.split("\0") if (ROOT / name).is_file()}


@pytest.fixture(scope="module")
def repository(tmp_path_factory, files):
    """The working tree as a commit, without the leftovers of builds that could hide a gap."""
    folder = tmp_path_factory.mktemp("repository")
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*author, "commit", "--no-gpg-sign", "-m", "Test")):
        call("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sources(repository):
    call(sys.executable, "-m", "build", cwd=repository)
    (wheel,), (sdist,) = (repository.glob(f"dist/*{end}") for end in (".whl", ".tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": repository}


def url_of(path):
    # An older pip refuses a git URL without a host.
    return f"git+file://localhost{path}" if path.is_dir() else path.as_uri()


def test_the_wheel_has_the_package_and_its_licence_and_nothing_else(sources, files):
    with zipfile.ZipFile(sources["wheel"]) as archive:
        names = set(archive.namelist())
    metadata = {name for name in names if ".dist-info/" in name}
    assert names - metadata == {name for name in files if name.startswith("backendmap/")}
    assert "backendmap/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in metadata)


def test_the_source_archive_has_the_docs_examples_plugins_and_tests(sources, files):
    with tarfile.open(sources["sdist"]) as archive:
        names = {entry.name.partition("/")[2] for entry in archive if entry.isfile()}
    generated = {name for name in names if name.startswith("backendmap.egg-info/")}
    wanted = {name for name in files if name.startswith(".github/") or not name.startswith(".")}
    assert names - generated - {"PKG-INFO", "setup.cfg"} == wanted


@pytest.fixture
def programs(tmp_path):
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    yield tmp_path / "venv/bin"
    shutil.rmtree(tmp_path / "venv")  # pytest would keep a gigabyte for each.


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_main_job_runs_in_an_empty_environment(tmp_path, programs, sources, source):
    python, url = programs / "python", url_of(sources[source])
    wanted = ("-c", ROOT / "constraints.txt", f"backendmap[hf,bmt] @ {url}")
    call(python, "-m", "pip", "install", *wanted, cwd=tmp_path)
    call(python, "-m", "pip", "check", cwd=tmp_path)
    found = call(python, "-c", "import backendmap; print(*backendmap.__path__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(programs.parent)
    assert Path(found.strip(), "py.typed").exists()
    call(programs / "backendmap", "doctor", "bmt", cwd=tmp_path)

    shutil.copy(ROOT / "examples/finetune.py", tmp_path)
    print(call(python, "finetune.py", "--backend", "bmt", "--steps", "1", cwd=tmp_path))
    (loss,) = json.loads((tmp_path / "finetuned/losses.json").read_text())
    # A model that has lost its weights does no better than a guess among its 49,152 tokens.
    assert 0 < loss < math.log(49152) / 2
    assert (tmp_path / "finetuned/model.safetensors").exists()
    shutil.rmtree(tmp_path / "finetuned")


@pytest.mark.timeout(1800)
def test_the_quickstart_runs_in_a_clone_and_an_empty_environment(tmp_path, programs, repository):
    page, pins = ROOT / "docs/quickstart.md", str(ROOT / "constraints.txt")
    call("git", "clone", repository, clone := tmp_path / "clone", cwd=tmp_path)
    printed = follow(page, clone, commands_of(page), programs, PIP_CONSTRAINT=pins, PYTHONPATH="")
    assert losses_in(printed[-1]) == pytest.approx(losses_in(*fenced(page, "text")), abs=0.0011)
