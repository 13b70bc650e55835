"""FSDP2 swaps a layer's parameter for a gathered copy, at times past the end of a forward pass."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from backendmap.distributed.state import world_groups
from backendmap.model import adapter_state, cuts, traversal, wrap_policy
from backendmap.model.storage import ParamRef
from backendmap.optim.grad_sync import GradReducer

# Weak on both sides, because a parameter group refers to its layers.
_groups: weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[weakref.ref[Any], int]]]
_groups = weakref.WeakKeyDictionary()
_LATER = "_backendmap_after_fsdp"


def apply_fsdp(model: nn.Module, mesh: Any) -> None:
    """Apply ``fully_shard`` to each repeated layer, and to the rest."""
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    # FSDP2 refuses scalars. They stay whole, and optimizer() averages their gradients.
    whole = {parameter for parameter in model.parameters() if not parameter.dim()}
    # It also wants one dtype for all that trains, which an adapter's need not have.
    added = {
        m.get_parameter(name)
        for m in model.modules()
        for name in adapter_state.adapter_parameter_names(m)
    }
    whole |= added
    for layer in [
        *(held._modules[key] for held, key in wrap_policy.find_repeated_layers(model)),
        model,
    ]:
        fully_shard(layer, mesh=mesh, ignored_params=whole)
    if added:
        after_params_change(model)
    # It may call a part of the model, such as an encoder, before the model itself.
    if "generate" in vars(model):
        register_fsdp_forward_method(model, "generate")


def is_managed(layer: nn.Module) -> bool:
    return vars(layer).get("_is_fsdp_managed_module", False)


def find_param(layer: nn.Module, name: str) -> tuple[Any, nn.Parameter] | None:
    """Return the FSDP parameter group of a layer's weight, and the shard that it keeps."""
    if not is_managed(layer):
        return None
    if name not in _groups.get(layer, {}) and name not in _later(layer):
        _index()
    reference, position = _groups.get(layer, {}).get(name, (None, 0))
    group = None if reference is None else reference()
    return None if group is None else (group, group.fsdp_params[position].sharded_param)


def _index() -> None:
    # A layer has no link to the module that was sharded; torch's table of those is the only way.
    from torch.distributed._composable_state import _module_state_mapping

    for state in list(_module_state_mapping.values()):
        for group in getattr(state(), "_fsdp_param_groups", ()):
            for position, parameter in enumerate(group.fsdp_params):
                info = parameter._module_info
                layers = [info.module, *info.shared_modules]
                names = [info.param_name, *info.shared_param_names]
                for layer, name in zip(layers, names, strict=True):
                    _groups.setdefault(layer, {})[name] = weakref.ref(group), position


def reshard(layer: nn.Module, name: str) -> None:
    """Drop the gathered copy of a weight, if there is one. Does not communicate."""
    found = find_param(layer, name)
    if found is not None and layer._parameters[name] is not found[1]:
        found[0].reshard()


def _later(layer: nn.Module) -> dict[str, GradReducer]:
    """Return the parameters that came after ``fully_shard``, with what averages their gradients."""
    return vars(layer).get(_LATER, {})


def after_params_change(model: nn.Module) -> None:
    layers = [layer for _, layer in traversal.named_modules(model) if is_managed(layer)]
    if not layers:
        return
    _index()
    for layer in layers:
        for name in [
            name for name in _groups.get(layer, {}) if layer._parameters.get(name) is None
        ]:
            # FSDP2 goes on gathering it, and would put it back on the layer.
            reference, position = _groups[layer].pop(name)
            if (group := reference()) is not None:
                group.fsdp_params[position]._module_info.module = nn.Module()
    mark = cuts.mark_of(layers[0])
    averaging, weights = GradReducer((mark.grid.dp,) if mark else world_groups()), []
    for layer in layers:
        _stop_averaging(layer)
        for name in adapter_state.adapter_parameter_names(layer):
            if name not in _groups.get(layer, {}):
                vars(layer).setdefault(_LATER, {})[name] = averaging
                weights.append(ParamRef(name, layer, name).raw)
    averaging.watch(weights if world_groups() else ())


def _stop_averaging(layer: nn.Module) -> None:
    for averaging in vars(layer).pop(_LATER, {}).values():
        averaging.remove()


def remove_fsdp(module: nn.Module) -> None:
    """Remove FSDP2's class and marks from a module."""
    if not is_managed(module):
        return
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    if isinstance(module, FSDPModule):
        module.__class__ = type(module).__mro__[module._orig_cls_mro_index]
    _module_state_mapping.pop(module, None)
    _groups.pop(module, None)
    _stop_averaging(module)
    for mark in (STATE_KEY, REGISTRY_KEY, "_is_fsdp_managed_module", "_fsdp_use_orig_params"):
        vars(module).pop(mark, None)
