"""3,000 random programs give one process's numbers, or an error that the docs state."""

import pytest
from hypothesis import given, seed, settings

from tests.support.differential import check_program, programs

LEAN = {"sequence_parallel": True, "loss_parallel": True}
# Each layout with its number of programs on each backend.
LAYOUTS = [
    ({"tp": 2}, 300),
    ({"dp": 2}, 300),
    ({"cp": 2}, 160),
    ({"dp": 3}, 60),
    ({"tp": 3}, 40),
    ({"tp": 2, "dp": 2}, 60),
    ({"cp": 2, "dp": 2}, 40),
    ({"tp": 2, "cp": 2}, 40),
    ({"tp": 2, **LEAN}, 60),
    ({"tp": 2, "ep": 2}, 40),
    ({"dp": 2, "ep": 2, "loss_parallel": True}, 60),
    ({"cp": 2, "ep": 2}, 30),
    ({"dp": 4, "ep": 2}, 30),
    ({"tp": 2, "dp": 2, "ep": 2}, 30),
    ({"tp": 2, "dp": 2, "ep": 4, **LEAN}, 30),
    ({"tp": 2, "cp": 2, "ep": 2, **LEAN}, 20),
]
PIPELINES = [
    ({"pp": 2}, 160),
    ({"pp": 3}, 40),
    ({"pp": 2, "tp": 2}, 40),
    ({"pp": 2, "dp": 2}, 60),
    ({"pp": 2, "cp": 2}, 40),
    ({"pp": 2, "tp": 2, **LEAN}, 30),
    ({"pp": 2, "dp": 2, "ep": 2}, 30),
]
CASES = [("hf", *case) for case in LAYOUTS + PIPELINES] + [("bmt", *case) for case in LAYOUTS]


@pytest.mark.parametrize(("backend", "layout", "count"), CASES, ids=str)
def test_a_program_runs_as_in_one_process(pool_of, backend, layout, count):
    @seed(repr((backend, layout)))
    @settings(max_examples=count)
    @given(programs(layout))
    def check(program):
        check_program(pool_of, backend, layout, program)

    check()
