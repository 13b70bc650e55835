import gc

import pytest

from backendmap._compat.malloc import trim_heap


def collect():
    gc.collect()
    trim_heap()


@pytest.fixture(autouse=True)
def freed_models(ranks):
    """The ranks are kept for later tests, and would hold gigabytes of garbage until then."""
    yield
    if ranks.ranks.pids:
        ranks.run(collect, {})
