"""Implementations of layers: each turns torch's own layer into a framework's."""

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
    """Calling one returns the framework's layer, not an instance of the builder.

    torch makes and initialises the layer first, so one seed gives one model on every backend.
    """

    class Options(ModuleConfig):
        """What ``implementation_config`` may hold. A builder with options defines its own."""

    def __new__(cls, config: Any, implementation_config: Mapping[str, Any] | None = None) -> Any:
        options = cls._options(implementation_config)
        return cls._made_from(build_torch_layer(config), options)

    @classmethod
    @abstractmethod
    def from_plain(cls, plain: Any, options: Any) -> Any:
        """Return a layer that has the values of torch's layer ``plain``, and is called like it.

        It may share parameters with ``plain``. ``convert`` needs ``plain`` left as it was.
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
    def _made_from(cls, plain: Any, options: ModuleConfig) -> Any:
        # A framework's constructor may draw numbers, which would change all later layers.
        devices = {p.device for p in plain.parameters() if p.device.type == "cuda"}
        with import_required("torch.random.fork_rng")(devices=list(devices)):
            return cls.from_plain(plain, options)


class LinearBuilder(Builder):
    """The interface of ``LinearRegistry``. Define ``from_plain``, and perhaps ``objection``."""

    @classmethod
    def config_class(cls) -> type[ModuleConfig]:
        return LinearConfig


class EmbeddingBuilder(Builder):
    """The interface of ``EmbeddingRegistry``; like ``LinearBuilder``."""

    @classmethod
    def config_class(cls) -> type[ModuleConfig]:
        return EmbeddingConfig


class NormBuilder(Builder):
    """The interface of ``NormRegistry``; like ``LinearBuilder``."""

    @classmethod
    def config_class(cls) -> type[ModuleConfig]:
        return NormConfig
