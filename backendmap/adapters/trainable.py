"""Changing which parameters a model has and trains, on any backend."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from backendmap._compat.foreach import allow_mixed_lists
from backendmap.adapters import hooks
from backendmap.adapters.layers import Bias
from backendmap.core.imports import isinstance_by_name
from backendmap.distributed import state
from backendmap.distributed.process_group import Group
from backendmap.model import (
    adapter_state,
    expert_shards,
    full_tensor,
    module_state,
    pp_shards,
    sharded_param,
    traversal,
)
from backendmap.model.adapter_state import Adapter, OutputAdapter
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
        and (
            layer_state.originals
            or any(a != Bias(is_merged=True) for a in layer_state.additions.values())
        )
    }


def require_adapted(model: nn.Module) -> dict[str, nn.Module]:
    """Return ``adapted_layers``, or raise if there are none."""
    if layers := adapted_layers(model):
        return layers
    raise ValueError("The model has no adapter. Add one with add_lora(), add_bitfit() or load().")


def weight_ref(layer: nn.Module, name: str = "weight") -> ParamRef:
    return ParamRef(name, layer, name)


def weight_shape(layer: nn.Module) -> tuple[int, int]:
    """Return the global shape of a layer's logical weight."""
    ref = weight_ref(layer)
    rows, columns = logical_shape(ref, ref.piece())
    return rows, columns


def attach_adapter(
    layer: nn.Module, kind: str, adapter: Adapter, values: Iterable[torch.Tensor]
) -> None:
    """Register an adapter on a layer, with ``values`` as its parameters."""
    target = weight_ref(layer, adapter.target)
    piece = target.piece()
    # A sharded weight may be stored on another device than the one that computes with it.
    is_local = not piece.axes and not piece.tensor.is_meta
    device = piece.tensor.device if is_local else state.device()
    layer_state = adapter_state.ensure_adapter_state(layer)
    layer_state.additions[kind] = adapter
    if isinstance(adapter, OutputAdapter):
        layer_state.shape = weight_shape(layer)
    with torch.inference_mode(False):
        for name, value in zip(adapter.names, values, strict=True):
            adapter_state.add_parameter(
                layer,
                name,
                nn.Parameter(value.to(device, copy=True, memory_format=torch.contiguous_format)),
            )
            ref = ParamRef(name, layer, name)
            expert_shards.place_like(ref, target)
            pp_shards.place_with_layer([ref])
            sharded_param.mark_tp_shards([ref])
    hooks.register_hooks(layer)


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
