"""Fresh interpreters, and distributions for them to find."""

import os
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*arguments, path=(), check=True, cwd=None):
    """Run Python with further folders on its path."""
    search = os.pathsep.join([*map(str, path), os.environ.get("PYTHONPATH", "")]).strip(os.pathsep)
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": search},
        capture_output=True,
        text=True,
        timeout=500,
        cwd=cwd,
    )
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def python(code, path=()):
    """Run a snippet in a fresh interpreter, in which a warning is an error; return its output."""
    return run("-W", "error::UserWarning", "-c", textwrap.dedent(code), path=path).stdout.strip()


def python_without(packages, folder, code):
    """Run a snippet on a copy of this environment from which `packages` are really absent."""
    site = folder / "site"
    site.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(tuple(packages)):
            (site / entry.name).symlink_to(entry)
    if "backendmap" not in packages and not (site / "backendmap").exists():
        (site / "backendmap").symlink_to(ROOT / "backendmap")
    prelude = (
        f"import sys, importlib.util; sys.path.append({str(site)!r})\n"
        f"assert not any(map(importlib.util.find_spec, {list(packages)!r}))\n"
    )
    return run("-I", "-S", "-c", prelude + textwrap.dedent(code), cwd=folder).stdout.strip()


def distribution(folder, name, entries, modules=None, requires=()):
    """Lay out an installed distribution in `folder`, as pip would."""
    info = folder / f"{name.replace('-', '_')}-1.0.dist-info"
    info.mkdir(parents=True)
    lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.0"]
    (info / "METADATA").write_text("\n".join(lines + [f"Requires-Dist: {r}" for r in requires]))
    (info / "entry_points.txt").write_text(
        "[backendmap.backends]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items())
    )
    (info / "top_level.txt").write_text("\n".join(modules or ()))
    for module, source in (modules or {}).items():
        (folder / f"{module}.py").write_text(textwrap.dedent(source))
    return folder
