"""The registries of linears, embeddings and norms, which ``BackendMapping.build`` uses."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

from backendmap.core import discovery
from backendmap.core.dispatch import get_mapping
from backendmap.core.mapping import BackendMapping
from backendmap.core.messages import format_choices
from backendmap.registry import layer_configs
from backendmap.registry.builders import Builder, EmbeddingBuilder, LinearBuilder, NormBuilder
from backendmap.registry.config import ConfigBundle
from backendmap.registry.table import AUTO, Entry, ModuleRegistry


class LayerRegistry(ModuleRegistry):
    """A registry of layer builders, in which "auto" considers only one backend."""

    @classmethod
    def _auto_candidates(cls) -> list[str]:
        # Installing a plugin must not shard or quantise anybody's layers.
        own = cls.names(discovery.active_backend) or cls.names(discovery.NATIVE_BACKEND)
        return [*(name for name in cls.registry if "." not in name), *own]

    @classmethod
    def _declared(cls, backend: str) -> Mapping[str, Entry]:
        offered = super()._declared(backend)
        if offered or not any(REGISTRIES.get(kind) is cls for kind in get_mapping(backend)):
            return offered
        return {f"{backend}.default": _make_default_builder(backend, cls.associated_class())}


class LinearRegistry(LayerRegistry):
    """The implementations of linear layers, which derive from ``LinearBuilder``.

    "auto" considers only the backend that this process started, or else ``hf``, and what was
    registered under a name with no dot.
    """

    key = "linear"

    @classmethod
    def associated_class(cls) -> type[LinearBuilder]:
        return LinearBuilder


class EmbeddingRegistry(LayerRegistry):
    """The implementations of embeddings, which derive from ``EmbeddingBuilder``.

    "auto" considers only the backend that this process started, or else ``hf``, and what was
    registered under a name with no dot.
    """

    key = "embedding"

    @classmethod
    def associated_class(cls) -> type[EmbeddingBuilder]:
        return EmbeddingBuilder


class NormRegistry(LayerRegistry):
    """The implementations of layer norms and RMS norms, which derive from ``NormBuilder``.

    "auto" considers only the backend that this process started, or else ``hf``, and what was
    registered under a name with no dot.
    """

    key = "norm"

    @classmethod
    def associated_class(cls) -> type[NormBuilder]:
        return NormBuilder


REGISTRIES: dict[str, type[LayerRegistry]] = {
    "linear": LinearRegistry,
    "embedding": EmbeddingRegistry,
    "layer_norm": NormRegistry,
    "rms_norm": NormRegistry,
}


@cache
def _make_default_builder(backend: str, interface: Any) -> type[Builder]:
    """Return the builder for a backend that declares a class but no implementations."""

    class Default(interface):
        def __new__(cls, config: Any, implementation_config: Any = None) -> Any:
            cls._options(implementation_config)
            layer_class = get_mapping(backend).load(layer_configs.config_kind(config))
            if type(config._layer) is layer_class:
                return config._layer
            return layer_class(**layer_configs.as_arguments(config))

        @classmethod
        def from_plain(cls, plain: Any, options: Any) -> Any:
            # Nothing says how the class stores its weights, so `convert` leaves the layer as is.
            return plain

        @classmethod
        def objection(cls, config: Any) -> str | None:
            kind = layer_configs.config_kind(config)
            return None if kind in get_mapping(backend) else f"its backend has no {kind}"

    return Default


def qualify_name(backend: str, implementation: str | None) -> str:
    """Return an implementation's name with its backend as the prefix; "auto" if none is named."""
    if implementation in (None, AUTO):
        return AUTO
    return f"{backend}.{str(implementation).removeprefix(f'{backend}.')}"


def build(
    backend: str,
    kind: str,
    /,
    *args: Any,
    implementation: str | None = None,
    implementation_config: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Build a native layer from the arguments, and convert it with a builder of the backend."""
    name, known = qualify_name(backend, implementation), REGISTRIES[kind].names(backend)
    if name != AUTO and name not in known:
        hint = format_choices(name, known)
        raise KeyError(f"Backend {backend!r} has no {kind} called {implementation!r}. {hint}")
    native = BackendMapping(discovery.NATIVE_BACKEND).load(kind)(*args, **kwargs)
    config = layer_configs.from_layer(kind, native)
    bundle: ConfigBundle[Any] = ConfigBundle(name, config, implementation_config or {})
    return REGISTRIES[kind].instantiate_config(bundle, backend=backend)
