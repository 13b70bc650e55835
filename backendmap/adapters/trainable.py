"""Changing which parameters a model has and trains, on any backend."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import nn

from backendmap._compat.foreach import allow_mixed_lists
from backendmap.adapters import base_weight, hooks, recomputation
from backendmap.adapters.layers import get_adapters
from backendmap.core.imports import isinstance_by_name
from backendmap.core.messages import format_choices
from backendmap.distributed import state
from backendmap.distributed.process_group import Group
from backendmap.model import (
    adapter_shadows,
    adapter_state,
    expert_shards,
    full_tensor,
    module_state,
    pp_shards,
    sharded_param,
    traversal,
)
from backendmap.model.adapter_state import DEFAULT, Adapter, OutputAdapter
from backendmap.model.description import logical_shape
from backendmap.model.integration import get_integrations
from backendmap.model.storage import ParamRef


def model_groups(model: nn.Module) -> list[Group]:
    """Return the groups over which the model is sharded. An unsharded model has none."""
    meshes = dict.fromkeys(module_state.get_dims(m) for _, m in traversal.named_modules(model))
    all_axes = ["tp"], ["dp", "cp"], ["pp"]
    groups = [dims.group(*axes) for dims in meshes if dims for axes in all_axes]
    groups += [group for ref in traversal.parameter_refs(model) for group in ref.piece().axes]
    return [group for group in dict.fromkeys(groups) if group.size > 1]


def before_params_change(model: nn.Module) -> None:
    """Raise if parameters cannot be added, removed or frozen, as under PEFT or DDP."""
    if any(
        isinstance_by_name(m, "peft.tuners.tuners_utils.BaseTunerLayer")
        for _, m in traversal.named_modules(model)
    ):
        raise ValueError("The model has PEFT's layers. Call its merge_and_unload() or unload().")
    for runtime in traversal.get_runtimes(model):
        runtime.check_edit(model)


def after_params_change(model: nn.Module) -> None:
    """Collective: tell integrations and backends that parameters were added, removed or frozen."""
    for integration in get_integrations():
        integration.after_params_change(model)
    for runtime in traversal.get_runtimes(model):
        runtime.finish_edit(model)
    allow_mixed_lists(ref.piece().tensor for ref in traversal.parameter_refs(model))


def adapted_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers that hold an adapter, or a weight that belongs to one."""
    return {
        name: layer
        for name, layer in traversal.named_modules(model)
        if (layer_state := adapter_state.get_adapter_state(layer))
        and (layer_state.originals or get_adapters(layer))
    }


def require_adapted(model: nn.Module) -> dict[str, nn.Module]:
    """Return ``adapted_layers``, or raise if there are none."""
    if layers := adapted_layers(model):
        return layers
    raise ValueError("The model has no adapter. Add one with add_lora(), add_bitfit() or load().")


def adapter_names(model: nn.Module) -> list[str]:
    """Return the names of the model's adapters. Weights that train in place are the default's."""
    layers = adapted_layers(model).values()
    names = {adapter.adapter_name for layer in layers for adapter in get_adapters(layer)}
    if any(adapter_state.ensure_adapter_state(layer).originals for layer in layers):
        names.add(DEFAULT)
    return sorted(names, key=lambda name: (name != DEFAULT, name))


def active_name(model: nn.Module, otherwise: str = DEFAULT) -> str:
    """Return the name of the model's active adapter, or ``otherwise`` if it has none."""
    states = map(adapter_state.ensure_adapter_state, adapted_layers(model).values())
    return next((each.active for each in states), otherwise)


def activate(model: nn.Module, adapter_name: str) -> None:
    for _, layer in traversal.named_modules(model):
        layer_state = adapter_state.get_adapter_state(layer)
        if layer_state and layer_state.active != adapter_name:
            recomputation.record_switch(layer_state)
            layer_state.active = adapter_name


def check_name(adapter_name: object) -> None:
    """Raise unless an adapter may have this name, which becomes a part of its parameters'."""
    if not isinstance(adapter_name, str):
        raise TypeError(f"Expected adapter_name as a string, found {adapter_name!r:.60}.")
    if not re.fullmatch(r"[\w-]{1,100}", adapter_name):
        raise ValueError(
            f"Expected adapter_name as 1 to 100 letters, digits, _ and -, found "
            f"{adapter_name!r:.60}."
        )


def require_name(model: nn.Module, adapter_name: str) -> None:
    """Raise unless the model has an adapter of this name."""
    check_name(adapter_name)
    require_adapted(model)
    if adapter_name not in (names := adapter_names(model)):
        choices = format_choices(adapter_name, names)
        raise ValueError(f"The model has no adapter {adapter_name!r}. {choices}")


def weight_ref(layer: nn.Module, name: str = "weight") -> ParamRef:
    return ParamRef(name, layer, name)


