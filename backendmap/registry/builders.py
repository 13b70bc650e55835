"""Layer builders: each converts a native torch layer to a framework's layer."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from backendmap.core.discovery import import_required
from backendmap.registry.config import ModuleConfig, validate_config
from backendmap.registry.layer_configs import (
    EmbeddingConfig,
    LinearConfig,
    NormConfig,
    build_torch_layer,
)
from backendmap.registry.module import ModuleBase


class Builder(ModuleBase):
    """A layer implementation. Calling the class returns the framework's layer, not a builder.

    torch creates and initialises the layer first, so one seed gives one model on every backend.
    """

    class Options(ModuleConfig):
        """The schema of ``implementation_config``. A builder with options defines its own."""

    def __new__(cls, config: Any, implementation_config: Mapping[str, Any] | None = None) -> Any:
        options = cls._options(implementation_config)
        return cls._made_from(build_torch_layer(config), options)

    @classmethod
    @abstractmethod
    def from_plain(cls, plain: Any, options: Any) -> Any:
        """Convert a native torch layer to the framework's, with the same values and call signature.

        Args:
            plain: the initialised torch.nn layer. Do not modify it: ``convert`` needs it unchanged.
            options: the validated ``implementation_config``, an instance of ``Options``.

        Returns:
            The framework's layer, which may share parameters with ``plain``.
        """

    @classmethod
    def name(cls) -> str:
        return cls.__name__.lower()

    @classmethod
    def supports_config(cls, config: Any) -> bool:
        return cls.objection(config) is None

    @classmethod
    def _options(cls, given: Mapping[str, Any] | None) -> ModuleConfig:
        return validate_config(cls.Options, given or {}, f"implementation_config of {cls.__name__}")

    @classmethod
    def _made_from(cls, native: Any, options: ModuleConfig) -> Any:
        # A framework's constructor may advance the RNG state, and so change all later layers.
        devices = {p.device for p in native.parameters() if not (p.is_cpu or p.is_meta)}
        device_type = next((device.type for device in devices), "cpu")
        with import_required("torch.random.fork_rng")(list(devices), device_type=device_type):
            return cls.from_plain(native, options)


class LinearBuilder(Builder):
    """Base class for ``LinearRegistry``. Define ``from_plain``, and optionally ``objection``.

    Calling a subclass returns the framework's layer, not a builder.

    Args:
        config: a ``LinearConfig``.
        implementation_config: values for the fields of ``Options``.

    Raises:
        ValueError: ``implementation_config`` does not match ``Options``.
    """

    @classmethod
    def config_class(cls) -> type[ModuleConfig]:
        return LinearConfig


class EmbeddingBuilder(Builder):
    """Base class for ``EmbeddingRegistry``. Define ``from_plain``, and optionally ``objection``.

    Calling a subclass returns the framework's layer, not a builder.

    Args:
        config: an ``EmbeddingConfig``.
        implementation_config: values for the fields of ``Options``.

    Raises:
        ValueError: ``implementation_config`` does not match ``Options``.
    """

    @classmethod
    def config_class(cls) -> type[ModuleConfig]:
        return EmbeddingConfig


class NormBuilder(Builder):
    """Base class for ``NormRegistry``. Define ``from_plain``, and optionally ``objection``.

    Calling a subclass returns the framework's layer, not a builder.

    Args:
        config: a ``NormConfig``.
        implementation_config: values for the fields of ``Options``.

    Raises:
        ValueError: ``implementation_config`` does not match ``Options``.
    """

    @classmethod
    def config_class(cls) -> type[ModuleConfig]:
        return NormConfig
