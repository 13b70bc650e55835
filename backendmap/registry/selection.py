"""Selecting the best implementation for a config, with a reason for skipping each other one."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from backendmap.core.errors import BackendNotInstalledError
from backendmap.registry.config import ModuleConfig
from backendmap.registry.module import ModuleBase


@dataclass(frozen=True)
class Choice:
    """The implementation that a registry selects. Prints as one line for each implementation.

    Attributes:
        chosen: the selected implementation's name, or None if none supports the config.
        passed_over: the reason that each other implementation was not selected, by name.
    """

    chosen: str | None
    passed_over: dict[str, str]

    def __str__(self) -> str:
        chosen = {} if self.chosen is None else {self.chosen: "chosen"}
        return "\n".join(f"{name}: {why}" for name, why in (chosen | self.passed_over).items())


def unsupported_reason(implementation: type[ModuleBase], config: ModuleConfig) -> str | None:
    """Return why an implementation does not support a config, or None if it does."""
    expected = implementation.config_class()
    if not isinstance(config, expected):
        return f"takes a {expected.__name__}, not a {type(config).__name__}"
    if implementation.supports_config(config):
        return None
    return implementation.objection(config) or "does not support this config"


def select_best(
    names: Iterable[str], load: Callable[[str], type[ModuleBase]], config: ModuleConfig
) -> Choice:
    """Select the first implementation of the highest priority that loads and supports a config."""
    eligible: dict[str, float] = {}
    reasons: dict[str, str] = {}
    for name in names:
        try:
            implementation = load(name)
            reasons[name] = unsupported_reason(implementation, config) or ""
        except BackendNotInstalledError as error:
            reasons[name] = f"does not load. {error}"
        except Exception as error:
            reasons[name] = f"is broken. {type(error).__name__}: {error}"
            warnings.warn(f"{name!r} is passed over, because it {reasons[name]}", stacklevel=4)
        if not reasons[name]:
            eligible[name] = implementation.priority
    chosen = max(eligible, key=eligible.__getitem__, default=None)
    if chosen is not None:
        for name, priority in eligible.items():
            reasons[name] = (
                f"would do, but its priority {priority} is below the {eligible[chosen]} of {chosen}"
                if priority < eligible[chosen]
                else f"would do, but {chosen} has the same priority and comes first"
            )
        del reasons[chosen]
    return Choice(chosen, reasons)
