"""Random programs give one process's numbers. tests/sweeps/differential runs many more."""

import pytest
from hypothesis import Phase, given, seed, settings

from tests.support.differential import Program, check_program, programs


@pytest.mark.parametrize("backend", ["hf", "bmt"])
@pytest.mark.parametrize("layout", [{"tp": 2}, {"dp": 2}, {"cp": 2}], ids=str)
def test_a_program_runs_as_in_one_process(pool_of, backend, layout):
    @seed(repr((layout, backend)))
    @settings(max_examples=5, phases=[Phase.generate])
    @given(programs(layout))
    def check(program):
        check_program(pool_of, backend, layout, program)

    check()


HARD = [
    ("hf", {"dp": 2}, "Scaled", "foreach", {"late lora"}),
    ("hf", {"dp": 2}, "Attention", "adamw", {"paths", "two calls", "lora"}),
    ("hf", {"dp": 2}, "MLP", "sgd", {"own head", "two backwards"}),
    ("hf", {"dp": 2}, "MLP", "sgd", {"penalty", "mask hook", "late hook"}),
    ("hf", {"dp": 2}, "MLP", "sgd", {"penalty", "late hook", "lora", "paths", "two backwards"}),
    ("hf", {"dp": 2}, "MLP", "by hand", {"lora", "torch clip"}),
    ("hf", {"dp": 3}, "Attention", "sgd", {"penalty", "accumulate"}),
    ("hf", {"tp": 2, "dp": 2}, "MLP", "sgd", {"penalty", "freeze"}),
    ("hf", {"cp": 2, "dp": 2}, "FusedExperts", "sgd", {"checkpoint"}),
    ("bmt", {"dp": 2}, "MLP", "sgd", {"late lora", "paths", "two calls", "late hook"}),
]


@pytest.mark.parametrize(("backend", "layout", "kind", "optimizer", "habits"), HARD)
def test_a_combination_that_random_programs_rarely_reach(
    pool_of, backend, layout, kind, optimizer, habits
):
    check_program(
        pool_of, backend, layout, Program((kind,), True, optimizer, frozenset(habits), True, 1)
    )
