"""Telling whether a model has gained or lost a module or a parameter, faster than by a walk."""

from __future__ import annotations

from torch import nn

from backendmap.model import traversal


class ModelSnapshot:
    """Which modules and parameters a model has, and under which names."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [m for _, chain in traversal.named_wrapper_chains(model) for m in chain]
        self._members = self._list_members()

    def is_current(self) -> bool:
        """Whether the model still has the same ones. Parameters are known only by their ids."""
        return self._list_members() == self._members

    def _list_members(self) -> list[tuple[int, str, int]]:
        return [
            (index, name, id(member))
            for index, module in enumerate(self._modules)
            for table in (module._modules, module._parameters)
            for name, member in table.items()
        ]
