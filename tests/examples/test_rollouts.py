"""Generation at tp=2 beside training at dp=2 learns as one process does."""

import re

import pytest

from tests.support.processes import ROOT, run


def rewards(*flags):
    options = "--model", "distilbert/distilgpt2", "--device", "cpu", "--lr", "1e-3", *flags
    output = run(ROOT / "examples/rollouts.py", *options, fork=True).stdout
    return re.findall(r"reward (\S+)", output)


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [(), ("--lora", "4")])
def test_it_samples_what_one_process_does_from_the_trained_weights(flags):
    found, untrained = rewards(*flags), rewards("--ranks", "1", "--lr", "0")
    assert found == rewards("--ranks", "1", *flags)
    assert found[0] == untrained[0]
    assert found[1:] != untrained[1:]
