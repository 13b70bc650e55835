"""Making PEFT's wrappers follow the parallelized modules that they wrap."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap.adapters import trainable
from backendmap.core.imports import isinstance_by_name
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.process_group import Group, broadcast_
from backendmap.integrations.peft import classes
from backendmap.integrations.peft.full_params import HINT, summon_full_params
from backendmap.model import module_state, traversal
from backendmap.model.storage import ParamRef
from backendmap.parallel.tensor.wrappers import FullForward, Role, Roles, shard_lora

_PARAM_WRAPPER = "peft.tuners.lora.layer.ParamWrapper"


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
    roles: Roles, name: str, layer: nn.Module, *, is_copied: bool, is_parameter: bool = False
) -> Role | None:
    """Return the role of a module that PEFT adapts, or raise if no wrapper could follow it."""
    try:
        role = roles.get(name, layer, is_copied=is_copied)
    except NotImplementedError as error:
        raise NotImplementedError(
            f"{error}, which PEFT's wrapper cannot follow. Name the linears in it instead, train "
            "it with backendmap.adapters.add_lora(also_train=...), or leave its block out of the "
            "plan."
        ) from None
    if is_parameter and any(ref.is_tp_sharded for ref in traversal.parameter_refs(layer)):
        raise NotImplementedError(
            f"{name} is sharded, and PEFT's target_parameters would adapt one rank's shard. Name "
            "the layer in target_modules instead."
        )
    return role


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
            is_copied = classes.is_copy_wrapper(wrapper)
            is_parameter = isinstance_by_name(wrapper, _PARAM_WRAPPER)
            role = get_role(roles, name, layer, is_copied=is_copied, is_parameter=is_parameter)
            found.append((name, wrapper, layer, role))
    for name, wrapper, layer, role in found:
        base = {module for _, module in traversal.named_modules(layer)}
        own = [module for _, module in traversal.named_modules(wrapper) if module not in base]
        for module in own:
            module_state.undo(module)
            module_state.ensure_state(module).dims = module_state.get_dims(layer)
        for module in filter(classes.is_tuner_layer, own):
            patch_merging(name, module)
        if role is not None:
            _patch_forward(wrapper, layer, role)
    trainable.after_params_change(model)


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
