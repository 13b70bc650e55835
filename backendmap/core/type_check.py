"""Subclass checks against the dotted paths that a backend declares, without importing."""

from __future__ import annotations

from backendmap.core.imports import ABSENT, get_if_imported, is_lazy_export

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any

    Test = Callable[[Any], bool]


class ClassMatch:
    """The result of matching a class against the classes of one kind.

    Attributes:
        base: the nearest class in the MRO that makes every instance this kind, if any.
        tests: (class, test) pairs, for classes of which only some instances are this kind.
        complete: whether every named class was already imported.
        settled: whether a miss holds for as long as ``sys.modules`` does not change.
    """

    __slots__ = ("base", "complete", "settled", "tests")

    def __init__(
        self,
        cls: type,
        kind: str,
        targets: Iterable[str | type],
        decide: Mapping[str, Callable[[Any], str | None]],
    ) -> None:
        self.tests: list[tuple[type, Test]] = []
        self.complete = self.settled = True
        bases = []
        for target in targets:
            choose = decide.get(target) if isinstance(target, str) else None
            base = self._find_base(cls, target, virtual=choose is None)
            if base is None:
                continue
            if choose is None:
                bases.append(base)
            else:
                self.tests.append((base, _make_kind_test(choose, kind)))
        self.base = min(bases, key=cls.__mro__.index, default=None)

    def _find_base(self, cls: type, target: str | type, *, virtual: bool) -> type | None:
        if isinstance(target, str) and "*" in target:
            return next((base for base in cls.__mro__ if _matches_pattern(base, target)), None)
        named = get_if_imported(target) if isinstance(target, str) else target
        if not isinstance(named, type):
            self.complete = False
            if named is ABSENT:
                return None
            self.settled = False
            return next((base for base in cls.__mro__ if is_lazy_export(str(target), base)), None)
        if named in cls.__mro__:
            return named
        if virtual and type(named).__instancecheck__ is not type.__instancecheck__:
            # torch.nn.Parameter, for one, accepts a DTensor that carries a flag.
            self.tests.append((named, type(named).__instancecheck__.__get__(named)))
        return None

    def base_of(self, obj: object) -> type | None:
        """Return the class through which ``obj`` is this kind, or None."""
        if self.base is not None:
            return self.base
        return next((base for base, test in self.tests if test(obj)), None)


def _make_kind_test(choose: Callable[[Any], str | None], kind: str) -> Test:
    return lambda obj: choose(obj) == kind


def _matches_pattern(cls: type, pattern: str) -> bool:
    head, _, tail = pattern.partition("*")
    name = f"{cls.__module__}.{cls.__qualname__}"
    return name.startswith(head) and name[len(head) :].endswith(tail)


def mro_distance(cls: type, base: type) -> int:
    """Return the index of ``base`` in the MRO of ``cls``; a virtual base comes after all."""
    return cls.__mro__.index(base) if base in cls.__mro__ else len(cls.__mro__)
