"""Random programs give one process's numbers. tests/sweeps/differential runs many more."""

import pytest
from hypothesis import Phase, given, seed, settings

from tests.support.differential import check_program, programs


@pytest.mark.parametrize("backend", ["hf", "bmt"])
@pytest.mark.parametrize("layout", [{"tp": 2}, {"dp": 2}, {"cp": 2}], ids=str)
def test_a_program_runs_as_in_one_process(pool_of, backend, layout):
    @seed(repr((layout, backend)))
    @settings(max_examples=10, phases=[Phase.generate])
    @given(programs())
    def check(program):
        check_program(pool_of, backend, layout, program)

    check()
