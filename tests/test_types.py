"""mypy needs torch and the frameworks. As a test, it shares their one installation."""

from tests.support.processes import ROOT, run


def test_the_source_passes_mypy():
    assert run("-m", "mypy", cwd=ROOT).stdout.startswith("Success")
