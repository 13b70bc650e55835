"""Optimizers that update each parameter on its own, and running one on other tensors.

Such an optimizer may need a parameter's shape or norm, as Muon and Adafactor do, but never a
second parameter. Nothing here communicates.
"""

from __future__ import annotations

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import prod
from typing import Any, TypeVar

import torch
from torch import nn, optim

from backendmap.core.imports import get_if_imported, isinstance_by_name
from backendmap.model import param_state
from backendmap.model.integration import get_integrations
from backendmap.model.piece import Piece
from backendmap.model.storage import ParamRef

ResultT = TypeVar("ResultT")

_BITSANDBYTES = "bitsandbytes.optim.optimizer.Optimizer8bit"
_CLASSES = ("torch.optim.Adafactor", "torch.optim.Muon", _BITSANDBYTES)
# What the user has said of an optimizer: True for per_parameter, and False for elementwise.
declared: weakref.WeakKeyDictionary[optim.Optimizer, bool] = weakref.WeakKeyDictionary()


def is_per_parameter_class(cls: object) -> bool:
    """Whether a class, or a ``partial`` of one, is known to update each parameter on its own."""
    if isinstance(cls, partial):
        return is_per_parameter_class(cls.func)
    paths = (*_CLASSES, *(p for each in get_integrations() for p in each.per_parameter_optimizers))
    known = tuple(each for each in map(get_if_imported, paths) if isinstance(each, type))
    return isinstance(cls, type) and issubclass(cls, known)


def is_per_parameter(instance: optim.Optimizer) -> bool:
    """Whether the optimizer is to be given full tensors, a few at a time."""
    return declared[instance] if instance in declared else is_per_parameter_class(type(instance))


def step_cost(instance: optim.Optimizer, shape: tuple[int, ...]) -> int:
    """Return a number that is proportional to the work of updating a parameter."""
    # Newton-Schulz multiplies a matrix by its transpose.
    return prod(shape) * (min(shape, default=1) if isinstance(instance, optim.Muon) else 1)


def new_full_param(piece: Piece, device: torch.device | str) -> nn.Parameter:
    """Return an uninitialised parameter like the piece's, in its full shape."""
    values = torch.empty(piece.shape, dtype=piece.dtype, device=device)
    param = nn.Parameter(values, piece.tensor.requires_grad)
    vars(param).update(param_state.user_attributes(piece.tensor))
    return param


def build_with_full_shapes(
    build: Callable[[Any], ResultT], params: Iterable[Any], pieces: Iterable[Piece]
) -> ResultT:
    """Return ``build(params)``, whose constructor sees each shard as a full meta tensor."""
    shards = {id(piece.tensor): piece for piece in pieces if piece.axes or piece.flat}
    full = {key: new_full_param(piece, "meta") for key, piece in shards.items()}

    def replace(value: Any) -> Any:
        if isinstance(value, dict) and "params" in value:
            return value | {"params": replace(value["params"])}
        if isinstance(value, torch.Tensor | str | dict | set) or not isinstance(value, Iterable):
            return full.get(id(value), value)
        return tuple(map(replace, value)) if isinstance(value, tuple) else [*map(replace, value)]

    instance = build(replace(params))
    if isinstance(instance, optim.Optimizer):
        stored = {id(full[key]): piece.tensor for key, piece in shards.items()}
        if any(id(param) in stored for param in instance.state):
            raise NotImplementedError(
                f"{type(instance).__name__} makes its state in its constructor, where no rank has "
                "a full weight. Use an optimizer that makes it in its first step."
            )
        for group in instance.param_groups:
            group["params"][:] = [stored.get(id(param), param) for param in group["params"]]
    return instance


def copy_with_params(
    instance: optim.Optimizer, params: Mapping[int, torch.Tensor]
) -> optim.Optimizer:
    """Return a shallow copy without hooks, which holds only the tensors in ``params``.

    Each takes the place, and the state, of the optimizer's parameter whose id is its key.
    """
    result = object.__new__(type(instance))
    vars(result).update(
        # A scheduler puts a ``step`` on the instance.
        (name, {} if name.endswith("_hooks") else value)
        for name, value in vars(instance).items()
        if name != "step"
    )
    result.param_groups, result.state = [], defaultdict(dict)
    for group in instance.param_groups:
        kept = [(i, param) for i, param in enumerate(group["params"]) if id(param) in params]
        own = {"params": [params[id(param)] for _, param in kept]}
        if "param_names" in group:
            own["param_names"] = [group["param_names"][i] for i, _ in kept]
        result.param_groups.append(group | own)
        result.state.update(
            {params[id(p)]: instance.state[p] for _, p in kept if p in instance.state}
        )
    if isinstance_by_name(instance, _BITSANDBYTES):
        vars(result)["mng"] = _copy_overrides(instance, params)
    return result


def step_params(
    instance: optim.Optimizer,
    params: Mapping[int, torch.Tensor],
    step: Callable[[optim.Optimizer], object],
    *,
    is_last: bool,
) -> None:
    """Call ``step`` on `copy_with_params`, and keep the state that it leaves.

    A count of steps in the groups or in an attribute advances only with ``is_last``.
    """
    stepped = copy_with_params(instance, params)
    before = dict(vars(stepped))
    step(stepped)
    for group, after in zip(instance.param_groups, stepped.param_groups, strict=True):
        for param in group["params"]:
            if id(param) in params and (values := stepped.state.get(params[id(param)])):
                instance.state[param] = values
        if is_last:
            group.update((k, v) for k, v in after.items() if k not in ("params", "param_names"))
    if is_last:
        vars(instance).update((k, v) for k, v in vars(stepped).items() if v is not before.get(k))


def _copy_overrides(instance: Any, params: Mapping[int, torch.Tensor]) -> Any:
    """Return bitsandbytes' options for single parameters, which it finds by id and by position."""
    shared = instance.mng
    # bitsandbytes would read the attribute, which gathers on some backends.
    by_id = shared.pid2config | {
        id(ParamRef(name, layer, name).piece().tensor): config
        for layer, name, config in shared.module_weight_config_triple
        if name in layer._parameters
    }
    overrides = copy.copy(shared)
    overrides.index2config, overrides.module_weight_config_triple = {}, []
    overrides.pid2config = {
        id(params[id(param)]): shared.index2config.get((g, p), {}) | by_id.get(id(param), {})
        for g, group in enumerate(instance.param_groups)
        for p, param in enumerate(group["params"])
        if id(param) in params
    }
    return overrides
