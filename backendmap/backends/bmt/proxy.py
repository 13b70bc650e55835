"""A wrapper that a model's own code can treat as the layer that it wraps."""

from __future__ import annotations

from typing import Any

from torch import nn


class LayerProxy(nn.Module):
    """Forwards type checks, attributes, hooks and children to ``_module``.

    Changes made through the wrapper therefore remain after it is removed.
    """

    _module: Any

    def _start_proxying(self) -> None:
        """End the set-up: from here on, new attributes are set on the wrapped layer."""
        self.training = self._module.training
        self._is_proxying = True

    def _is_proxy_attribute(self, name: str) -> bool:
        return "_is_proxying" not in vars(self) or name in vars(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_proxy_attribute(name):
            super().__setattr__(name, value)
        else:
            setattr(self._module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._module, name)

    def __getitem__(self, key: Any) -> Any:
        return self._module[key]

    def __len__(self) -> int:
        return len(self._module)

    def __bool__(self) -> bool:
        return bool(self._module)

    def train(self, mode: bool = True) -> Any:
        self._module.train(mode)
        self.training = mode
        return self

    def eval(self) -> Any:
        return self.train(False)


def _make_forwarding_property(name: str) -> property:
    return property(lambda self: getattr(self._module, name))


for _name in vars(nn.Module):
    if _name.startswith("register_") or _name == "add_module":
        setattr(LayerProxy, _name, _make_forwarding_property(_name))
