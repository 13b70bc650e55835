"""Converting a model layer by layer, in place, so that hooks and references stay valid."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from backendmap._compat import bytecode
from backendmap._compat import nn as nn_compat
from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.core.kinds import WEIGHT_DIMENSIONS
from backendmap.core.messages import format_choices
from backendmap.distributed.process_group import Group, broadcast_
from backendmap.model import adapter_state, description, module_state, traversal
from backendmap.model.shard_info import unmarked_class
from backendmap.model.storage import ParamRef
from backendmap.registry import ConfigBundle, layer_configs
from backendmap.registry.layers import REGISTRIES, qualify_name
from backendmap.registry.table import AUTO

_NATIVE_ATTRIBUTES = "_backendmap_plain_attributes"
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def swap_layers(model: nn.Module, options: ConvertOptions, world: Group | None) -> None:
    """Collective: convert each layer that the backend can take, from rank 0's values."""
    for ref in traversal.unique_refs(traversal.tensor_refs(model)):
        if world is not None and ref.stored_piece() is None:
            broadcast_(ref.raw, world)

    with adapter_state.adapters_detached(layer for _, layer in traversal.named_modules(model)):
        replacements = {
            layer: options.build_replacement(kind, layer)
            for kind, layer in _iter_candidates(model, options)
        }
        replacements = {
            layer: replacement
            for layer, replacement in replacements.items()
            if replacement is not layer
        }
        _keep_ties(traversal.tied_refs(traversal.parameter_refs(model)), replacements)
        for layer, replacement in replacements.items():
            own = _own_attributes(layer)
            # A layer that only gets other parameters has nothing to restore later.
            is_alike = (
                type(replacement) is type(layer)
                and _own_attributes(replacement).keys() <= own.keys()
            )
            _swap_class(layer, replacement, own if is_alike else {_NATIVE_ATTRIBUTES: own} | own)
    if world is not None and world.device.type != "cpu":
        model.to(world.device)
    if options.backend not in traversal.backends_in(model):
        warnings.warn(
            f"Backend {options.backend!r} took no layer of this model, which stays native. It "
            "takes only torch.nn's own classes, and the registry's explain() tells which sizes.",
            stacklevel=6,
        )


def _native_kinds() -> dict[type, str]:
    return {dispatch.get_mapping(NATIVE_BACKEND).load(kind): kind for kind in REGISTRIES}


def _iter_candidates(model: nn.Module, options: ConvertOptions) -> Iterator[tuple[str, nn.Module]]:
    """Yield torch's own layers. A subclass, or one that was changed, may compute anything."""
    kinds = _native_kinds()
    named: dict[str, Any] = dict(traversal.named_modules(model, aliases=True))
    skipped = {layer for name, layer in named.items() if options.skips(name)}
    # Code that uses a layer's weight itself would get a shard of it, or packed bytes.
    for name, module in named.items():
        paths = (
            traversal.join_name(name, path)
            for path in bytecode.weights_read_directly(module.__class__)
        )
        skipped.update(named[path] for path in paths if path in named)
    for _, layer in traversal.named_modules(model):
        if type(layer) not in kinds or layer in skipped:
            continue
        # A parallel style works on any class that gives it the weight. Another forward may not.
        dims = module_state.get_dims(layer)
        has_style = (
            dims and dims.backend == options.backend and module_state.is_tp_sharded(layer, "weight")
        )
        if "forward" in vars(layer) and not has_style:
            continue
        parameters = {name: p for name, p in layer._parameters.items() if p is not None}
        if (
            parameters.keys() in ({"weight"}, {"weight", "bias"})
            and all(
                unmarked_class(p) is nn.Parameter and p.layout == torch.strided
                for p in parameters.values()
            )
            and not (layer._buffers or layer._modules)
        ):
            yield kinds[type(layer)], layer


def _keep_ties(ties: list[list[ParamRef]], replacements: dict[nn.Module, nn.Module]) -> None:
    """Tie the replacements like the originals. Drop any that would store a tie differently."""

    def refs_after_swap(tie: list[ParamRef]) -> list[ParamRef]:
        return [ParamRef(r.path, replacements.get(r.layer, r.layer), r.name) for r in tie]

    while broken := [
        ref.layer
        for tie in ties
        if len(set(map(_storage_key, refs_after_swap(tie)))) > 1
        for ref in tie
        if ref.layer in replacements
    ]:
        for layer in broken:
            replacements.pop(layer, None)
    for first, *others in map(refs_after_swap, ties):
        for ref in others:
            ref.replace(first.raw)


def _storage_key(ref: ParamRef) -> object:
    """Return a key, the same on every rank, that is equal for tensors which could be tied."""
    piece = ref.piece()
    if piece._codec is not None:
        # A layer may keep scales of its own, which another could not follow.
        return ref.path
    sharding = piece.boxes() if piece.boxes else [view.stride() for _, view in piece.parts]
    return type(ref.raw), piece.axes, piece.flat, repr(sharding)


