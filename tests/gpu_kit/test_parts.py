"""The parts have all `gpu` tests and all benchmarks of an accelerator, each once."""

import re
import time

import pytest

from gpu_kit.parts import PARTS, find_part, part_of
from gpu_kit.runner import Runner
from tests.support.processes import ROOT, run

SWEEPS = sorted({file.parent.relative_to(ROOT) for file in ROOT.glob("tests/sweeps/*/test_*.py")})


def collect(*arguments):
    options = "--collect-only", "-q", "-m", "gpu", "-p", "gpu_kit.plugin"
    output = run("-m", "pytest", *options, *arguments, cwd=ROOT, fork=True).stdout
    return re.findall(r"^tests/\S+\.py::.*", output, re.MULTILINE)


@pytest.mark.thorough
def test_pytest_finds_each_gpu_test_in_exactly_one_part():
    # Importing that sweep takes a package that this environment lacks. The next test covers it.
    parts = [part for part in PARTS if part.paths and part.name != "operations"]
    sweeps = [folder for folder in SWEEPS if folder.name != "operations"]
    found = [collect(f"--part={part.name}", *part.paths) for part in parts]
    assert all(found)
    # In one call, pytest would drop the sweeps as lying within `tests`, and then not enter them.
    expected = collect("tests") + collect(*sweeps)
    assert sorted(test for tests in found for test in tests) == sorted(expected)


def test_each_sweep_with_gpu_tests_has_a_part_and_each_path_exists():
    paths = [path for part in PARTS for path in part.paths]
    assert all((ROOT / path).exists() for path in paths)
    for folder in SWEEPS:
        source = "".join(file.read_text() for file in (ROOT / folder).glob("*.py"))
        assert (str(folder) in paths) == bool(re.search(r"@on_(ranks|layouts)|mark\.gpu", source))


@pytest.mark.parametrize(
    ("test", "name"),
    [
        ("tests/parallel/test_parallelize.py::test_a[hf-2-gpu]", "layouts"),
        ("tests/parallel/tensor/test_styles.py::test_a[hf-2-gpu]", "attention"),
        ("tests/parallel/tensors/test_a.py::test_a[hf-2-gpu]", "habits"),
        ("tests/parallel/test_paths.py::test_a[bmt-2-gpu]", "bmt-habits"),
        ("tests/backends/bmt/test_names.py::test_a[hf-2-gpu]", "bmt"),
        ("tests/entry_points/megatron/test_layers.py::test_a[bmt-2-gpu]", "megatron"),
        ("tests/sweeps/zoo/test_zoo.py::test_a[megatron-bert-hf-2-gpu]", "zoo"),
        ("tests/new/test_a.py::test_as_megatron_does[hf-2-gpu]", "others"),
    ],
)
def test_a_test_goes_by_its_framework_and_then_by_the_longest_path(test, name):
    assert part_of(test).name == name


def test_a_part_is_found_by_name_or_number():
    assert find_part("1") == find_part("layouts") == PARTS[0]
    with pytest.raises(ValueError, match=r"no part '0'\. Choose from 1 layouts, 2 "):
        find_part("0")


def test_each_benchmark_that_starts_ranks_has_a_part():
    scripts = {file.name for file in ROOT.glob("benchmarks/*.py") if "launch(" in file.read_text()}
    scripts -= {"activations.py"}  # It counts on the simulated device.
    assert scripts == {part.benchmark.split()[0] for part in PARTS if part.benchmark}


def test_the_docs_list_the_parts_by_their_numbers():
    text = (ROOT / "docs/internals/gpu.md").read_text()
    page = text.partition("### Parts")[2].partition("\n#")[0]
    listed = re.findall(r"(\d+) `([\w-]+)`", page)
    assert listed == [(str(number), part.name) for number, part in enumerate(PARTS, 1)]


# Their peers, transformers' own parallelism and FSDP2, refuse the simulated device.
NEED_CUDA = ("bench-tensor", "bench-trainer", "bench-experts")
NEED_CUDA += ("bench-estimates",)  # Its other pairs are those of `test_peaks.py`.


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [p.name for p in PARTS if p.benchmark and not p.framework and p.name not in NEED_CUDA]
)
def test_a_benchmark_runs_on_the_simulated_device(name, tmp_path):
    runner = Runner(tmp_path, None, "sim", workers=1, test_seconds=120, machine="described")
    result = runner.run(find_part(name), tmp_path / "log", time.monotonic() + 550)
    assert result.outcome == "passed", (tmp_path / "log").read_text()
    assert re.search(r"\| (met|\*\*missed\*\*) \|", result.output)
