import pytest

from tests.support.pages import blocks, run_example
from tests.support.same_mlp import same_mlp


@pytest.mark.parametrize("code", blocks("python", "deepspeed"))
def test_the_example_in_the_docs_runs(tmp_path, code):
    run_example(tmp_path, code)


@pytest.mark.thorough
def test_the_example_builds_the_same_mlp():
    error, chosen = same_mlp("deepspeed")
    assert (error < 1e-5, chosen) == (True, ["deepspeed.zero3"] * 2)
