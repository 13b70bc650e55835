"""The base class of a registry's implementations."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from backendmap.registry.config import ModuleConfig


class ModuleBase(ABC):
    """Base class of the implementations in a ``ModuleRegistry``.

    For a torch module, derive from this class and then from ``nn.Module``.

    Args:
        config: the module's config, an instance of ``config_class()``.
        implementation_config: options that are specific to this implementation.

    Attributes:
        config: the module's config.
        implementation_config: the implementation's options, as a new dict.
        priority: "auto" picks the highest among those that support a config. Of equals, it picks
            the first registered.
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
        """Return the name under which ``register_module`` registers the implementation.

        Returns:
            A name without outer spaces, other than "auto".
        """

    @classmethod
    @abstractmethod
    def supports_config(cls, config: Any) -> bool:
        """Whether the implementation can build the module that ``config`` describes.

        Args:
            config: an instance of ``config_class()``.

        Returns:
            True if the config is supported.
        """

    @classmethod
    def objection(cls, config: Any) -> str | None:
        """Return the reason that ``config`` is unsupported, for errors and ``explain``.

        Args:
            config: an instance of ``config_class()``.

        Returns:
            A phrase such as "needs a GPU", or None. For a layer builder, None means supported.
        """
        return None

    @classmethod
    def config_class(cls) -> type[ModuleConfig]:
        """Return the class of the implementation's configs.

        Returns:
            A subclass of ``ModuleConfig``. ``supports_config`` gets only instances of it.
        """
        return ModuleConfig
