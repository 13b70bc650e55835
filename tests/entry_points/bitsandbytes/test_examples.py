import pytest

from tests.support.pages import blocks, run_example
from tests.support.same_mlp import same_mlp


@pytest.mark.parametrize("code", blocks("python", "bitsandbytes"))
def test_the_example_in_the_docs_runs(tmp_path, code):
    run_example(tmp_path, code)


@pytest.mark.thorough
def test_the_example_builds_nearly_the_same_mlp():
    found, chosen = same_mlp("bitsandbytes")
    assert (0 < found < 0.2, chosen) == (True, ["bitsandbytes.4bit"] * 2)
