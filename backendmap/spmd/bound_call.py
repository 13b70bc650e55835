"""A kernel's call in the local or global view, with the DTensor type of each argument."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from backendmap.spmd import checks, config, signatures
from backendmap.spmd.checks import Subject
from backendmap.spmd.signatures import RESULT, Pattern

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)
_functions: WeakKeyDictionary[Any, tuple[inspect.Signature, dict[str, Pattern]]] = (
    WeakKeyDictionary()
)


class BoundCall:
    """A kernel bound to its arguments.

    Attributes:
        arguments: each of them with its pattern, from ``in_types`` or else from the annotations.
        annotated: the pattern that annotates the result.
    """

    def __init__(
        self,
        kernel: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType,
        in_types: Any,
    ) -> None:
        if not callable(kernel):
            raise TypeError(f"Expected a function to call, found {type(kernel).__name__}.")
        self.kernel, self.name = kernel, getattr(kernel, "__name__", None) or type(kernel).__name__
        self.checker = checks.TypeChecker(
            self.name, collective=config.check_level() == config.COLLECTIVE
        )
        function = kernel.forward if isinstance(kernel, nn.Module) else kernel
        signature, patterns = _read_signature(function, caller)
        self.annotated = patterns[RESULT]
        self.arguments = _bind_subjects(self.name, signature, patterns, args, kwargs)
        self._keywords = list(kwargs)
        if in_types is not None:
            self._declare(in_types, len(args))

    def _declare(self, in_types: Any, count: int) -> None:
        given = list(in_types) if isinstance(in_types, list | tuple) else [in_types]
        if len(given) != count:
            raise TypeError(
                f"{self.name}: expected one of in_types for each of {count} positional arguments, "
                f"found {len(given)}. Use None for one that has no type."
            )
        for position, declared in enumerate(given):
            where, _, value = self.arguments[position]
            self.arguments[position] = where, declared_pattern(declared, "in_types"), value

    def run(self, arguments: list[Any]) -> Any:
        count = len(arguments) - len(self._keywords)
        keywords = dict(zip(self._keywords, arguments[count:], strict=True))
        return self.kernel(*arguments[:count], **keywords)


def _read_signature(
    function: Any, caller: FrameType
) -> tuple[inspect.Signature, dict[str, Pattern]]:
    is_function = inspect.isfunction(function)
    if is_function and function in _functions:
        return _functions[function]
    if is_function:
        signatures.remember_locals(function, caller)
    try:
        signature = inspect.signature(function)
    except ValueError:  # torch's own operations have none.
        signature = _ANY_ARGUMENTS
    found = signature, signatures.patterns_of(function, signature)
    return _functions.setdefault(function, found) if is_function else found


def _bind_subjects(
    name: str,
    signature: inspect.Signature,
    patterns: dict[str, Pattern],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> list[Subject]:
    """Return a subject for each positional argument, then for each keyword."""
    # Bind the positions in place of the values, to learn which parameter each one goes to.
    places = {key: len(args) + number for number, key in enumerate(kwargs)}
    given, subjects = [*args, *kwargs.values()], {}
    for key, bound in signature.bind(*range(len(args)), **places).arguments.items():
        pattern = patterns[key]
        if isinstance(bound, int):
            subjects[bound] = f"{name}: argument {key}", pattern, given[bound]
            continue
        item = pattern.item if isinstance(pattern, signatures.Each) else None
        for label, place in bound.items() if isinstance(bound, dict) else enumerate(bound):
            subjects[place] = f"{name}: argument {key}[{label!r}]", item, given[place]
    return [subjects[place] for place in range(len(given))]


def declared_pattern(declared: Any, option: str) -> Pattern:
    pattern = signatures.pattern_of(declared)
    if pattern is None and declared is not None:
        raise TypeError(
            f"Expected backendmap.layout.DTensor types in {option}, found {declared!r}."
        )
    return pattern
