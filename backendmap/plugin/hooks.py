"""The hooks that a framework puts on a module."""

from __future__ import annotations

from torch import nn

_TABLES = tuple(
    name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)
)


def hook_module(function: object) -> str:
    """Return the module that defines a hook, through the wrappers that torch puts around one."""
    for link in ("hook", "func"):
        function = getattr(function, link, function)
    return getattr(function, "__module__", None) or ""


def remove_hooks(module: nn.Module, prefixes: tuple[str, ...]) -> None:
    """Remove the hooks that come from modules whose names, with a dot added, start so."""
    tables = [vars(module)[name] for name in _TABLES]
    # A key is unique to its hook, and some tables hold only flags under it.
    keys = [k for t in tables for k, h in t.items() if f"{hook_module(h)}.".startswith(prefixes)]
    for table in tables:
        for key in keys:
            table.pop(key, None)


def copy_hooks(source: nn.Module, target: nn.Module) -> None:
    for name in _TABLES:
        vars(target)[name].update(vars(source)[name])
