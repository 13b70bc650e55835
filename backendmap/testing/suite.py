"""The class that a plugin's tests derive from."""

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
    """Derive a class named ``Test...`` from this, at the top level of a test file.

    It gets one test for each ability that the backend declares, on each number of ranks.

    Attributes:
        backend: the backend's name. It is all that most plugins set.
        world_sizes: the numbers of ranks.
        device: "cpu" or "cuda".
        lacks: abilities to leave out, each with the reason.
        size_multiple: multiplies the sizes of all layers, for a backend that needs round ones.
        tolerance: of outputs and gradients in float32, as a share of the largest value.
        quantization_error: the largest relative error of a quantised weight, by norm.
    """

    backend: ClassVar[str]
    world_sizes: ClassVar[tuple[int, ...]] = (1, 2, 3)
    device: ClassVar[str] = "cpu"
    lacks: ClassVar[Mapping[str, str]] = {}
    size_multiple: ClassVar[int] = 1
    tolerance: ClassVar[float] = 1e-5
    quantization_error: ClassVar[float] = 0.2

    _faults: ClassVar[dict[tuple[str, int], str | None]]
    _ranks: ClassVar[RankPool | None]

    def options(self, world_size: int) -> dict[str, Any]:
        """Return the options with which ``backendmap.init`` starts this many ranks."""
        return {}

    def layers(self) -> Iterator[nn.Module]:
        """Yield further layers to check, made the framework's own way. Runs on each rank."""
        yield from ()

    def call(self, layer: nn.Module, x: Tensor) -> Any:
        """Call one of ``layers()`` on the whole input.

        The result may be an (output, bias) pair, and hold only this rank's output features.
        """
        return layer(x)

    def share(self, batch: Tensor) -> Tensor:
        """Return this rank's rows of a batch. By default all ranks are data parallel."""
        return batch.chunk(bm.world_size())[bm.rank()]

    @classmethod
    def results(cls) -> dict[str, str]:
        """Return each ability's "yes", "no" or "FAILS", running whatever has not run yet."""
        cases = cls._cases()
        failed = {ability for ability, size in cases if cls._fault(ability, size)}
        cls.teardown_class()
        tested = {ability for ability, _ in cases}
        return {
            ability: "FAILS" if ability in failed else "yes" if ability in tested else "no"
            for ability in capabilities.NEEDS
        }

    def test_ability(self, ability: str, world_size: int) -> None:
        if fault := self._fault(ability, world_size):
            pytest.fail(f"Backend {self.backend!r} fails {ability!r}. {fault}", pytrace=False)

    def __init_subclass__(cls) -> None:
        cls._faults, cls._ranks = {}, None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.function is Conformance.test_ability:
            cases = self._cases()
            names = [f"{ability}-{size}" if size else ability for ability, size in cases]
            metafunc.parametrize(("ability", "world_size"), cases, ids=names)

    @classmethod
    def teardown_class(cls) -> None:
        if cls._ranks is not None:
            cls._ranks.close()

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
    def _fault(cls, ability: str, size: int) -> str | None:
        if (ability, size) not in cls._faults:
            cls._faults[ability, size] = cls._run(ability, size)
        return cls._faults[ability, size]

    @classmethod
    def _run(cls, ability: str, size: int) -> str | None:
        if not size:
            try:
                _check(cls, ability)
            except AssertionError as error:
                return str(error)
            return None
        if "<locals>" in cls.__qualname__:
            raise TypeError(
                f"The ranks cannot import {cls.__qualname__}. Move it to the top level."
            )
        if cls._ranks is None or cls._ranks.size != size:
            cls.teardown_class()
            cls._ranks = RankPool(cls.backend, size, cls.device, cls().options(size))
        file = getattr(sys.modules[cls.__module__], "__file__", None)
        return cls._ranks.run(_check_on_rank, cls.__module__, file, cls.__qualname__, ability)


def _check(suite: type[Conformance], ability: str) -> None:
    for check in capabilities.CHECKS[ability]:
        check(suite())


def _check_on_rank(module: str, file: str | None, name: str, ability: str) -> None:
    # With --import-mode=importlib, a test file cannot be imported by its name.
    try:
        found: Any = import_module(module)
    except ModuleNotFoundError:
        spec = util.spec_from_file_location(module, file)
        assert spec is not None
        assert spec.loader is not None
        found = sys.modules[module] = util.module_from_spec(spec)
        spec.loader.exec_module(found)
    for step in name.split("."):
        found = getattr(found, step)
    _check(found, ability)
