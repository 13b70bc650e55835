"""The base class of a plugin's conformance tests."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from importlib import import_module, util
from typing import TYPE_CHECKING, Any, ClassVar

import pytest

import backendmap as bm
from backendmap.core.messages import format_choices
from backendmap.testing import capabilities
from backendmap.testing.process_pool import RankPool

if TYPE_CHECKING:
    from torch import Tensor, nn

for _module in ("name_checks", "storage_checks", "layer_checks", "model_checks", "tool_checks"):
    import_module(f"{__package__}.{_module}")


class Conformance:
    """The conformance tests of one backend, as a base class for pytest.

    Derive a class named ``Test...`` from it, at the top level of a test file. The class gets one
    test for each ability that the backend declares, on each number of ranks.

    Attributes:
        backend: the backend's name. Most plugins set nothing else.
        world_sizes: the numbers of ranks to test on.
        device: "cpu", or an accelerator's type such as "cuda".
        lacks: abilities to leave out, each with the reason.
        size_multiple: multiplies the sizes of all layers, for a backend that needs round ones.
        tolerance: the largest error of float32 outputs and gradients, relative to the largest
            expected value.
        quantization_error: the largest relative error of a quantised weight, by norm.
    """

    backend: ClassVar[str]
    world_sizes: ClassVar[tuple[int, ...]] = (1, 2, 3)
    device: ClassVar[str] = "cpu"
    lacks: ClassVar[Mapping[str, str]] = {}
    size_multiple: ClassVar[int] = 1
    tolerance: ClassVar[float] = 1e-5
    quantization_error: ClassVar[float] = 0.2

    _failures: ClassVar[dict[tuple[str, int], str | None]]
    _pool: ClassVar[RankPool | None]

    def options(self, world_size: int) -> dict[str, Any]:
        """Return the options with which ``backendmap.init`` starts this many ranks.

        Args:
            world_size: the number of ranks.

        Returns:
            Keyword arguments for ``backendmap.init``, such as ``{"tp_size": 2}``. By default none.
        """
        return {}

    def layers(self) -> Iterator[nn.Module]:
        """Yield further layers to check, made the framework's own way. Runs on each rank.

        Yields:
            Linears, embeddings or norms of the backend. By default none.
        """
        yield from ()

    def call(self, layer: nn.Module, x: Tensor) -> Any:
        """Call one of ``layers()`` on the full input.

        Args:
            layer: a layer that `layers` yielded.
            x: the full input, which is the same on all ranks.

        Returns:
            The output, or an (output, bias) pair. It may hold only this rank's output features.
        """
        return layer(x)

    def share(self, batch: Tensor) -> Tensor:
        """Return this rank's rows of a batch. By default all ranks are data parallel.

        Args:
            batch: the global batch, which is the same on all ranks.

        Returns:
            The local batch: a chunk of ``batch`` along its first dimension.
        """
        return batch.chunk(bm.world_size())[bm.rank()]

    @classmethod
    def results(cls) -> dict[str, str]:
        """Return each ability's outcome, running the checks that have not run yet.

        Returns:
            For each ability, "yes" if it passes on every world size, "FAILS" if it does not, and
            "no" if the backend does not declare it or ``lacks`` names it.

        Raises:
            TypeError: ``backend`` is not set, ``world_sizes`` is empty or has a size below 1, or
                the class is defined inside a function.
            ValueError: ``backend`` or a key of ``lacks`` is unknown.
        """
        cases = cls._cases()
        failed = {ability for ability, size in cases if cls._get_failure(ability, size)}
        cls.teardown_class()
        tested = {ability for ability, _ in cases}
        return {
            ability: "FAILS" if ability in failed else "yes" if ability in tested else "no"
            for ability in capabilities.NEEDS
        }

    def test_ability(self, ability: str, world_size: int) -> None:
        if failure := self._get_failure(ability, world_size):
            pytest.fail(f"Backend {self.backend!r} fails {ability!r}. {failure}", pytrace=False)

    def __init_subclass__(cls) -> None:
        cls._failures, cls._pool = {}, None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.function is Conformance.test_ability:
            cases = self._cases()
            names = [f"{ability}-{size}" if size else ability for ability, size in cases]
            metafunc.parametrize(("ability", "world_size"), cases, ids=names)

    @classmethod
    def teardown_class(cls) -> None:
        if cls._pool is not None:
            cls._pool.close()

    @classmethod
    def _cases(cls) -> list[tuple[str, int]]:
        """Return (ability, number of ranks) pairs, in an order that starts each number once."""
        if not hasattr(cls, "backend") or min(cls.world_sizes, default=0) < 1:
            raise TypeError(f'{cls.__name__} needs backend = "name", and world_sizes of 1 or more.')
        for name in cls.lacks:
            if name not in capabilities.NEEDS:
                known = format_choices(name, list(capabilities.NEEDS))
                raise ValueError(f"{cls.__name__}.lacks names no ability {name!r}. {known}")
        return [
            (ability, size)
            for size in (0, *cls.world_sizes)
            for ability in capabilities.NEEDS
            if (size == 0) == (ability in capabilities.WITHOUT_RANKS)
            and ability not in cls.lacks
            and not capabilities.undeclared_reason(cls.backend, ability)
        ]

    @classmethod
    def _get_failure(cls, ability: str, size: int) -> str | None:
        if (ability, size) not in cls._failures:
            cls._failures[ability, size] = cls._run(ability, size)
        return cls._failures[ability, size]

    @classmethod
    def _run(cls, ability: str, size: int) -> str | None:
        if not size:
            try:
                _run_checks(cls, ability)
            except AssertionError as error:
                return str(error)
            return None
        if "<locals>" in cls.__qualname__:
            raise TypeError(
                f"The ranks cannot import {cls.__qualname__}. Move it to the top level."
            )
        if cls._pool is None or cls._pool.size != size:
            cls.teardown_class()
            cls._pool = RankPool(cls.backend, size, cls.device, cls().options(size))
        file = getattr(sys.modules[cls.__module__], "__file__", None)
        return cls._pool.run(_run_checks_on_rank, cls.__module__, file, cls.__qualname__, ability)


def _run_checks(suite: type[Conformance], ability: str) -> None:
    for check in capabilities.CHECKS[ability]:
        check(suite())


def _run_checks_on_rank(module: str, file: str | None, name: str, ability: str) -> None:
    # With --import-mode=importlib, a test file cannot be imported by its name.
    try:
        found: Any = import_module(module)
    except ModuleNotFoundError:
        spec = util.spec_from_file_location(module, file)
        assert spec is not None
        assert spec.loader is not None
        found = sys.modules[module] = util.module_from_spec(spec)
        spec.loader.exec_module(found)
    for attribute in name.split("."):
        found = getattr(found, attribute)
    _run_checks(found, ability)