def restore_layer(layer: Any) -> None:
    """Give a layer torch's class and attributes. Its parameters are left as they are."""
    if type(layer) in _native_kinds() and _NATIVE_ATTRIBUTES not in vars(layer):
        return
    with adapter_state.adapters_detached([layer]):
        _restore_native_class(layer)


def _restore_native_class(layer: Any) -> None:
    info = description.describe(layer)
    attributes = vars(layer).get(_NATIVE_ATTRIBUTES)
    config = layer_configs.CONFIGS[info.kind]
    values = {**vars(layer), **{k: v for k, v in vars(info).items() if v is not None}}
    arguments = {name: values[name] for name in values.keys() & config.model_fields}
    native = layer_configs.build_torch_layer(config(**arguments | {"device": "meta"}))
    native._parameters = {name: layer._parameters.get(name) for name in native._parameters}
    _swap_class(layer, native, attributes or {})


def _own_attributes(layer: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name not in _MODULE_ATTRIBUTES}


def _swap_class(layer: nn.Module, other: nn.Module, kept: dict[str, Any]) -> None:
    for name in _own_attributes(layer):
        del vars(layer)[name]
    layer.__class__ = type(other)
    vars(layer).update(kept | _own_attributes(other))
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(layer)[name] = vars(other)[name]
    nn_compat.copy_hooks(other, layer)


_OPTIONS = ("implementation", "implementation_config", "skip")


@dataclass(frozen=True)
class ConvertOptions:
    """The validated options of one conversion."""

    backend: str
    implementation: str
    options: Mapping[str, Any]
    skip: tuple[str, ...]

    @classmethod
    def parse(cls, backend: str, model: nn.Module, options: dict[str, Any]) -> ConvertOptions:
        """Validate the keyword arguments of ``convert`` against a backend and a model."""
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(f"Backend {backend!r} takes {', '.join(_OPTIONS)}, found {unknown}.")
        skip = options.get("skip", ())
        parsed = cls(
            backend,
            qualify_name(backend, options.get("implementation")),
            options.get("implementation_config") or {},
            (skip,) if isinstance(skip, str) else tuple(skip),
        )
        parsed._check_implementation()
        names = [name for name, _ in traversal.named_modules(model, aliases=True)]
        for pattern in parsed.skip:
            if not any(_is_under(name, pattern) for name in names):
                raise KeyError(f"skip: no module is called {pattern!r}. Try a form like '*.head'.")
        for name, layer in traversal.named_modules(model) if parsed.implementation != AUTO else ():
            is_converted = is_layer_of(backend, layer) or _has_weight_of(backend, layer)
            if is_converted and not parsed.skips(name):
                raise ValueError(
                    f"{name or 'The model'} is on {backend!r} already, and would keep its "
                    'implementation. Name it in skip, or convert the model to "hf" first.'
                )
        for ref in traversal.tensor_refs(model):
            ref.check_not_meta()
        return parsed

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
        """Whether a pattern in ``skip`` matches the module ``name`` or one of its parents."""
        return any(_is_under(name, pattern) for pattern in self.skip)

    def build_replacement(self, kind: str, layer: nn.Module) -> nn.Module:
        """Return the backend's version of a native layer, or that layer if there is none."""
        registry = REGISTRIES[kind]
        named = self.implementation in registry.names(self.backend)
        config = layer_configs.from_layer(kind, layer)
        bundle: ConfigBundle[Any] = ConfigBundle(self.implementation if named else AUTO, config)
        chosen = registry._choose(bundle, self.backend).chosen
        if chosen is None:
            return layer
        builder: Any = registry._load(chosen)
        with _local_sizes(layer, config, kind):
            return builder._made_from(layer, builder._options(self.options if named else None))


@contextmanager
def _local_sizes(layer: nn.Module, config: Any, kind: str) -> Iterator[None]:
    """Show a builder the sizes of the tensor-parallel shard, which it takes for the full weight."""
    is_sharded = module_state.is_tp_sharded(layer, "weight")
    names = WEIGHT_DIMENSIONS.get(kind, ()) if is_sharded else ()
    global_sizes = {name: vars(layer)[name] for name in names}
    vars(layer).update({name: getattr(config, name) for name in names})
    try:
        yield
    finally:
        vars(layer).update(global_sizes)


def _is_under(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def is_layer_of(backend: str, module: nn.Module) -> bool:
    """Whether a module belongs to the backend, and has a more specific kind than "module"."""
    return dispatch.backend_of(module) == backend and dispatch.kind_of(module) != "module"


def _has_weight_of(backend: str, module: nn.Module) -> bool:
    return dispatch.backend_of(module._parameters.get("weight")) == backend
