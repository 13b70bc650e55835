"""Private names of ``torch.nn``: the tables of a module's hooks, and base classes."""

from __future__ import annotations

from typing import Any

from torch import nn

from backendmap._compat.features import disable_missing

DropoutBase: Any = nn.Dropout.__base__

# The method that runs a module's hooks and its ``forward``, and the one that casts and moves it.
CALL_METHOD, APPLY_METHOD = "_call_impl", "_apply"
# What a module calls in place of the first, if it is set.
COMPILED_CALL = "_compiled_call_impl"

HOOK_TABLES = tuple(
    name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)
)


def hook_module(function: object) -> str:
    """Return the module that defines a hook, through the wrappers that torch puts around one."""
    for link in ("hook", "func"):
        function = getattr(function, link, function)
    return getattr(function, "__module__", None) or ""


def remove_hooks(module: nn.Module, prefixes: tuple[str, ...]) -> None:
    """Remove the hooks defined in the Python modules that ``prefixes`` match, such as "torch."."""
    tables = [vars(module)[name] for name in HOOK_TABLES]
    # A key is unique to its hook, and some tables hold only flags under it.
    keys = [k for t in tables for k, h in t.items() if f"{hook_module(h)}.".startswith(prefixes)]
    for table in tables:
        for key in keys:
            table.pop(key, None)


def copy_hooks(source: nn.Module, target: nn.Module) -> None:
    """Add all hooks of ``source`` to ``target``."""
    for name in HOOK_TABLES:
        vars(target)[name].update(vars(source)[name])


def forward_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks that run before and after the module's ``forward``."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def backward_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks that run before and after the module's backward pass."""
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def global_hooks() -> list[Any]:
    """Return the hooks that run around every module's forward and backward pass."""
    module = nn.modules.module
    forward = module._global_forward_pre_hooks, module._global_forward_hooks
    backward = module._global_backward_pre_hooks, module._global_backward_hooks
    return [hook for table in (*forward, *backward) for hook in table.values()]


def clear_forward_hooks(module: nn.Module) -> None:
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()


def overrides_state_dict(module: nn.Module) -> bool:
    """Whether the module's class has its own code for what it adds to ``state_dict()``."""
    return type(module)._save_to_state_dict is not nn.Module._save_to_state_dict


def own_state_dict(module: nn.Module) -> dict[str, Any]:
    """Return what the module adds to ``state_dict()`` itself, without its children and hooks."""
    found: dict[str, Any] = {}
    module._save_to_state_dict(found, "", True)
    return found


def has_state_dict_hooks(module: nn.Module) -> bool:
    return bool(module._state_dict_hooks)


def run_state_dict_hooks(module: nn.Module, entries: dict[str, Any]) -> dict[str, Any]:
    """Return what the module's own state-dict hooks make of a copy of ``entries``."""
    result = entries.copy()
    for hook in module._state_dict_hooks.values():
        result = hook(module, result, "", {}) or result
    return result


def uncompile(module: nn.Module) -> None:
    """Undo ``module.compile()``."""
    vars(module).pop(COMPILED_CALL, None)


def step_pre_hooks(optimizer: Any) -> list[Any]:
    """Return the hooks from an optimizer's ``register_step_pre_hook``."""
    return list(optimizer._optimizer_step_pre_hooks.values())


disable_missing(globals())
