"""A wrapper that a model's own code can take for the layer inside it."""

from __future__ import annotations

from typing import Any

from torch import nn


class LayerProxy(nn.Module):
    """Passes type checks, attributes, hooks and children on to ``_module``.

    Whatever is done to the wrapper then outlives it.
    """

    _module: Any

    def _stand_in(self) -> None:
        """End the set-up: from here on, a new attribute belongs to the layer."""
        self.training = self._module.training
        self._stands_in = True

    def _is_own(self, name: str) -> bool:
        return "_stands_in" not in vars(self) or name in vars(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own(name):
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


def _passed_on(name: str) -> property:
    return property(lambda self: getattr(self._module, name))


for _name in vars(nn.Module):
    if _name.startswith("register_") or _name == "add_module":
        setattr(LayerProxy, _name, _passed_on(_name))
