"""The workflow for GitHub Actions runs each environment of tox.ini that needs no GPU."""

import configparser
import re

import yaml

from tests.support.processes import ROOT

JOBS = yaml.safe_load((ROOT / ".github/workflows/tests.yml").read_text())["jobs"]
TOX = configparser.ConfigParser(interpolation=None)
TOX.read(ROOT / "tox.ini")


def expanded(names):
    """Return the environments in text such as "lint, core{,-py310}"."""
    terms = re.findall(r"(?=[\w{])([\w-]*)(?:\{(.*?)\})?", names)
    return {stem + ending for stem, endings in terms for ending in endings.split(",")}


def matrix(job):
    return set(JOBS[job]["strategy"]["matrix"]["env"])


def test_a_push_runs_the_default_environments():
    assert "if" not in JOBS["default"]
    assert matrix("default") == expanded(TOX["tox"]["env_list"])


def test_the_schedule_runs_all_others_that_need_no_gpu():
    defined = expanded(" ".join(section.partition(":")[2] for section in TOX.sections()))
    on_cpus = {name for name in defined if not name.startswith("gpu")}
    assert matrix("on-request") == on_cpus - matrix("default")


def test_each_job_sets_up_the_pythons_that_its_environments_name():
    for name, job in JOBS.items():
        (setup,) = (step for step in job["steps"] if "setup-python" in step.get("uses", ""))
        named = {f"3.{minor}" for minor in re.findall(r"-py3(\d+)", " ".join(matrix(name)))}
        assert named <= set(setup["with"]["python-version"].split())
