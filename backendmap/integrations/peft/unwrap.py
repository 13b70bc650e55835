"""``parallelize`` on a model that has PEFT's wrappers: they are taken off, and then follow it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from backendmap.adapters import trainable
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed import state
from backendmap.integrations.peft import classes, injection, layers, parameters
from backendmap.model import module_state, traversal
from backendmap.model.convert import convert
from backendmap.optim import conversion
from backendmap.parallel.quantized import sharding_backends


@contextmanager
def without_wrappers(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the base model with its own layers in place of the wrappers, if those can follow it.

    Otherwise the plan is made for the model as it is, with the adapters as a part of its code.
    """
    if not _can_unwrap(model):
        yield model
        return
    inner = classes.base_model(model)
    places = [(parent, key, parent._modules[key]) for _, parent, key in layers.iter_wrappers(inner)]
    for parent, key, wrapper in places:
        parent._modules[key] = classes.wrapped(wrapper)  # type: ignore[arg-type]
    try:
        yield inner
        base = {module for _, module in traversal.named_modules(inner)}
    finally:
        for parent, key, wrapper in places:
            _put_back(parent, key, wrapper)
    if module_state.get_dims(traversal.unwrap(inner)) is not None:
        _follow(model, inner, base)
    elif state.world_size() == 1 and state.device() in {p.device for p in inner.parameters()}:
        state.get_runtime(NATIVE_BACKEND).adopt(model)


def _can_unwrap(model: nn.Module) -> bool:
    modules = [module for _, module in traversal.named_modules(model)]
    theirs = [
        module for module in modules if classes.is_tuner(module) or classes.is_wrapper(module)
    ]
    if not theirs or not all(map(classes.is_known, theirs)):
        return False
    has_prompt = any("prompt_encoder" in m._modules for m in filter(classes.is_peft_model, modules))
    is_parallel = any(map(module_state.get_dims, modules))
    is_sharded = any(piece.axes for ref in traversal.tensor_refs(model) if (piece := ref.piece()))
    is_mixed = sharding_backends(model) or trainable.adapted_layers(model)
    return not (has_prompt or is_parallel or is_sharded or is_mixed)


def _put_back(parent: nn.Module, key: str, wrapper: Any) -> None:
    # A backend may have wrapped the module in turn, as BMTrain does a repeated layer.
    holder, layer = wrapper, classes.wrapped(wrapper)
    while classes.is_wrapper(holder):
        name = "base_layer" if classes.is_tuner_layer(holder) else "original_module"
        if holder._modules[name] is layer:
            holder._modules[name] = parent._modules[key]
            break
        holder = holder._modules[name]
    parent._modules[key] = wrapper


def _follow(model: nn.Module, inner: nn.Module, base: set[nn.Module]) -> None:
    """Collective: adapt the wrappers to the parallelized base model, or undo it all and raise."""
    added = [ref for ref in traversal.tensor_refs(model) if ref.layer not in base]
    try:
        for ref in added:
            if not ref.raw.is_meta:
                ref.raw.data = ref.raw.data.to(state.device())
        layers.broadcast_tensors(added, trainable.model_groups(inner))
        layers.follow_base_model(inner)
    except (NotImplementedError, ValueError):
        if not any(ref.raw.is_meta for ref in traversal.tensor_refs(model)):
            convert(model, to=NATIVE_BACKEND)
        raise
    params = traversal.unique_refs(traversal.parameter_refs(inner))
    conversion.defer_added_hooks(inner, [ref for ref in params if ref.layer not in base])
    for _, module in traversal.named_modules(model):
        if module not in base:
            injection.patch_container(module)


def patch_traced(model: nn.Module) -> None:
    """Patch what PEFT has in a model that was sharded with its wrappers on."""
    for name, module in traversal.named_modules(model):
        injection.patch_container(module)
        if classes.is_wrapper(module):
            module_state.patch_attr(module, injection.IS_TRACED, True)
        if classes.is_tuner_layer(module):
            layers.patch_merging(name, module)
        if classes.is_param_wrapper(module):
            parameters.patch_wrapper(module, traversal.unwrap(classes.wrapped(module)))
