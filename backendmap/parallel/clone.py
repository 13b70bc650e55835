"""Native clones of a model's modules, with other tensors in place of its own."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from backendmap._compat.nn import uncompile
from backendmap._compat.pytree import tree_map
from backendmap.core import dispatch
from backendmap.model import module_state, traversal
from backendmap.model.storage import ParamRef

_ATOMS = {bool, int, float, str, type(None)}
_CONTAINERS = {dict, OrderedDict, set}
_PLAIN = _ATOMS | {OrderedDict, set}


def clone_model(
    model: nn.Module,
    for_ref: Callable[[ParamRef], torch.Tensor],
    for_attribute: Callable[[torch.Tensor], torch.Tensor],
) -> nn.Module:
    """Return a clone without wrappers or backend. Ties are kept. Never communicates.

    Args:
        for_ref: returns the tensor that replaces a parameter or buffer.
        for_attribute: returns the replacement of a tensor that is an ordinary attribute.
    """
    chains = [chain for _, chain in traversal.named_wrapper_chains(model)]
    memo: dict[int, Any] = {
        id(s.raw): for_ref(s) for s in traversal.unique_refs(traversal.tensor_refs(model))
    }
    for chain in chains:
        for value in vars(chain[-1]).values():
            if isinstance(value, torch.Tensor) and id(value) not in memo:
                memo[id(value)] = for_attribute(value)
    clones = _clone_modules(chains, memo)
    for cloned in clones:
        module_state.undo_conversion(cloned)
    for backend in traversal.backends_in(model):
        for cloned in clones:
            dispatch.get_component(backend, "runtime").release(cloned)
    return clones[0]


def reclone(model: nn.Module, for_tensor: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """Return a clone of a result of ``clone_model``, several times as quickly as that makes one."""
    memo: dict[int, Any] = {}
    modules = list(model.modules())
    known = set(map(id, modules))
    for module in modules:
        for table in (module._parameters, module._buffers, vars(module)):
            for value in table.values():
                if type(value) in _PLAIN:
                    continue
                if isinstance(value, torch.Tensor) and id(value) not in memo:
                    memo[id(value)] = for_tensor(value)
                elif type(value) is dict and value and value is not module._modules:
                    # Such as transformers' wrappers of kernels, for which deepcopy is slow.
                    bare = {id(each): each for each in value.values() if _is_bare(each)}
                    modules += (each for key, each in bare.items() if key not in known)
                    known.update(bare)
    return _clone_modules([[module] for module in modules], memo)[0]


def _is_bare(value: object) -> bool:
    """Whether a value is a module with no parameter, buffer or child."""
    return isinstance(value, nn.Module) and not (
        value._parameters or value._buffers or value._modules
    )


def _clone_modules(chains: list[list[nn.Module]], memo: dict[int, Any]) -> list[nn.Module]:
    clones = [object.__new__(type(chain[-1])) for chain in chains]
    for chain, cloned in zip(chains, clones, strict=True):
        memo.update(dict.fromkeys(map(id, chain), cloned))
    for chain, cloned in zip(chains, clones, strict=True):
        state = vars(cloned)
        state.update(vars(chain[-1]))
        for name, value in state.items():
            # Most are empty tables of hooks, for which a call would take most of the time.
            if (kind := type(value)) not in _ATOMS:
                is_empty = kind in _CONTAINERS and not value
                # In the memo, so that the copy of a hook's handle refers to the clone's tables.
                state[name] = (
                    memo.setdefault(id(value), kind()) if is_empty else _copy_value(value, memo)
                )
        uncompile(cloned)
    return clones


def _copy_value(value: Any, memo: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind in _CONTAINERS and not value:
        return kind()
    # Such as a module's parameters and children, for which deepcopy is slow.
    if kind is dict and all(
        type(key) is str and (item is None or id(item) in memo) for key, item in value.items()
    ):
        return memo.setdefault(id(value), {key: memo.get(id(item)) for key, item in value.items()})
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # A lock or an open file, which the copy may share.
        memo[id(value)] = value
        return value


def clone_inputs(value: Any) -> Any:
    """Return a copy of a pytree of inputs that shares only its tensors with the original."""
    memo: dict[int, Any] = {}
    return tree_map(lambda v: v if isinstance(v, torch.Tensor) else _copy_value(v, memo), value)
