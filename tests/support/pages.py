"""The examples in the README and the docs.

A block whose first line is a comment with a file's name is that file, and the commands of its page
run it. Any other block of Python runs by itself.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
THOROUGH = pytest.mark.thorough
# Each rank of these examples takes seconds to import its library.
SLOW = re.compile(r"integrations\.(lightning|trl)")
PLUGINS = ("megatron", "deepspeed", "bitsandbytes", "torchao")
FILE_NAME = re.compile(r"# ([\w/]+\.(?:py|toml))\n")


def name_of(page):
    return "-".join(page.relative_to(ROOT).with_suffix("").parts).removeprefix("docs-")


def fenced(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def files_of(page):
    found = fenced(page, "(?:python|toml)")
    return {named[1]: code for code in found if (named := FILE_NAME.match(code))}


def commands_of(page):
    return [line for code in fenced(page, "bash") for line in code.splitlines()]


def blocks(language, plugin=None):
    """Return the lone examples that name one plugin, which its environment runs, or name none."""
    found = [
        pytest.param(code, id=f"{name_of(page)}-{at}", marks=[THOROUGH] * bool(SLOW.search(code)))
        for page in PAGES
        if language == "python" or not files_of(page)
        for at, code in enumerate(fenced(page, language))
        if not FILE_NAME.match(code)
        and next((name for name in PLUGINS if f'"{name}"' in code), None) == plugin
    ]
    assert found
    return found


def run_example(folder, code):
    (folder / "example.py").write_text(code)
    run("example.py", cwd=folder, fork=True)


def follow(page, folder, commands, programs=Path(sys.executable).parent, **settings):
    """Save a page's files, and type commands into a shell. Return what each has printed."""
    for name, code in files_of(page).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(code)
    # torchrun's default port may be another test's.
    own = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "PET_STANDALONE": "1"}
    env, printed = {**os.environ, **own, "CUDA_VISIBLE_DEVICES": "", **settings}, []
    for line in commands:
        done = subprocess.run(line, shell=True, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        printed.append(done.stdout)
    return printed


def losses_in(text):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", text)]
