"""The interface of an implementation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from backendmap.registry.config import ModuleConfig


class ModuleBase(ABC):
    """One way to make a module. For a torch module, derive from this and then from ``nn.Module``.

    Attributes:
        priority: "auto" takes the highest that supports a config; of equals, the first registered.
    """

    priority: ClassVar[float] = 0

    def __init__(self, config: Any, implementation_config: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        # With underscores, these are the names that code written for DeepSpeed reads.
        self.config = self._config = config
        self.implementation_config = self._implementation_config = dict(implementation_config or {})

    @classmethod
    @abstractmethod
    def name(cls) -> str:
        """Return the name under which ``register_module`` files it."""

    @classmethod
    @abstractmethod
    def supports_config(cls, config: Any) -> bool:
        """Whether it can make what ``config`` describes."""

    @classmethod
    def objection(cls, config: Any) -> str | None:
        """Return why it does not support ``config``, for errors and explanations."""
        return None

    @classmethod
    def config_class(cls) -> type[ModuleConfig]:
        """Return the class of its configs. It is never asked about any other."""
        return ModuleConfig
