import pytest

from tests.support.pages import blocks, run_example


@pytest.mark.parametrize("code", blocks("python", "torchao"))
def test_the_example_in_the_docs_runs(tmp_path, code):
    run_example(tmp_path, code)
