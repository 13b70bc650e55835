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
    items[:] = filter(_is_wanted, items)


def _is_wanted(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if not params.get("optimizer_default"):
        return True
    marks = [mark.name for mark in item.iter_markers()]
    is_on_cpu = "gpu" not in marks and getattr(params.get("ranks"), "device", "cpu") == "cpu"
    check = params.get("check")
    may_step = not inspect.isfunction(check) or _USES_OPTIMIZER.search(inspect.getsource(check))
    # A case that is `thorough` anyway has a quicker one of its kind, which is repeated.
    return is_on_cpu and may_step and marks.count("thorough") == 1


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
    if name == "fused":
        _patches.enter_context(module.register_optimizer_step_pre_hook(_unfuse_where_torch_fails))


def _unfuse_where_torch_fails(optimizer, *_):
    """No fused kernel takes sparse gradients, and the CPU's SGD skips most 16-bit elements.

    That one also raises if a parameter gets its first gradient in a later step than another.
    """
    for group in (group for group in optimizer.param_groups if group.get("fused")):
        params = [param for param in group["params"] if param.grad is not None]
        is_sgd, grads = "momentum" in group, [param.grad for param in params]
        is_late = is_sgd and len({bool(optimizer.state.get(param)) for param in params}) > 1
        if is_late or any(g.is_sparse or (is_sgd and g.element_size() == 2) for g in grads):
            group["fused"] = None


def _fusing(init):
    @wraps(init)
    def fused_init(*args, **options):
        is_unset = options.get("foreach") is None and options.get("fused") is None
        init(*args, **options | ({"fused": True} if is_unset else {}))

    return fused_init
