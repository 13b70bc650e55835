"""A rank that dies or freezes ends the other within the timeout, with our message."""

import json
from functools import cache

import pytest

from backendmap.distributed.process_group import explain_lost_contact
from tests.distributed import losing
from tests.support.processes import run

# The call, the rank that is lost, and how.
ALL = [
    f"{call}-{rank}-{how}"
    for call in losing.CALLS
    for rank in (0, 1)
    for how in ("SIGSTOP", "SIGKILL")
]
QUICK = [
    *("init-0-SIGSTOP", "connect-0-SIGSTOP", "form_group-0-SIGSTOP", "save-0-SIGSTOP"),
    *("form_backend_groups-0-SIGSTOP", "save_again-0-SIGSTOP", "save-1-SIGKILL"),
    *("save_in_background-0-SIGKILL", "tp_forward-1-SIGKILL", "dp_reduce-1-SIGKILL"),
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @cache
    def run_all(backend, is_quick):
        folder = tmp_path_factory.mktemp(backend)
        cases = [case for case in ALL if (case in QUICK) == is_quick]
        done = run(losing.__file__, backend, *cases, cwd=folder, fork=True)
        return folder, json.loads(done.stdout)

    return run_all


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.thorough] * (c not in QUICK)) for c in ALL]
)
@pytest.mark.parametrize("backend", ["hf", "bmt"])
def test_the_survivor_raises_in_time_and_exits(outcomes, backend, case):
    folder, report = outcomes(backend, case in QUICK)
    exit_code, seconds = report[case]
    errors = (folder / case / f"errors{1 - int(case.split('-')[1])}").read_text()
    assert exit_code == 1, errors
    assert "lost contact with another" in errors.rpartition("Traceback")[2]
    assert "died" in errors
    # Less than a second wait, even the barrier's shorter one.
    assert seconds < 1.6 * losing.TIMEOUT


def test_a_models_own_error_is_not_taken_for_a_lost_rank():
    with pytest.raises(RuntimeError, match=r"^DataLoader timed out$"), explain_lost_contact():
        raise RuntimeError("DataLoader timed out")
