"""The gathered wheels are all that is missing beside torch and transformers."""

import zipfile
from importlib.metadata import PackageNotFoundError, distribution, requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpu_kit import wheels
from gpu_kit.commands import Failed


def required_by(name):
    needs = map(Requirement, requires(name) or ())
    return {
        canonicalize_name(need.name)
        for need in needs
        if not need.marker or need.marker.evaluate({"extra": "", "python_version": "3.12"})
    }


def with_dependencies(names):
    found, waiting = set(), {Requirement(name).name for name in names}
    while waiting:
        found.add(name := waiting.pop())
        try:
            waiting |= required_by(name) - found
        except PackageNotFoundError:
            assert name == "expecttest", "Only a sweep's environment has that one."
    return found


def test_what_is_gathered_alone_has_its_requirements():
    alone = {*wheels.WITHOUT_DEPENDENCIES, *wheels.BUILT_HERE, "bmtrain"}
    there = alone | with_dependencies(["torch", "transformers", *wheels.WITH_DEPENDENCIES])
    needed = set().union(*map(required_by, [*alone, "backendmap"]))
    assert needed - there == set(wheels.LEFT_OUT)


def test_bitsandbytes_keeps_the_libraries_of_one_cuda_and_the_cpu(tmp_path):
    names = [str(file) for file in distribution("bitsandbytes").files]
    with zipfile.ZipFile(wheel := tmp_path / "bitsandbytes.whl", "w") as archive:
        for name in names:
            archive.writestr(name, name)
    wheels.keep_kernels(wheel, "13")
    with zipfile.ZipFile(wheel) as archive:
        kept = {name: archive.read(name).decode() for name in archive.namelist()}
    libraries = [name.rpartition("_")[2] for name in kept if name.endswith(".so")]
    assert libraries == ["cpu.so", "cuda130.so", "cuda132.so"]
    assert all(kept[name] == name for name in names if not name.endswith(".so"))
    assert list(tmp_path.iterdir()) == [wheel]


def test_wheels_of_50_mib_are_refused_and_fewer_replace_only_the_old_wheels(tmp_path):
    (new := tmp_path / "new").mkdir()
    (folder := tmp_path / "wheels").mkdir()
    for name in ("old.whl", "notes.txt"):
        (folder / name).touch()
    with (new / "large.whl").open("wb") as file:
        file.truncate(50 * 2**20)
        with pytest.raises(Failed, match=r"have 50\.0 MiB.*largest is large\.whl"):
            wheels.replace_wheels(new, folder)
        assert {path.name for path in folder.iterdir()} == {"old.whl", "notes.txt"}
        file.truncate(50 * 2**20 - 1)
    wheels.replace_wheels(new, folder)
    assert {path.name for path in folder.iterdir()} == {"large.whl", "notes.txt"}
