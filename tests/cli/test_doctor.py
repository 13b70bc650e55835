"""What `doctor` says of the installation, and how it and `init` notice a replaced NCCL."""

import json
import shutil
import subprocess

import pytest
import torch
import transformers
from typer.testing import CliRunner

from backendmap._compat import versions
from backendmap.cli import app
from tests.support.processes import python, run
from tests.support.ranks import on_ranks

LIBRARY = "nvidia/nccl/lib/libnccl.so.2"
OLD, OWN, NEW = ("cu11", "2.21.5"), ("cu13", "2.28.9"), ("cu12", "2.30.7")
CURE = "Run: pip install --force-reinstall --no-deps nvidia-nccl-cu13==2.28.9"


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", "hf", *arguments]).stdout


def test_it_shows_the_versions_and_whether_they_are_tested(monkeypatch):
    monkeypatch.setitem(versions.TESTED, "transformers", ((3, 0), (3, 1)))
    report = json.loads(doctor("--json"))
    assert report["errors"] == []
    assert report["packages"]["transformers"] == {
        "version": transformers.__version__,
        "tested": False,
        "tested_range": "3.0 to 3.1",
    }
    assert torch.__version__.startswith(report["packages"]["torch"]["version"])
    assert f"transformers {transformers.__version__}: not tested; 3.0 to 3.1 are" in doctor()


@on_ranks("hf", 2, devices=["sim", "gpu"])
def test_it_shows_the_device():
    device = json.loads(doctor("--json"))["device"]
    assert device["type"] == torch.accelerator.current_accelerator().type
    assert device["count"] == torch.accelerator.device_count()
    assert device["collectives"] == torch.distributed.get_backend()
    assert doctor().startswith(f"device: {device['count']} x {device['type']}")


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """For each version, a library that tells it as NCCL does. They differ in size, as NCCL's do."""
    built = {}
    for index, (_, version) in enumerate((OLD, OWN, NEW)):
        code = "{}{:02}{:02}".format(*map(int, version.split(".")))
        source = f"int ncclGetVersion(int* v) {{ *v = {code}; return 0; }}"
        built[version] = path = tmp_path_factory.mktemp("nccl") / "libnccl.so.2"
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", "-xc", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        path.write_bytes(path.read_bytes() + bytes(index))
    return built


@pytest.fixture
def install(tmp_path, libraries):
    """Lay out torch's metadata, and NCCL's wheels one over the other, as pip does."""

    def write(name, version, *lines):
        (info := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *lines]
        (info / "METADATA").write_text("\n".join(fields))
        return info

    def install(*wheels, requires='nvidia-nccl-cu13==2.28.9; platform_system == "Linux"'):
        write("torch", "2.11.0", f"Requires-Dist: {requires}")
        (tmp_path / LIBRARY).parent.mkdir(parents=True)
        for cuda, version in wheels:
            size = shutil.copy(libraries[version], tmp_path / LIBRARY).stat().st_size
            (write(f"nvidia-nccl-{cuda}", version) / "RECORD").write_text(f"{LIBRARY},,{size}\n")
        return tmp_path

    return install


def describe(site, loaded):
    code = f"import ctypes; ctypes.CDLL({str(loaded)!r}); from backendmap.core import nccl"
    return python(f"{code}; print(nccl.describe_loaded())", path=[site])


@pytest.mark.parametrize(
    ("wheels", "options"),
    [
        pytest.param([OLD, OWN], {}, id="restored"),
        pytest.param([OWN, NEW], {}, id="a newer one over it"),
        pytest.param([OLD, ("cu13", "2.30.7")], {}, id="upgraded"),
        pytest.param([("cu13", "2.21.5")], {}, id="downgraded on purpose"),
        pytest.param([OWN, OLD], {"requires": "sympy"}, id="a CPU, conda or container build"),
    ],
)
def test_a_sound_nccl_passes(install, wheels, options):
    site = install(*wheels, **options)
    assert describe(site, site / LIBRARY) == "None"


def test_a_replaced_nccl_passes_if_another_is_loaded_instead(install, libraries):
    site = install(OWN, OLD)
    assert describe(site, libraries["2.30.7"]) == "None"
    assert describe(site, site / LIBRARY).endswith(CURE)


@pytest.mark.skipif(bool(torch.version.cuda), reason="this build has loaded the real NCCL first")
def test_a_torch_that_runs_on_a_replaced_nccl_is_refused(install):
    site = install(OWN, OLD)
    code = f"""
        import ctypes, pytest, backendmap as bm
        from backendmap.cli import app
        ctypes.CDLL({str(site / LIBRARY)!r})
        for start in (lambda: bm.init("hf", "cuda"), lambda: bm.launch(print, 2, "hf", "cuda")):
            with pytest.raises(RuntimeError, match="nvidia-nccl-cu11 has installed.*{CURE}"):
                start()
        with pytest.warns(RuntimeWarning, match="{CURE}"):
            bm.init("hf", "cpu")
        app(["doctor", "hf", "--json"])
    """
    (error,) = json.loads(python(code, path=[site], fork=True))["errors"]
    assert error.endswith(CURE)


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_torch_that_cannot_be_imported_gets_the_cure(install, is_removed):
    site = install(OWN, OLD)
    text = "libtorch_cuda.so: undefined symbol: ncclCommWindowDeregister"
    if is_removed:
        (site / LIBRARY).unlink()
        text = "libnccl.so.2: cannot open shared object file: No such file or directory"
    (site / "torch.py").write_text(f"raise ImportError({text!r})")
    failed = run("-c", "import backendmap as bm; bm.init()", path=[site], check=False)
    assert failed.stderr.strip().endswith(CURE)
    done = run("-m", "backendmap", "doctor", "hf", "--json", path=[site], check=False)
    report = json.loads(done.stdout)
    assert (done.returncode, report["device"]) == (1, None)
    assert report["errors"][0].endswith(CURE)
