"""Watching the registration of submodules, which is all that shows when a model gets wrapped.

torch has that hook only for the whole process. It is registered while any handle is alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_module_registration_hook

Callback = Callable[[nn.Module, str, nn.Module], None]


class _TorchHook:
    def __init__(self) -> None:
        weakref.finalize(self, register_module_module_registration_hook(_run_callbacks).remove)


class _Subscription:
    def __init__(self) -> None:
        self.hook: object = next((s.hook for s in _subscriptions.values()), None) or _TorchHook()


_subscriptions: weakref.WeakValueDictionary[Callback, _Subscription] = weakref.WeakValueDictionary()


class RegistrationHook:
    """Has ``callback(parent, name, child)`` called, until all its handles are removed or freed."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._subscription: object = _subscriptions.setdefault(callback, _Subscription())

    def __reduce__(self) -> tuple[Any, ...]:
        return RegistrationHook, (self._callback,)

    def remove(self) -> None:
        self._subscription = None


def _run_callbacks(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # A forward pass that slices a ModuleList appends its layers to a new one, which wraps nothing.
    is_appended = type(parent) is nn.ModuleList and name not in parent._modules
    if not (is_appended or child is None or is_dynamo_compiling()):
        for callback in list(_subscriptions):
            callback(parent, name, child)
