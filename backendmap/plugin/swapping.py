"""Converting a model layer by layer. Each layer object stays, so hooks and references hold."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from backendmap.core import ownership
from backendmap.core.discovery import PLAIN
from backendmap.distributed.group import Group, copy_from_first
from backendmap.model import additions, description, forward_code, tree
from backendmap.model.storage import Slot
from backendmap.plugin import hooks
from backendmap.plugin.request import Request
from backendmap.registry import layer_configs
from backendmap.registry.layers import REGISTRIES

_PLAIN_ATTRIBUTES = "_backendmap_plain_attributes"
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def adopt(model: nn.Module, request: Request, world: Group | None) -> None:
    """Collective: remake the layers that can be, from rank 0's values."""
    for slot in tree.untied(tree.tensors(model)):
        if world is not None and slot.stored_piece() is None:
            copy_from_first(slot.raw, world)

    with additions.lifted(layer for _, layer in tree.modules(model)):
        remade = {layer: request.remake(kind, layer) for kind, layer in _candidates(model, request)}
        remade = {layer: made for layer, made in remade.items() if made is not layer}
        _keep_ties(tree.ties(tree.parameters(model)), remade)
        for layer, made in remade.items():
            _become(layer, made, {_PLAIN_ATTRIBUTES: _attributes(layer)} | _attributes(layer))
    if world is not None and world.device.type != "cpu":
        model.to(world.device)
    if request.backend not in tree.owners(model):
        warnings.warn(
            f"Backend {request.backend!r} took no layer of this model, which stays plain. It takes "
            "only torch.nn's own classes, and the registry's explain() tells which sizes.",
            stacklevel=4,
        )


def _candidates(model: nn.Module, request: Request) -> Iterator[tuple[str, nn.Module]]:
    """Yield torch's own layers. A subclass, or one that was changed, may compute anything."""
    kinds = {ownership.mapping(PLAIN).load(kind): kind for kind in REGISTRIES}
    named: dict[str, Any] = dict(tree.modules(model, aliases=True))
    skipped = {layer for name, layer in named.items() if request.skips(name)}
    # Code that uses a layer's weight itself would get a shard of it, or packed bytes.
    for name, user in named.items():
        paths = (tree.join(name, path) for path in forward_code.reached_into(user.__class__))
        skipped.update(named[path] for path in paths if path in named)
    for _, layer in tree.modules(model):
        if type(layer) not in kinds or layer in skipped or "forward" in vars(layer):
            continue
        held = {name: p for name, p in layer._parameters.items() if p is not None}
        if (
            held.keys() in ({"weight"}, {"weight", "bias"})
            and all(type(p) is nn.Parameter and p.layout == torch.strided for p in held.values())
            and not (layer._buffers or layer._modules)
        ):
            yield kinds[type(layer)], layer


def _keep_ties(ties: list[list[Slot]], remade: dict[nn.Module, nn.Module]) -> None:
    """Tie the remade layers as the plain ones are. Drop those that would store a tie unalike."""

    def after(tie: list[Slot]) -> list[Slot]:
        return [Slot(s.path, remade.get(s.layer, s.layer), s.name) for s in tie]

    while broken := [
        slot.layer
        for tie in ties
        if len(set(map(_form, after(tie)))) > 1
        for slot in tie
        if slot.layer in remade
    ]:
        for layer in broken:
            remade.pop(layer, None)
    for first, *others in map(after, ties):
        for slot in others:
            slot.replace(first.raw)


def _form(slot: Slot) -> object:
    """Return a value that is the same for slots that could share one parameter, on every rank."""
    piece = slot.piece()
    if piece._codec is not None:
        # A layer may keep scales of its own, which another could not follow.
        return slot.path
    where = piece.boxes() if piece.boxes else [view.stride() for _, view in piece.parts]
    return type(slot.raw), piece.axes, piece.flat, repr(where)


def release(layer: Any) -> None:
    """Give a layer torch's class and attributes. Its parameters are left as they are."""
    with additions.lifted([layer]):
        _release(layer)


def _release(layer: Any) -> None:
    facts = description.describe(layer)
    attributes = vars(layer).get(_PLAIN_ATTRIBUTES)
    config = layer_configs.CONFIGS[facts.kind]
    stated = {**vars(layer), **{k: v for k, v in vars(facts).items() if v is not None}}
    given = {name: stated[name] for name in stated.keys() & config.model_fields}
    plain = layer_configs.plain_layer(config(**given | {"device": "meta"}))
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
    hooks.copy(other, layer)
