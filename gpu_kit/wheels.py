"""Gathers what a machine with torch and transformers lacks, and installs it to a scratch folder."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from importlib.metadata import distribution
from pathlib import Path

from gpu_kit import ROOT
from gpu_kit.commands import Failed, Shell

MAX_BYTES = 50 << 20
# These come with all that they require.
WITH_DEPENDENCIES = (
    *("pydantic", "importlib-metadata", "xxhash"),
    *("pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "expecttest"),
    # To build the plugins and the simulated device. torch has the bound.
    *("setuptools>=77,<82", "ninja"),
    # What the next two lists require, beyond torch and transformers.
    *("einops", "hjson", "msgpack", "py-cpuinfo", "pillow", "psutil", "requests"),
    *("lightning-utilities", "dill<0.4.2", "multiprocess<0.70.20"),
)
# These require torch, or what is too large to bring.
WITHOUT_DEPENDENCIES = (
    *("accelerate", "peft", "diffusers", "megatron-core", "bitsandbytes", "torchao", "torchdata"),
    *("lightning", "torchmetrics", "trl", "datasets"),
)
# Pure Python, but published only as source.
BUILT_HERE = ("deepspeed", "model-center")
# BMTrain's NCCL would replace torch's. Only ModelCenter's tokenizers use jieba, which has 19 MB.
# Lightning does not import pytorch-lightning. The rest is for TRL's datasets.
LEFT_OUT = ("nvidia-nccl-cu11", "jieba", "pytorch-lightning", "pandas", "pyarrow")


def gather(folder: Path, python: str, cuda: str) -> None:
    """Replace the wheels in ``folder`` with those for x86-64 Linux with this Python and CUDA."""
    target = ["--only-binary=:all:", f"--python-version={python}"]
    platforms = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 29))]
    target += [f"--platform={platform}_x86_64" for platform in platforms]
    with tempfile.TemporaryDirectory() as new:
        for arguments in (
            ["download", "-d", new, *target, *WITH_DEPENDENCIES],
            ["download", "-d", new, *target, "--no-deps", *WITHOUT_DEPENDENCIES],
            ["wheel", "-w", new, "--no-deps", *BUILT_HERE],
            # It has no wheel beyond Python 3.11.
            ["download", "-d", new, "--no-deps", "--no-binary=bmtrain", "bmtrain"],
        ):
            pinned = ["--quiet", "--constraint", ROOT / "constraints.txt"]
            subprocess.run([sys.executable, "-m", "pip", *arguments, *pinned], check=True)
        (bitsandbytes,) = Path(new).glob("bitsandbytes-*.whl")
        keep_kernels(bitsandbytes, cuda)
        replace_wheels(Path(new), folder)


def keep_kernels(wheel: Path, cuda: str) -> None:
    """Drop bitsandbytes' libraries for other devices, which are most of its 41 MiB."""
    others = re.compile(rf"bitsandbytes/libbitsandbytes_(?!cpu|cuda{cuda}\d\.)")
    full = wheel.rename(wheel.with_suffix(".zip"))
    with zipfile.ZipFile(full) as source, zipfile.ZipFile(wheel, "w") as kept:
        for entry in source.infolist():
            if not others.match(entry.filename):
                kept.writestr(entry, source.read(entry))
    full.unlink()


def replace_wheels(source: Path, folder: Path) -> None:
    files = sorted(source.iterdir(), key=lambda file: file.stat().st_size)
    size = sum(file.stat().st_size for file in files)
    if size >= MAX_BYTES:
        raise Failed(
            f"The wheels have {size / 2**20:.1f} MiB, and must have under {MAX_BYTES >> 20}. "
            f"The largest is {files[-1].name}. Shorten the lists in {__file__}."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for old in (*folder.glob("*.whl"), *folder.glob("bmtrain-*.tar.gz")):
        old.unlink()
    for file in files:
        shutil.move(file, folder)
    print(f"{folder} has {len(files)} files and {size / 2**20:.1f} MiB.")


def install(shell: Shell, wheels: Path, site: Path) -> None:
    """Install the wheels, and the plugins of this working tree, to ``site``."""
    pip = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
    pip += ["--no-cache-dir", "--no-build-isolation", "--disable-pip-version-check"]
    shell.python(*pip, "--target", site, *sorted(wheels.glob("*.whl")))
    # A build leaves files in its source folder.
    leftovers = shutil.ignore_patterns("build", "*.egg-info")
    plugins = shutil.copytree(ROOT / "entry_points", site.parent / "plugins", ignore=leftovers)
    shell.python(*pip, "--target", site, *(file.parent for file in plugins.glob("*/*.toml")))


def build_bmtrain(shell: Shell, wheels: Path, site: Path) -> None:
    """Compile BMTrain for this machine's GPU and torch's NCCL.

    Its own build asks for GPUs that CUDA 13 has dropped, and for another NCCL.
    """
    if not (nvcc := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")):
        raise Failed("BMTrain must be compiled, and there is no nvcc")
    (archive,) = wheels.glob("bmtrain-*.tar.gz")
    shell.run("tar", "-xf", archive, "-C", site.parent)
    source = site.parent / archive.name.removesuffix(".tar.gz")
    # One function has AVX-512 in a lambda. A flag for the whole file would crash other processors.
    adam = source / "csrc/include/adam_cpu.hpp"
    scoped = '#pragma GCC push_options\n#pragma GCC target("avx512f")\n'
    scoped += "\\g<0>\n#pragma GCC pop_options"
    adam.write_text(re.sub(r"static void .* adam_cpu_2\((?s:.*?)\n}", scoped, adam.read_text()))
    packages = Path(str(distribution("torch").locate_file("")))
    nccl = packages / "nvidia/nccl"
    # torch has pybind11's headers. Without a package of NCCL, the compiler finds the system's.
    headers = source / "csrc/include", packages / "torch/include", nccl / "include"
    shell.run(
        *(nvcc, "-shared", "-O3", "-std=c++17", "-arch=native"),
        "-Xcompiler=-fPIC,-fvisibility=hidden,-mavx,-mfma,-mf16c",
        *(f"-I{folder}" for folder in (*headers, sysconfig.get_path("include"))),
        *(source / "csrc/bind.cpp", *source.glob("csrc/cuda/*.cu")),
        *(f"-L{nccl}/lib", "-Xlinker=-l:libnccl.so.2", "-o", source / "bmtrain/C.so"),
    )
    for name in ("bmtrain", "bmtrain.egg-info"):
        (source / name).rename(site / name)
