"""Runs the body of each test marked with `on_ranks` on real processes, which tests share."""

import pytest
from hypothesis import settings

from tests.support.ranks import Pool, Spec

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def pools():
    started = {}
    yield started
    for pool in started.values():
        pool.close()


@pytest.fixture
def ranks(request, pools):
    return pools.setdefault(request.param, Pool(request.param))


@pytest.fixture
def pool_of(pools):
    """For a test that goes from one set of ranks to another."""

    def pool(backend, size, **options):
        spec = Spec(backend, size, "cpu", tuple(options.items()))
        return pools.setdefault(spec, Pool(spec))

    return pool


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    pool = pyfuncitem.funcargs.get("ranks")
    if pool is None:
        return None
    names = pyfuncitem._fixtureinfo.argnames
    pool.run(pyfuncitem.obj, {name: pyfuncitem.funcargs[name] for name in names})
    return True
