"""Runs the body of each test marked with `on_ranks` on real processes, which tests share."""

import contextlib
import os
from collections import Counter, defaultdict
from importlib.util import find_spec
from unittest.mock import patch

import pytest
from hypothesis import settings

from tests.support import forkserver
from tests.support.accelerator import ACCELERATOR, CUDA_ONLY, CUDA_ONLY_TESTS
from tests.support.ranks import Pools, Spec, marks_of

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
# Many tests damage a checkpoint that is new enough for its files to be waited for.
os.environ.setdefault("BACKENDMAP_FILE_WAIT", "0")

_PLUGINS = ("bitsandbytes", "deepspeed", "megatron", "torchao")
_QUICK_FOR_PLUGINS = ("test_conformance", "test_examples")


def pytest_addoption(parser):
    parser.addoption("--no-fork", action="store_true", help="start each process anew")


def pytest_configure(config):
    config.pluginmanager.import_plugin("tests.support.optimizer_defaults")
    config.addinivalue_line("markers", "cuda: a `gpu` test that no other accelerator can run")
    # The workers of pytest-xdist share the servers of the process that started them.
    if not (config.getoption("--no-fork") or hasattr(config, "workerinput")):
        stack = contextlib.ExitStack()
        stack.enter_context(forkserver.servers())
        config.add_cleanup(stack.close)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # The conformance kit's numbers of ranks are `thorough` by the same rule as ours.
        if item.originalname == "test_ability" and (size := item.callspec.params["world_size"]):
            for mark in marks_of(size, item.cls.world_sizes):
                item.add_marker(mark)
        # Each plugin has an environment of its own, which runs the rest.
        if item.path.parent.name in _PLUGINS and item.path.stem not in _QUICK_FOR_PLUGINS:
            item.add_marker(pytest.mark.thorough)
        if not item.get_closest_marker("gpu"):
            continue
        if item.path.parent.name in CUDA_ONLY or any(part in item.name for part in CUDA_ONLY_TESTS):
            item.add_marker(pytest.mark.cuda)
        if ACCELERATOR != "cuda" and item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.skip(reason=f"needs CUDA, not {ACCELERATOR}"))
    for item in _repeated_combinations(items):
        item.add_marker(pytest.mark.thorough)


def _repeated_combinations(items):
    """Yield the cases on ranks that a test can spare, and still have each backend and value.

    The layouts do not count as values: the cases that stay take them in turn.
    """
    tests = defaultdict(dict)
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        is_default = not any(map(item.get_closest_marker, ("gpu", "thorough")))
        if "ranks" in params and is_default and "sweeps" not in item.path.parts:
            values = {(name, id(value)) for name, value in params.items()}
            values |= {("backend", params["ranks"].backend), ("device", params["ranks"].device)}
            tests[item.parent, item.originalname][item] = values
    for cases in tests.values():
        uses = Counter()
        while useful := [item for item, values in cases.items() if _adds_value(values, uses)]:
            uses.update(
                cases.pop(min(useful, key=lambda item: sum(map(uses.__getitem__, cases[item]))))
            )
        yield from cases


def _adds_value(values, uses):
    return any(name not in ("ranks", "layout") for name, _ in values - uses.keys())


@pytest.fixture(scope="module", autouse=True)
def _fork_ranks(request):
    """Have `launch` fork its ranks, except in a module whose subject is how it starts them."""
    if find_spec("torch") is None or request.node.get_closest_marker("own_launcher"):
        yield
        return
    with patch("backendmap.distributed.launcher._spawn", forkserver.spawn_rank):
        yield


@pytest.fixture(scope="session")
def pools():
    with contextlib.closing(Pools()) as started:
        yield started


@pytest.fixture
def ranks(request, pools):
    return pools.get(request.param)


@pytest.fixture
def pool_of(pools):
    """For a test that goes from one set of ranks to another."""

    def pool(backend, size, **options):
        return pools.get(Spec(backend, size, "cpu", tuple(options.items())))

    return pool


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    pool = pyfuncitem.funcargs.get("ranks")
    if pool is None:
        return None
    names = pyfuncitem._fixtureinfo.argnames
    pool.run(pyfuncitem.obj, {name: pyfuncitem.funcargs[name] for name in names})
    return True
