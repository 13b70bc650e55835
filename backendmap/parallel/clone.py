"""Plain copies of a model's modules, around other tensors than its own."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from backendmap._compat.pytree import tree_map
from backendmap.core import dispatch
from backendmap.model import traversal
from backendmap.model.storage import ParamRef

_ATOMS = {bool, int, float, str, type(None)}
_TABLES = {dict, OrderedDict, set}


def clone_model(
    model: nn.Module,
    for_ref: Callable[[ParamRef], torch.Tensor],
    for_loose: Callable[[torch.Tensor], torch.Tensor],
) -> nn.Module:
    """Return a copy without wrappers or backend. Ties are kept. Never communicates.

    Args:
        for_slot: gives what stands for a parameter or buffer.
        for_loose: does so for a tensor that a module keeps as an ordinary attribute.
    """
    chains = [chain for _, chain in traversal.named_wrapper_chains(model)]
    memo: dict[int, Any] = {
        id(s.raw): for_ref(s) for s in traversal.unique_refs(traversal.tensor_refs(model))
    }
    for chain in chains:
        for value in vars(chain[-1]).values():
            if isinstance(value, torch.Tensor) and id(value) not in memo:
                memo[id(value)] = for_loose(value)
    twins = _twins(chains, memo)
    for backend in traversal.backends_in(model):
        for twin in twins:
            dispatch.get_component(backend, "runtime").release(twin)
    return twins[0]


def reclone(plain: nn.Module, tensors: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """Return a copy of what ``plain_copy`` made, several times as quickly."""
    memo: dict[int, Any] = {}
    modules = list(plain.modules())
    for module in modules:
        for table in (module._parameters, module._buffers, vars(module)):
            for value in table.values():
                if isinstance(value, torch.Tensor) and id(value) not in memo:
                    memo[id(value)] = tensors(value)
    return _twins([[module] for module in modules], memo)[0]


def _twins(chains: list[list[nn.Module]], memo: dict[int, Any]) -> list[nn.Module]:
    twins = [object.__new__(type(chain[-1])) for chain in chains]
    for chain, twin in zip(chains, twins, strict=True):
        memo.update(dict.fromkeys(map(id, chain), twin))
    for chain, twin in zip(chains, twins, strict=True):
        vars(twin).update({name: _copied(v, memo) for name, v in vars(chain[-1]).items()})
        vars(twin).pop("_compiled_call_impl", None)
    return twins


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind in _TABLES and not value:
        return kind()
    # Such as a module's parameters and children, for which deepcopy is slow.
    if kind is dict and all(
        type(key) is str and (held is None or id(held) in memo) for key, held in value.items()
    ):
        return memo.setdefault(id(value), {key: memo.get(id(held)) for key, held in value.items()})
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # A lock or an open file, which the copy may share.
        memo[id(value)] = value
        return value


def clone_inputs(value: Any) -> Any:
    """Return a nest of inputs in which all but the tensors is a copy."""
    memo: dict[int, Any] = {}
    return tree_map(lambda v: v if isinstance(v, torch.Tensor) else _copied(v, memo), value)