def weight_shape(layer: nn.Module) -> tuple[int, int]:
    """Return the global shape of a layer's logical weight."""
    ref = weight_ref(layer)
    rows, columns = logical_shape(ref, ref.piece())
    return rows, columns


@dataclass
class Addition:
    """An adapter for a layer, with the full values of its parameters.

    Attributes:
        values: one for each name. Layers that are given the very same tensor share the parameter.
        frozen: the names of those that are not to train.
    """

    layer: nn.Module
    adapter: Adapter
    values: Sequence[torch.Tensor]
    dtype: torch.dtype
    frozen: Sequence[str] = ()


def default_dtype(layer: nn.Module, name: str = "weight") -> torch.dtype:
    """Return the dtype of an adapter for a parameter: its own, but at least float32."""
    is_double = weight_ref(layer, name).piece().dtype == torch.float64
    return torch.float64 if is_double else torch.float32


def attach_adapters(additions: Sequence[Addition]) -> None:
    """Register adapters on their layers, and keep this rank's part of each parameter."""
    shared: dict[int, list[ParamRef]] = {}
    with torch.inference_mode(False):
        for addition in additions:
            layer, adapter = addition.layer, addition.adapter
            target = weight_ref(layer, adapter.target)
            piece = target.piece()
            # A sharded weight may be stored on another device than the one that computes with it.
            is_local = not piece.axes and not piece.tensor.is_meta
            device = piece.tensor.device if is_local else state.device()
            layer_state = adapter_state.ensure_adapter_state(layer)
            layer_state.additions[adapter.kind] = adapter
            is_matrix = target.name == "weight" and len(piece.shape) == 2
            if is_matrix or isinstance(adapter, OutputAdapter):
                layer_state.shape = weight_shape(layer)
            for name, value in zip(adapter.names, addition.values, strict=True):
                refs = shared.setdefault(id(value), [])
                refs.append(ref := ParamRef(name, layer, name))
                if len(refs) > 1:
                    adapter_state.add_parameter(layer, name, cast(nn.Parameter, refs[0].raw))
                    continue
                own = value.to(
                    device, addition.dtype, copy=True, memory_format=torch.contiguous_format
                )
                adapter_state.add_parameter(
                    layer, name, nn.Parameter(own, name not in addition.frozen)
                )
                expert_shards.place_like(ref, target)
            hooks.register_hooks(layer)
            adapter_state.adapt_parameters_last(layer)
        for refs in shared.values():
            pp_shards.place_with_layer(refs)
            sharded_param.mark_tp_shards(refs)
    for addition in additions:
        base_weight.get_form(addition.layer)


def detach_adapter(layer: nn.Module, adapter: Adapter) -> None:
    """Take an adapter and its parameters off a layer."""
    adapter_shadows.restore_parameters(layer)
    for name in adapter.names:
        set_trainable(ParamRef(name, layer, name), False)
        adapter_state.remove_parameter(layer, name)
        if (placed := module_state.get_state(layer)) is not None:
            placed.partitions.pop(name, None)
            placed.stage_placements.pop(name, None)
    del adapter_state.ensure_adapter_state(layer).additions[adapter.kind]


def can_train(ref: ParamRef) -> bool:
    """Whether a tensor can have a gradient: it is neither quantised nor of an integer dtype."""
    piece = ref.piece()
    return piece._codec is None and (piece.dtype.is_floating_point or piece.dtype.is_complex)


def set_trainable(ref: ParamRef, flag: bool) -> None:
    """Set ``requires_grad`` if the parameter can train. Freezing also drops its gradient."""
    if can_train(ref):
        for tensor in (ref.raw, ref.piece().tensor):
            tensor.requires_grad_(flag)
            # An optimizer would step a frozen weight that has a gradient left.
            tensor.grad = tensor.grad if flag else None


def set_requires_grad(refs: list[ParamRef], flag: bool) -> None:
    """Set ``requires_grad``, and record the old flags for ``merge`` and ``remove`` to restore."""
    for ref in refs:
        adapter_state.ensure_adapter_state(ref.layer).flags.setdefault(
            ref.name, ref.piece().tensor.requires_grad
        )
    for ref in refs:
        set_trainable(ref, flag)


def freeze_base(model: nn.Module) -> None:
    """Freeze all parameters, unless the model has an adapter: the user may have unfrozen some."""
    if not adapted_layers(model):
        set_requires_grad(traversal.parameter_refs(model), False)


def backup_original(ref: ParamRef) -> None:
    """Collective: keep a full copy of a tensor on the CPU, for ``remove`` to restore."""
    originals = adapter_state.ensure_adapter_state(ref.layer).originals
    if ref.name not in originals:
        piece = ref.piece()
        is_meta = piece.tensor.is_meta
        originals[ref.name] = (
            torch.empty(0, device="meta")
            if is_meta
            else full_tensor.gather_full_tensor(piece).cpu()
        )
