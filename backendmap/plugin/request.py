"""The options of a conversion layer by layer, and the implementation that they give a layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from backendmap.core import ownership
from backendmap.core.hints import choices
from backendmap.model import transfer, tree
from backendmap.registry import ConfigBundle, layer_configs
from backendmap.registry.layers import REGISTRIES, qualified
from backendmap.registry.table import AUTO

_OPTIONS = ("implementation", "implementation_config", "skip")


@dataclass(frozen=True)
class Request:
    """The checked options of one conversion."""

    backend: str
    implementation: str
    options: Mapping[str, Any]
    skip: tuple[str, ...]

    @classmethod
    def of(cls, backend: str, model: nn.Module, options: dict[str, Any]) -> Request:
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(f"Backend {backend!r} takes {', '.join(_OPTIONS)}, found {unknown}.")
        skip = options.get("skip", ())
        request = cls(
            backend,
            qualified(backend, options.get("implementation")),
            options.get("implementation_config") or {},
            (skip,) if isinstance(skip, str) else tuple(skip),
        )
        request._check_implementation()
        names = [name for name, _ in tree.modules(model, aliases=True)]
        for pattern in request.skip:
            if not any(_is_under(name, pattern) for name in names):
                raise KeyError(f"skip: no module is called {pattern!r}. Try a form like '*.head'.")
        for name, layer in tree.modules(model) if request.implementation != AUTO else ():
            if is_layer_of(backend, layer) and not request.skips(name):
                raise ValueError(
                    f"{name or 'The model'} is on {backend!r} already, and would keep its "
                    'implementation. Name it in skip, or convert the model to "hf" first.'
                )
        for slot in tree.tensors(model):
            transfer.check_has_values(slot, slot.piece())
        return request

    def _check_implementation(self) -> None:
        offered = {n: r for r in REGISTRIES.values() for n in r.names(self.backend)}
        if self.implementation == AUTO:
            if self.options:
                raise TypeError("implementation_config needs implementation=, to say whose it is.")
        elif self.implementation not in offered:
            known = choices(self.implementation, list(offered))
            raise KeyError(f"There is no implementation {self.implementation!r}. {known}")
        else:
            builder: Any = offered[self.implementation]._load(self.implementation)
            builder._options(self.options)

    def skips(self, name: str) -> bool:
        return any(_is_under(name, pattern) for pattern in self.skip)

    def remake(self, kind: str, layer: nn.Module) -> nn.Module:
        """Return the backend's form of a plain layer, or that layer if there is none."""
        registry = REGISTRIES[kind]
        named = self.implementation in registry.names(self.backend)
        config = layer_configs.from_layer(kind, layer)
        bundle: ConfigBundle[Any] = ConfigBundle(self.implementation if named else AUTO, config)
        chosen = registry._choose(bundle, self.backend).chosen
        if chosen is None:
            return layer
        builder: Any = registry._load(chosen)
        return builder._made_from(layer, builder._options(self.options if named else None))


def _is_under(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def is_layer_of(backend: str, module: nn.Module) -> bool:
    return ownership.owner_of(module) == backend and ownership.kind_of(module) != "module"
