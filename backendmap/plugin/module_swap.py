"""Converting a model layer by layer. Each layer object stays, so hooks and references hold."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from backendmap._compat import bytecode
from backendmap._compat import nn as nn_compat
from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.core.messages import format_choices
from backendmap.distributed.process_group import Group, broadcast_
from backendmap.model import adapter_state, description, module_state, traversal
from backendmap.model.storage import ParamRef
from backendmap.registry import ConfigBundle, layer_configs
from backendmap.registry.layers import REGISTRIES, qualify_name
from backendmap.registry.table import AUTO

_PLAIN_ATTRIBUTES = "_backendmap_plain_attributes"
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def swap_layers(model: nn.Module, request: ConvertOptions, world: Group | None) -> None:
    """Collective: remake the layers that can be, from rank 0's values."""
    for ref in traversal.unique_refs(traversal.tensor_refs(model)):
        if world is not None and ref.stored_piece() is None:
            broadcast_(ref.raw, world)

    with adapter_state.adapters_detached(layer for _, layer in traversal.named_modules(model)):
        remade = {layer: request.remake(kind, layer) for kind, layer in _candidates(model, request)}
        remade = {layer: made for layer, made in remade.items() if made is not layer}
        _keep_ties(traversal.tied_refs(traversal.parameter_refs(model)), remade)
        for layer, made in remade.items():
            _become(layer, made, {_PLAIN_ATTRIBUTES: _attributes(layer)} | _attributes(layer))
    if world is not None and world.device.type != "cpu":
        model.to(world.device)
    if request.backend not in traversal.backends_in(model):
        warnings.warn(
            f"Backend {request.backend!r} took no layer of this model, which stays plain. It takes "
            "only torch.nn's own classes, and the registry's explain() tells which sizes.",
            stacklevel=4,
        )


def _candidates(model: nn.Module, request: ConvertOptions) -> Iterator[tuple[str, nn.Module]]:
    """Yield torch's own layers. A subclass, or one that was changed, may compute anything."""
    kinds = {dispatch.get_mapping(NATIVE_BACKEND).load(kind): kind for kind in REGISTRIES}
    named: dict[str, Any] = dict(traversal.named_modules(model, aliases=True))
    skipped = {layer for name, layer in named.items() if request.skips(name)}
    # Code that uses a layer's weight itself would get a shard of it, or packed bytes.
    for name, user in named.items():
        paths = (
            traversal.join_name(name, path)
            for path in bytecode.weights_read_directly(user.__class__)
        )
        skipped.update(named[path] for path in paths if path in named)
    for _, layer in traversal.named_modules(model):
        if type(layer) not in kinds or layer in skipped:
            continue
        # A parallel style works on any class that gives it the weight. Another forward may not.
        dims = module_state.get_dims(layer)
        has_style = (
            dims and dims.backend == request.backend and module_state.is_tp_sharded(layer, "weight")
        )
        if "forward" in vars(layer) and not has_style:
            continue
        held = {name: p for name, p in layer._parameters.items() if p is not None}
        if (
            held.keys() in ({"weight"}, {"weight", "bias"})
            and all(type(p) is nn.Parameter and p.layout == torch.strided for p in held.values())
            and not (layer._buffers or layer._modules)
        ):
            yield kinds[type(layer)], layer


def _keep_ties(ties: list[list[ParamRef]], remade: dict[nn.Module, nn.Module]) -> None:
    """Tie the remade layers as the plain ones are. Drop those that would store a tie unalike."""

    def after(tie: list[ParamRef]) -> list[ParamRef]:
        return [ParamRef(s.path, remade.get(s.layer, s.layer), s.name) for s in tie]

    while broken := [
        ref.layer
        for tie in ties
        if len(set(map(_form, after(tie)))) > 1
        for ref in tie
        if ref.layer in remade
    ]:
        for layer in broken:
            remade.pop(layer, None)
    for first, *others in map(after, ties):
        for ref in others:
            ref.replace(first.raw)


def _form(ref: ParamRef) -> object:
    """Return a value that is the same for slots that could share one parameter, on every rank."""
    piece = ref.piece()
    if piece._codec is not None:
        # A layer may keep scales of its own, which another could not follow.
        return ref.path
    where = piece.boxes() if piece.boxes else [view.stride() for _, view in piece.parts]
    return type(ref.raw), piece.axes, piece.flat, repr(where)


def restore_layer(layer: Any) -> None:
    """Give a layer torch's class and attributes. Its parameters are left as they are."""
    with adapter_state.adapters_detached([layer]):
        _release(layer)


def _release(layer: Any) -> None:
    facts = description.describe(layer)
    attributes = vars(layer).get(_PLAIN_ATTRIBUTES)
    config = layer_configs.CONFIGS[facts.kind]
    stated = {**vars(layer), **{k: v for k, v in vars(facts).items() if v is not None}}
    given = {name: stated[name] for name in stated.keys() & config.model_fields}
    plain = layer_configs.build_torch_layer(config(**given | {"device": "meta"}))
    plain._parameters = {name: layer._parameters.get(name) for name in plain._parameters}
    _become(layer, plain, attributes or {})


def _attributes(layer: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name not in _OF_ANY_MODULE}


def _become(layer: nn.Module, other: nn.Module, kept: dict[str, Any]) -> None:
    for name in _attributes(layer):
        del vars(layer)[name]
    layer.__class__ = type(other)
    vars(layer).update(kept | _attributes(other))
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(layer)[name] = vars(other)[name]
    nn_compat.copy_hooks(other, layer)


_OPTIONS = ("implementation", "implementation_config", "skip")


@dataclass(frozen=True)
class ConvertOptions:
    """The checked options of one conversion."""

    backend: str
    implementation: str
    options: Mapping[str, Any]
    skip: tuple[str, ...]

    @classmethod
    def of(cls, backend: str, model: nn.Module, options: dict[str, Any]) -> ConvertOptions:
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(f"Backend {backend!r} takes {', '.join(_OPTIONS)}, found {unknown}.")
        skip = options.get("skip", ())
        request = cls(
            backend,
            qualify_name(backend, options.get("implementation")),
            options.get("implementation_config") or {},
            (skip,) if isinstance(skip, str) else tuple(skip),
        )
        request._check_implementation()
        names = [name for name, _ in traversal.named_modules(model, aliases=True)]
        for pattern in request.skip:
            if not any(_is_under(name, pattern) for name in names):
                raise KeyError(f"skip: no module is called {pattern!r}. Try a form like '*.head'.")
        for name, layer in traversal.named_modules(model) if request.implementation != AUTO else ():
            if is_layer_of(backend, layer) and not request.skips(name):
                raise ValueError(
                    f"{name or 'The model'} is on {backend!r} already, and would keep its "
                    'implementation. Name it in skip, or convert the model to "hf" first.'
                )
        for ref in traversal.tensor_refs(model):
            ref.check_not_meta()
        return request

    def _check_implementation(self) -> None:
        offered = {n: r for r in REGISTRIES.values() for n in r.names(self.backend)}
        if self.implementation == AUTO:
            if self.options:
                raise TypeError("implementation_config needs implementation=, to say whose it is.")
        elif self.implementation not in offered:
            known = format_choices(self.implementation, list(offered))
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
    return dispatch.backend_of(module) == backend and dispatch.kind_of(module) != "module"
