"""Further interpreters, and distributions for them to find."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tests.support import forkserver

ROOT = Path(__file__).parents[2]
_SECONDS = 500


def run(*arguments, path=(), check=True, cwd=None, fork=False):
    """Run Python with further folders on its path.

    With `fork`, it starts with torch and transformers imported, as its ranks do.
    """
    search = os.pathsep.join([*map(str, path), os.environ.get("PYTHONPATH", "")]).strip(os.pathsep)
    words, env = list(map(str, arguments)), {**os.environ, "PYTHONPATH": search}
    if fork and forkserver.FOLDER in env:
        done = _run_forked(words, env, cwd)
    else:
        options = {"capture_output": True, "text": True, "timeout": _SECONDS}
        done = subprocess.run([sys.executable, *words], env=env, cwd=cwd, **options)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def _run_forked(arguments, env, cwd):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        process = forkserver.Forked(arguments, env, cwd, out.fileno(), errors.fileno())
        process.stdin.close()
        try:
            process.wait(_SECONDS)
        finally:
            if process.poll() is None:
                forkserver.kill(process.pid)
        out.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(arguments, process.wait(), out.read(), errors.read())


def python(code, path=(), fork=False):
    """Run a snippet in another interpreter, in which a warning is an error; return its output."""
    strict = "import sys, warnings; warnings.simplefilter('error', UserWarning); exec(sys.argv[1])"
    return run("-c", strict, textwrap.dedent(code), path=path, fork=fork).stdout.strip()


def python_without(packages, folder, code):
    """Run a snippet on a copy of this environment from which `packages` are really absent."""
    site = folder / "site"
    site.mkdir()
    # The GPU kit installs to a second folder.
    installed = [path for path in map(Path, sys.path) if any(path.glob("*.dist-info"))]
    for entry in (entry for path in installed for entry in path.iterdir()):
        if not entry.name.startswith(tuple(packages)) and not (site / entry.name).is_symlink():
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
