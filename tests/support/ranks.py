"""Tests whose body runs on process groups that stay up from one test to the next."""

import os
import signal
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple
from unittest.mock import patch

import pytest

from tests.support import forkserver
from tests.support.accelerator import ACCELERATOR, CUDA_ONLY, VARIABLE


class Spec(NamedTuple):
    backend: str
    size: int
    device: str
    options: tuple


def marks_of(size, sizes):
    return [pytest.mark.thorough] if size < min(3, max(sizes)) else []


def marks_on(backend, device):
    """A `gpu` test runs on the accelerator that the environment names; "sim" needs none."""
    if device != "gpu":
        return []
    return [pytest.mark.gpu] + [pytest.mark.cuda] * (backend in CUDA_ONLY)


def on_ranks(backend, *sizes, devices=("cpu", "gpu"), **options):
    """Run a test on each of these numbers of ranks: on CPUs, and as a `gpu` test on GPUs.

    Beside a larger number, the cases on 1 and 2 CPU or "sim" ranks are `thorough`.
    """
    cases = [
        pytest.param(
            Spec(backend, size, device, tuple(options.items())),
            id=f"{backend}-{size}-{device}",
            marks=marks_on(backend, device) or marks_of(size, sizes),
        )
        for device in devices
        for size in sizes
    ]
    parametrize = pytest.mark.parametrize("ranks", cases, indirect=True)
    return lambda test: pytest.mark.usefixtures("ranks")(parametrize(test))


def on_cpu_ranks(backend, *sizes):
    """For a test that makes its tensors on the CPU."""
    return on_ranks(backend, *sizes, devices=("cpu",))


@contextmanager
def _launching_on_sim():
    """Give new ranks the simulated device. This process must not load it: that is for good."""
    from backendmap.distributed import accelerator
    from tests.support import simdevice

    simdevice.build()
    present = {"collectives_backend": lambda _: "simccl", "device_count": lambda _: 8}
    with patch.dict(os.environ, {VARIABLE: "sim"}), patch.multiple(accelerator, **present):
        yield


class Pool:
    """Ranks that are paused between tests: each idle gloo group wakes 100 times a second."""

    def __init__(self, spec):
        from backendmap.testing.process_pool import RankPool

        device = ACCELERATOR if spec.device == "gpu" else spec.device
        options = {"timeout": 60, **dict(spec.options)}
        self.ranks = RankPool(spec.backend, spec.size, device, options)

    def run(self, test, arguments):
        self._signal(signal.SIGCONT)
        with _launching_on_sim() if self.ranks.device == "sim" else nullcontext():
            fault = self.ranks.run(test, **arguments)
        self._signal(signal.SIGSTOP)
        if fault:
            pytest.fail(fault, pytrace=False)

    def close(self):
        self._signal(signal.SIGCONT)
        error = self.ranks.close()
        assert error is None, f"Ranks of {self.ranks.backend!r} did not end cleanly: {error}"

    def _signal(self, number):
        # Only the fork server ends a paused rank if the tests are killed.
        # A paused rank could leave a collective spinning on a real device.
        is_pausable = forkserver.FOLDER in os.environ and self.ranks.device in ("cpu", "sim")
        for pid in self.ranks.pids if is_pausable else ():
            with suppress(ProcessLookupError):
                os.kill(pid, number)


class Pools:
    """The pools that were used last. Older ones are closed, to bound the memory."""

    KEPT = 12

    def __init__(self):
        self._started = {}

    def get(self, spec):
        self._started[spec] = self._started.pop(spec, None) or Pool(spec)
        self.close(self.KEPT)
        return self._started[spec]

    def close(self, kept=0):
        while len(self._started) > kept:
            self._started.pop(next(iter(self._started))).close()
