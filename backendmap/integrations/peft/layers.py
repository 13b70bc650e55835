"""Making PEFT's wrappers follow the parallelized modules that they wrap."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap.adapters import trainable
from backendmap.core import dispatch
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.process_group import Group, broadcast_
from backendmap.integrations.peft import classes, parameters, stages
from backendmap.integrations.peft.attention import patch_attention
from backendmap.integrations.peft.full_params import HINT, summon_full_params
from backendmap.model import expert_shards, module_state, sharded_param, traversal
from backendmap.model.storage import ParamRef
from backendmap.parallel.loss.head import LazyHead
from backendmap.parallel.tensor.wrappers import FullForward, Role, Roles, shard_lora


def iter_wrappers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, str]]:
    """Yield the name, the parent and the key of each outermost wrapper of a module of the base."""
    parent = traversal.unwrap(module)
    for key, child in list(parent._modules.items()):
        if child is not None:
            name, inner = traversal.join_name(prefix, key), traversal.unwrap(child)
            if classes.is_wrapper(inner):
                yield name, parent, key
            yield from iter_wrappers(classes.wrapped(inner), name)


def get_role(
    roles: Roles, name: str, layer: nn.Module, *, is_copied: bool, is_lora: bool = False
) -> Role | None:
    """Return the role of a module that PEFT adapts, or raise if no wrapper could follow it."""
    if any(ref._is_ep_sharded for ref in traversal.parameter_refs(layer)):
        # The wrapper must run on the expert's rank, and so be inside the expert's call.
        if expert_shards.is_member(layer) or not is_lora or dispatch.kind_of(layer) != "linear":
            raise NotImplementedError(
                f"ep has given {name} to some of the ranks, where only a LoRA on a linear inside "
                "an expert, or on fused experts, can follow it. Leave it out of PEFT's targets, "
                "or use backendmap.adapters."
            )
        return None
    try:
        return roles.get(name, layer, is_copied=is_copied)
    except NotImplementedError as error:
        raise NotImplementedError(
            f"{error}, which PEFT's wrapper cannot follow. Name the linears in it instead, train "
            "it with backendmap.adapters.add_lora(also_train=...), or leave its block out of the "
            "plan."
        ) from None


def get_parameter_role(roles: Roles, name: str, layer: nn.Module, parameter: str) -> Role | None:
    """As `get_role`, for one of ``target_parameters``. A shard of experts needs no role."""
    parameters.check_target(name, layer, parameter)
    if module_state.is_tp_sharded(layer, parameter):
        return None
    return get_role(roles, name, layer, is_copied=False)


def _find_role(roles: Roles, name: str, wrapper: nn.Module, layer: nn.Module) -> Role | None:
    nested: Iterable[Any] = filter(classes.is_param_wrapper, wrapper.modules())
    if adapted := [each.parameter_name for each in nested if each.get_base_layer() is layer]:
        found = [get_parameter_role(roles, name, layer, parameter) for parameter in adapted]
        return next(filter(None, found), None)
    is_lora = type(wrapper).__module__ == "peft.tuners.lora.layer"
    return get_role(roles, name, layer, is_copied=classes.is_copy_wrapper(wrapper), is_lora=is_lora)


def broadcast_tensors(refs: Iterable[ParamRef], groups: list[Group]) -> None:
    """Collective: give all ranks rank 0's values of new tensors."""
    unique = traversal.unique_refs(list(refs))
    with collective_check(groups, "adding PEFT's adapter", HINT) as check:
        raws = ((ref.path, ref.raw) for ref in unique)
        check.must_match = [(n, t.shape, t.dtype, t.is_meta, t.requires_grad) for n, t in raws]
    for ref in unique:
        for group in () if ref.raw.is_meta else groups:
            broadcast_(ref.raw, group)


