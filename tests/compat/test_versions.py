"""The versions that are called tested are those that tox installs and that pip accepts."""

import configparser
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement

from backendmap._compat import versions
from backendmap.integrations.transformers.integration import TransformersIntegration
from tests.support.processes import ROOT, python

TOX = configparser.ConfigParser(interpolation=None)
TOX.read(ROOT / "tox.ini")


def pins(environment):
    section = "{oldest,newest}" if environment in ("oldest", "newest") else environment
    file = TOX[f"testenv:{section}".rstrip(":")]["constraints"].format(env_name=environment)
    lines = (ROOT / file).read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


def requirements(package, folder):
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    groups = project["dependencies"], *project.get("optional-dependencies", {}).values()
    found = (Requirement(line) for group in groups for line in group)
    return [each.specifier for each in found if each.name == package]


@pytest.mark.parametrize("package", versions.TESTED)
def test_tox_runs_each_end_of_the_range_and_pip_refuses_what_is_older(package):
    ends = [pins(end)[package] for end in ("oldest", "newest")]
    assert tuple(map(versions.release, ends)) == versions.TESTED[package]
    assert versions.is_tested(package, pins("")[package])
    assert pins("oldest-short") == pins("oldest")
    (specifier,) = set(requirements(package, ROOT))
    major, minor = versions.release(ends[0])
    assert list(specifier.filter([f"{major}.{minor - 1}.9", *ends])) == ends
    assert versions.tested_range(package) in (ROOT / "docs/support.md").read_text()


@pytest.mark.parametrize("end", ["oldest", "newest"])
def test_the_other_packages_have_one_version_everywhere(end):
    differing = pins(end).items() - pins("").items()
    assert {name for name, _ in differing} <= versions.TESTED.keys()


@pytest.mark.parametrize(
    "version", ["2.11.0a0+eb65b36.nv26.02", "2.13.0a0+abc.nv26.07", "2.16.0.dev20261001+cu132"]
)
def test_a_pre_release_of_torch_satisfies_the_package_and_each_plugin(version):
    folders = [ROOT, *(ROOT / "entry_points").iterdir()]
    assert all(each.contains(version) for f in folders for each in requirements("torch", f))
    assert versions.is_tested("torch", version)


@pytest.mark.parametrize("version", ["2.10.1", "2.2.0", "2.110.0", "3.11.0", "unknown", ""])
def test_a_version_outside_the_range_is_not_tested(version):
    assert not versions.is_tested("torch", version)


def test_the_ranges_are_read_without_torch():
    assert python("import backendmap._compat.versions; print('torch' in sys.modules)") == "False"


def test_each_style_in_a_plan_of_this_transformers_is_known():
    models = Path(find_spec("transformers").origin).with_name("models")
    text = "".join(file.read_text() for file in models.glob("*/configuration_*.py"))
    plans = "".join(re.findall(r"base_model_tp_plan = \{(.*?)\}", text, re.DOTALL))
    styles = set(re.findall(r'": "(\w+)"', plans))
    assert {"colwise", "rowwise"} <= styles <= TransformersIntegration.style_aliases.keys()
