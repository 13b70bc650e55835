"""Tests whose body runs on process groups that stay up from one test to the next."""

from typing import NamedTuple
from unittest.mock import patch

import pytest


class Spec(NamedTuple):
    backend: str
    size: int
    device: str
    options: tuple


def on_ranks(backend, *sizes, **options):
    """Run a test on each of these numbers of ranks: on CPUs, and as a `gpu` test on GPUs."""
    cases = [
        pytest.param(
            Spec(backend, size, device, tuple(options.items())),
            id=f"{backend}-{size}-{device}",
            marks=[pytest.mark.gpu] if device == "cuda" else [],
        )
        for device in ("cpu", "cuda")
        for size in sizes
    ]
    parametrize = pytest.mark.parametrize("ranks", cases, indirect=True)
    return lambda test: pytest.mark.usefixtures("ranks")(parametrize(test))


def hashing_apart():
    """Ranks hash text differently. These seeds each give a set of placements another order."""
    from backendmap.distributed import launcher

    plain = launcher._environment

    def environment(rank, *rest):
        return {**plain(rank, *rest), "PYTHONHASHSEED": str((1, 7, 13, 6)[rank % 4])}

    return patch.object(launcher, "_environment", environment)


class Pool:
    def __init__(self, spec):
        from backendmap.testing.ranks import Ranks

        self.ranks = Ranks(
            spec.backend, spec.size, spec.device, {"timeout": 60, **dict(spec.options)}
        )

    def run(self, test, arguments):
        with hashing_apart():
            fault = self.ranks.run(test, **arguments)
        if fault:
            pytest.fail(fault, pytrace=False)

    def close(self):
        assert self.ranks.close() is None