def follow_base_model(model: nn.Module) -> None:
    """Collective: patch all wrappers in a parallelized model, anew if they are patched already."""
    roles = Roles(model)
    found = []
    for name, parent, key in iter_wrappers(model):
        wrapper = traversal.unwrap(parent._modules[key])  # type: ignore[arg-type]
        layer = traversal.unwrap(classes.wrapped(wrapper))
        if module_state.get_dims(layer) or module_state.is_in_sharded_model(layer):
            stages.check_tuner(model, classes.get_tuner_name(wrapper))
            stages.check_target(model, name, is_copied=classes.is_copy_wrapper(wrapper))
            found.append((name, wrapper, layer, _find_role(roles, name, wrapper, layer)))
    wrappers = []
    for name, wrapper, layer, role in found:
        base = {module for _, module in traversal.named_modules(layer)}
        own = [module for _, module in traversal.named_modules(wrapper) if module not in base]
        wrappers.append((wrapper, layer, own))
        for module in own:
            state = module_state.ensure_state(module)
            placed = state.partitions, state.stage_placements
            module_state.undo(module)
            state = module_state.ensure_state(module)
            state.dims = module_state.get_dims(layer)
            state.partitions, state.stage_placements = placed
        for module in filter(classes.is_tuner_layer, own):
            patch_merging(name, module)
        for module in filter(classes.is_param_wrapper, own):
            parameters.patch_wrapper(module, layer)
        if role is not None:
            _patch_forward(wrapper, layer, role)
        elif not classes.is_param_wrapper(wrapper):
            _place_with_expert(own, layer)
    stages.place_weights(model, wrappers)
    for module in (module for *_, own in wrappers for module in own):
        sharded_param.mark_tp_shards(traversal.own_parameters("", module))
    trainable.after_params_change(model)


def _place_with_expert(modules: list[nn.Module], layer: nn.Module) -> None:
    """Keep the new parameters of a linear's wrapper only where ``ep`` has put that linear."""
    if (weight := trainable.weight_ref(layer))._is_ep_sharded:
        for ref in (ref for module in modules for ref in traversal.own_parameters("", module)):
            if not ref.is_tp_sharded:
                expert_shards.place_like(ref, weight)


def _patch_forward(wrapper: Any, layer: nn.Module, role: Role) -> None:
    is_direct = wrapper._modules.get("base_layer") is layer
    is_shared = role.is_partial and role.region is None
    if classes.is_copy_wrapper(wrapper):
        # Not on the wrapper: merge_and_unload() leaves a copy in the model.
        is_plain = not (role.inputs or role.outputs or role.is_partial)
        for module in () if is_plain else wrapper.modules_to_save.values():
            module_state.patch_attr(module, "forward", FullForward(module, role))
    elif is_direct and not is_shared and classes.is_lora(wrapper, "Linear"):
        for key, lora_a in wrapper.lora_A.items():
            shard_lora(role, wrapper.lora_dropout[key], lora_a, wrapper.lora_B[key])
            if isinstance(head := vars(layer).get("forward"), LazyHead):
                deferred = partial(head.defer_linear, wrapper.lora_B[key])
                module_state.patch_attr(wrapper.lora_B[key], "forward", deferred)
    elif is_direct and classes.is_lora(wrapper, "MultiheadAttention"):
        patch_attention(role.path, wrapper)
    elif is_direct and not is_shared and classes.is_lora(wrapper, "Embedding"):
        module_state.patch_attr(wrapper, "_embed", partial(_embed, wrapper))
    else:
        module_state.patch_attr(wrapper, "forward", FullForward(wrapper, role, layer))


def _embed(wrapper: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    # The layer's own padding_idx counts this rank's rows.
    layer = wrapper.base_layer
    padding = {"padding_idx": module_state.get_original_attr(layer, "padding_idx")}
    with module_state.replaced_attrs(layer, padding):
        return type(wrapper)._embed(wrapper, *args, **kwargs)


def patch_merging(name: str, wrapper: nn.Module) -> None:
    """Make a tuner's layer merge into the full weight, and keep this rank's shard of the result."""
    for method in ("merge", "unmerge"):
        module_state.patch_attr(wrapper, method, partial(_merge, name, wrapper, method))
    module_state.patch_attr(wrapper, "enable_adapters", partial(_enable_adapters, wrapper))


def _merge(name: str, wrapper: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    with summon_full_params(wrapper, trainable.model_groups(wrapper), f"{method}() of {name}"):
        return getattr(type(wrapper), method)(wrapper, *args, **kwargs)


def _enable_adapters(wrapper: Any, enabled: bool) -> None:
    # PEFT would unmerge in the next forward pass, where the weight may be a gathered copy.
    if not enabled and wrapper.merged:
        wrapper.unmerge()
    type(wrapper).enable_adapters(wrapper, enabled)
