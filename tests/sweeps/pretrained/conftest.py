import gc

import pytest


def collect():
    gc.collect()


@pytest.fixture(autouse=True)
def freed_models(ranks):
    """The ranks are kept for later tests, and would hold gigabytes of garbage until then."""
    yield
    if ranks.ranks.pids:
        ranks.run(collect, {})
