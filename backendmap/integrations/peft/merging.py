"""The weights that PEFT's ``merge_and_unload`` would leave, from a model that stays as it is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap.adapters import merging
from backendmap.core.imports import get_if_imported, isinstance_by_name
from backendmap.distributed.resharding import Transform
from backendmap.integrations.peft import classes
from backendmap.integrations.peft.full_params import copy_unsharded
from backendmap.model import full_tensor, traversal
from backendmap.model.description import is_transposed
from backendmap.model.storage import ParamRef
from backendmap.model.transfer import Source

# LoRA's variants whose delta depends on the input.
_UNMERGEABLE = ("ALora", "Arrow", "QALora")
_CURE = "Give the target the same adapter, and leave out merge_adapters."


def merged_weights(model: nn.Module) -> dict[str, Source] | None:
    """Return the tensors by their names in the base model; None if PEFT has nothing in it."""
    modules = [module for _, module in traversal.named_modules(model)]
    for module in filter(classes.is_peft_model, modules):
        if "prompt_encoder" in module._modules:
            raise NotImplementedError(
                f"PEFT's prompt learning changes no weight, so it cannot be merged. {_CURE}"
            )
    if not any(classes.is_tuner(each) or classes.is_wrapper(each) for each in modules):
        return None
    return dict(_iter_sources("", model))


def _iter_sources(name: str, outer: nn.Module) -> Iterator[tuple[str, Source]]:
    module: Any = traversal.unwrap(classes.base_model(traversal.unwrap(outer)))
    if classes.is_copy_wrapper(module):
        yield from _iter_sources(name, classes.get_active_module(module))
    elif classes.is_wrapper(module):
        yield from _iter_merged(name, module)
    elif classes.get_tuner_name(module):
        raise NotImplementedError(
            f"PEFT cannot merge the {type(module).__name__} at {name}. {_CURE}"
        )
    else:
        for ref in traversal.own_tensors(name, module):
            if ref.is_persistent:
                yield ref.path, Source(ref, ref.piece())
        for key, child in module._modules.items():
            if child is not None:
                yield from _iter_sources(traversal.join_name(name, key), child)


def _iter_merged(name: str, wrapper: Any) -> Iterator[tuple[str, Source]]:
    layer = wrapper._modules.get("token_adapter", wrapper)
    sources = dict(_iter_sources(name, layer.get_base_layer()))
    if layer.merged and layer.disable_adapters:
        raise NotImplementedError(
            f"The adapter at {name} is disabled, but still merged. Call unmerge_adapter() first."
        )
    # A layer that has merged any adapter computes with its base layer alone.
    active = [] if layer.merged else classes.get_active_adapters(layer)
    active = [each for each in active if each in layer._all_available_adapter_names()]
    is_nested = classes.is_wrapper(layer.base_layer)
    if not active and not is_nested:
        yield from sources.items()
        return
    base = {id(each.ref.raw) for each in sources.values()}
    own = [ref.piece() for ref in traversal.parameter_refs(wrapper) if id(ref.raw) not in base]
    # With ensure_weight_tying, the head's factors are transposed views of the embedding's.
    factors = frozenset(full_tensor.get_address(piece) or id(piece.tensor) for piece in own)
    key = factors, repr(vars(layer).get("scaling"))
    is_low_rank = not is_nested and _is_plain_lora(layer, active)
    if not is_low_rank:
        _check_mergeable(name, layer, sources)
    merged: dict[str, torch.Tensor] = {}
    for path, source in sources.items():
        if not is_low_rank:
            compute = partial(_merge_copy, wrapper, name, merged, path)
            yield path, replace(source, compute_merged=compute, merge_key=key)
        elif source.ref.name == "weight":
            prepare = partial(_prepare_lora, layer, active, source.ref)
            yield path, replace(source, prepare_merge=prepare, merge_key=key)
        else:
            yield path, source


def _is_plain_lora(layer: Any, active: list[str]) -> bool:
    """Whether the layer adds ``B @ A`` to a linear, which may be quantised, and no more."""
    return isinstance_by_name(layer, "peft.tuners.lora.layer.LoraLayer") and (
        not classes.is_param_wrapper(layer)
        and "weight" in traversal.unwrap(layer.base_layer)._parameters
        and all(
            name in layer.lora_A
            and isinstance(layer.lora_A[name], nn.Linear)
            and name not in layer.lora_variant
            and not layer.lora_bias.get(name)
            for name in active
        )
    )


def _check_mergeable(name: str, layer: Any, sources: dict[str, Source]) -> None:
    """Raise now for what PEFT would refuse once other layers have been sent."""
    variants = [type(each).__name__ for each in vars(layer).get("lora_variant", {}).values()]
    causes = [f"PEFT has no merge for {each}" for each in variants if each.startswith(_UNMERGEABLE)]
    if type(layer).merge is get_if_imported("peft.tuners.tuners_utils.BaseTunerLayer.merge"):
        causes.append("PEFT has no merge for it")
    if any(each.piece._codec for each in sources.values()):
        causes.append("on a quantised weight, only a plain LoRA can")
    if causes:
        raise NotImplementedError(
            f"The {type(layer).__name__} at {name} cannot be merged: {causes[0]}. {_CURE}"
        )


def _prepare_lora(layer: Any, active: list[str], ref: ParamRef) -> Transform:
    """Collective: gather the factors."""
    steps = []
    for name in active:
        a, b = (
            full_tensor.gather_full_tensor(traversal.get_ref(factors[name], "weight").piece())
            for factors in (layer.lora_A, layer.lora_B)
        )
        left, right = (a.mT, b.mT) if is_transposed(ref) else (b, a)
        steps.append(partial(merging.add_product, left, right, layer.scaling[name]))
    return partial(merging.run_steps, steps)


@torch.no_grad()
def _merge_copy(
    wrapper: nn.Module, name: str, merged: dict[str, torch.Tensor], path: str
) -> torch.Tensor:
    """Collective: have PEFT merge a full copy of one layer. ``merged`` keeps its other tensors."""
    if path not in merged:
        layer = copy_unsharded(wrapper, {})
        with torch.autocast(next(layer.parameters()).device.type, enabled=False):
            layer = _unload(layer)
        merged |= {ref.path: ref.raw for ref in _iter_refs(name, layer)}
    return merged.pop(path)


def _iter_refs(name: str, module: nn.Module) -> Iterator[ParamRef]:
    for own, layer in traversal.named_modules(module, aliases=True):
        yield from traversal.own_tensors(traversal.join_name(name, own) if own else name, layer)


def _unload(module: Any) -> nn.Module:
    while classes.is_wrapper(module):
        if hasattr(type(module), "unload_and_optionally_merge_module"):
            options = {"merge": True, "safe_merge": False, "adapter_names": None}
            module = module.unload_and_optionally_merge_module(**options)
        else:
            module.merge()
            module = module.base_layer
    for key, child in module._modules.items():
        module._modules[key] = None if child is None else _unload(child)
    return module
