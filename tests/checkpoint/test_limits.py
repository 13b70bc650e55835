"""A malformed file is refused quickly, in a process with little address space to spare."""

import json
import re

import pytest
from torch import nn

from backendmap import checkpoint
from tests.checkpoint import malformed
from tests.support.processes import run


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return json.loads(run(malformed.__file__, tmp_path_factory.mktemp("malformed")).stdout)


@pytest.mark.parametrize("case", malformed.CASES)
def test_a_malformed_file_is_refused_with_the_cause(report, case):
    message = report[case]
    assert re.search(malformed.CASES[case][2], message), message
    assert case in message
    assert len(message) < 2000


def test_an_intact_index_opens_under_a_higher_limit_or_beside_enough_data(tmp_path, monkeypatch):
    extra = list(range(30_000))
    checkpoint.save(tmp_path, nn.Linear(1, 1), extra=extra)
    monkeypatch.setenv("BACKENDMAP_PARSE_MIB", "1")
    with pytest.raises(checkpoint.CheckpointError, match=malformed.TOO_LARGE):
        checkpoint.read(tmp_path)
    monkeypatch.setenv("BACKENDMAP_PARSE_MIB", "4")
    assert checkpoint.read(tmp_path).extra == extra
    monkeypatch.setenv("BACKENDMAP_PARSE_MIB", "1")
    with (tmp_path / "data").open("wb") as file:
        file.truncate(256 << 20)
    assert checkpoint.read(tmp_path).extra == extra
