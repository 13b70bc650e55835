"""The files of the release, in 9b417a4/."""

import runpy
from pathlib import Path

from tests.support.processes import distribution

FOLDER = Path(__file__).with_name("9b417a4")
PICKLES = FOLDER / "pickles"
VALUES = runpy.run_path(FOLDER / "values.py")


def install_plugins(folder):
    """Return a search path on which the release's plugins hide today's of the same names."""
    import tomllib

    path = [folder]
    for source in sorted((FOLDER / "plugins").iterdir()):
        table = tomllib.loads((source / "pyproject.toml").read_text())
        project = table["project"]
        entries = project["entry-points"]["backendmap.backends"]
        distribution(folder, project["name"], entries, requires=project["dependencies"])
        path.append(source)
    return path
