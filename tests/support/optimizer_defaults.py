"""A pytest plugin that repeats each CPU test of an optimizer with `foreach` and with `fused`.

torch's default is a loop on the CPU, and `foreach` on an accelerator. The repeats are `thorough`.
"""

import inspect
import re
import sys
from contextlib import ExitStack
from functools import wraps
from unittest.mock import patch

import pytest

_USES_OPTIMIZER = re.compile(
    r"optim\.|optimizer|sgd\(|(trains|descends|steps)_alike|contract\.CHECKS"
)
_patches = ExitStack()


def pytest_generate_tests(metafunc):
    source = inspect.getsource(metafunc.function)
    if _USES_OPTIMIZER.search(source) and not re.search("foreach|fused|implementation", source):
        repeats = [pytest.param(name, marks=pytest.mark.thorough) for name in ("foreach", "fused")]
        cases = [pytest.param(None, id=pytest.HIDDEN_PARAM), *repeats]
        metafunc.parametrize("optimizer_default", cases, indirect=True)


def pytest_collection_modifyitems(items):
    def is_wanted(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        is_on_cpu = getattr(params.get("ranks"), "device", "cpu") == "cpu"
        return not params.get("optimizer_default") or (
            is_on_cpu and not item.get_closest_marker("gpu")
        )

    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def optimizer_default(request):
    if (name := getattr(request, "param", None)) is None:
        yield
        return
    pools = [request.getfixturevalue("ranks")] if "ranks" in request.fixturenames else []
    for setting in (name, None):
        set_default(setting)
        for pool in pools:
            pool.run(set_default, {"name": setting})
        if setting:
            yield


def set_default(name):
    """Make "foreach" or "fused" what torch's optimizers take in this process; None undoes it."""
    import torch

    _patches.close()
    if name is not None:  # Also for the classes that have no fused kernel.
        module = sys.modules["torch.optim.optimizer"]
        devices = "_get_foreach_kernels_supported_devices"
        _patches.enter_context(patch.object(module, devices, lambda: ["cpu"]))
    for cls in (torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad) if name == "fused" else ():
        _patches.enter_context(patch.object(cls, "__init__", _fusing(cls.__init__)))


def _fusing(init):
    @wraps(init)
    def fused_init(*args, **options):
        is_unset = options.get("foreach") is None and options.get("fused") is None
        init(*args, **options | ({"fused": True} if is_unset else {}))

    return fused_init
