"""Skipping the layers of a stack that repeat an earlier one, which then stands in for them.

A run skips a layer that has the fingerprint of one that it has run. `infer/survey.py` then checks
that the two run the same operations, in one trace of all layers.
"""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap._compat.dispatch import no_dispatch, no_torch_function
from backendmap._compat.nn import global_hooks
from backendmap.core import fqn
from backendmap.model.traversal import join_name
from backendmap.parallel.infer import expert_shapes
from backendmap.parallel.infer.fingerprint import fingerprint
from backendmap.parallel.infer.op_log import is_dense
from backendmap.parallel.tensor.model_info import ModelInfo

# For each layer that may be skipped or stand in, a key that it shares with those that are like it.
Groups = Mapping[str, object]


def group_layers(model_info: ModelInfo) -> Groups:
    """Return the layers whose modules are like another's in their list, before anything runs.

    The last of a list is left out, since no layer takes its output. So are all layers that may be
    in or around experts or an ``nn.MultiheadAttention``, whose checks read every call.
    """
    modules = model_info.modules
    has_attention = any(isinstance(module, nn.MultiheadAttention) for module in modules.values())
    if has_attention or global_hooks() or expert_shapes.find_stacks(model_info):
        return {}
    lists = expert_shapes.find_lists(model_info)
    members = {member for names in lists.values() for member in names}
    with_lists = {fqn.find_parent(name, members) for name in lists}
    with_linears = {outer for name in model_info.layers for outer in fqn.with_parents(name)[1:]}
    groups: dict[str, object] = {}
    for path, module in modules.items():
        if not isinstance(module, nn.ModuleList | nn.Sequential) or len(module) < 4:
            continue
        names = [join_name(path, own) for own, _ in module.named_children()][:-1]
        alike: dict[object, list[str]] = {}
        for name in () if fqn.find_parent(path, members) else names:
            if name in with_linears and name not in with_lists:
                found = fingerprint(modules[name])
                alike.setdefault(name if found is None else found, []).append(name)
        groups |= {name: same[0] for same in alike.values() if len(same) > 1 for name in same}
    return groups


class LayerSkipper:
    """Makes each layer of a clone return its input, if an earlier one has made the same call.

    Attributes:
        skipped: for each layer that has been skipped, the one that stands in for it.
    """

    def __init__(self, modules: Mapping[str, nn.Module], groups: Groups) -> None:
        self.skipped: dict[str, str] = {}
        self._groups = groups
        self._stand_ins: dict[object, str] = {}
        self._called: set[str] = set()
        for name in groups:
            module = modules[name]
            vars(module)["forward"] = partial(self._forward, name, module, module.forward)

    def _forward(
        self,
        name: str,
        module: nn.Module,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        x, group = args[0] if args else None, self._groups[name]
        if name in self._called or type(x) is not torch.Tensor or not is_dense(x):
            return forward(*args, **kwargs)
        self._called.add(name)
        read = partial(fingerprint, module, (forward, _describe(x), args[1:], kwargs))
        before = read()
        if (stand_in := self._stand_ins.get((group, before))) is not None:
            self.skipped[name] = stand_in
            return x.view_as(x)
        random_state = _random_state()
        result = forward(*args, **kwargs)
        is_stream = type(result) is torch.Tensor and _describe(result)[:2] == _describe(x)[:2]
        # A layer that changes any state, or draws a number, may not do the same again.
        if is_stream and before is not None and (before, random_state) == (read(), _random_state()):
            self._stand_ins[group, before] = name
        return result


def _describe(x: torch.Tensor) -> tuple[Any, ...]:
    with no_torch_function():
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        return x.shape, x.dtype, x.stride(), x.requires_grad, modes


def _random_state() -> object:
    numpy = sys.modules.get("numpy.random")
    with no_torch_function(), no_dispatch():
        of_torch = torch.get_rng_state().tolist()
    of_numpy = pickle.dumps(numpy.get_state()) if numpy else None
    return random.getstate(), of_torch, of_numpy
