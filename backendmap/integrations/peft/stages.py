"""Keeping the weights of PEFT's wrappers on the pipeline stages of the modules that they wrap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from backendmap.core import fqn
from backendmap.integrations.peft import classes
from backendmap.model import module_state, pp_shards, traversal
from backendmap.model.storage import ParamRef
from backendmap.parallel.pipeline.pipeline import TRAINING_HINT, get_pipeline
from backendmap.parallel.pipeline.placeholders import PipelineError

# A wrapper, the base model's module in it, and its other modules.
Wrapped = tuple[Any, nn.Module, Sequence[nn.Module]]


def check_tuner(model: nn.Module, tuner: str) -> None:
    """Raise if a tuner, named as its folder is, computes with the adapters of all stages."""
    if tuner == "adalora" and get_pipeline(model) is not None:
        raise NotImplementedError(
            "PEFT's AdaLoRA cannot run in a pipeline: its loss and its budget of ranks need the "
            "adapters of all stages at once. Use LoRA, or leave out pp."
        )


def check_target(model: nn.Module, name: str, *, is_copied: bool) -> None:
    """Raise if a wrapper around the module would hide from a pipeline what that has traced."""
    if (pipeline := get_pipeline(model)) is None:
        return
    root = next(n for n, module in traversal.named_modules(model) if module is pipeline.model)
    for inner in (traversal.join_name(root, each) for each in pipeline.split.layers):
        if inner != name and fqn.is_within(inner, name):
            raise NotImplementedError(
                f"{name} holds layers that the pipeline places one by one, such as {inner}, and "
                "PEFT's wrapper cannot follow it. Name those layers instead, or use "
                "backendmap.adapters.add_lora(), with also_train or target_parameters."
            )
    for outer, by_module in pipeline.split.attributes.items() if is_copied else ():
        for relative, keys in by_module.items():
            owner = ".".join(filter(None, (root, outer, relative)))
            if keys and fqn.is_within(owner, name):
                raise NotImplementedError(
                    f"The pipeline passes {owner}.{min(keys)} on to later stages, and cannot take "
                    f"it from PEFT's copy of {name}. Name the linears in it instead, or train it "
                    "with backendmap.adapters.add_lora(also_train=...)."
                )


def forget_deleted(model: nn.Module) -> None:
    """Drop the placements of deleted adapters, whose names a new one may take."""
    for _, module in traversal.named_modules(model):
        if (state := module_state.get_state(module)) is not None:
            for name in state.stage_placements.keys() - {*module._parameters, *module._buffers}:
                del state.stage_placements[name]


def place_weights(model: nn.Module, wrappers: Sequence[Wrapped]) -> None:
    """Drop the wrappers' new weights on the pipeline ranks that do not compute with them."""
    wrappers = [each for each in wrappers if _get_ranks(each[1])]
    aliases = traversal.refs_by_tensor(traversal.tensor_refs(model)) if wrappers else {}
    # Tied factors are views of one storage, and stay equal only if each holder steps them all.
    by_storage: dict[torch.UntypedStorage, tuple[list[ParamRef], set[int]]] = {}
    for wrapper, layer, own in wrappers:
        for module in own:
            state = module_state.ensure_state(module)
            state.stage_ranks = tuple(sorted({*state.stage_ranks, *_get_ranks(layer)}))
        for ref, ranks in _iter_weights(wrapper, layer, own, aliases):
            if module_state.get_stage_placement(ref.layer, ref.name) is None:
                refs, holders = by_storage.setdefault(ref.raw.untyped_storage(), ([], set()))
                refs.append(ref)
                holders.update(ranks)
        _guard_copies(wrapper, layer)
    for refs, holders in by_storage.values():
        for tied in traversal.refs_by_tensor(refs).values():
            _place(tied, sorted(holders))


def _get_ranks(layer: nn.Module) -> tuple[int, ...]:
    state = module_state.get_state(layer)
    return () if state is None else state.stage_ranks


def _get_copies(wrapper: Any) -> list[nn.Module]:
    return list(wrapper.modules_to_save.values()) if classes.is_copy_wrapper(wrapper) else []


def _iter_weights(
    wrapper: Any, layer: nn.Module, own: Sequence[nn.Module], aliases: dict[int, list[ParamRef]]
) -> Iterator[tuple[ParamRef, set[int]]]:
    """Yield a wrapper's weights, each with its ranks. A tuner's buffers are constants, and stay."""
    ranks = set(_get_ranks(layer))
    for module in own:
        yield from ((ref, ranks) for ref in traversal.own_parameters("", module))
    originals = {ref.path: ref for ref in traversal.tensor_refs(layer)}
    for ref in (ref for each in _get_copies(wrapper) for ref in traversal.tensor_refs(each)):
        original = originals.get(ref.path)
        placement = original and module_state.get_stage_placement(original.layer, original.name)
        if original and placement:
            # Code between the layers may read it on a further stage. The copy is tied to nothing.
            tied = {rank for each in aliases[id(original.raw)] for rank in _get_ranks(each.layer)}
            yield ref, ranks | (set(placement.ranks) - tied)


def _place(refs: list[ParamRef], ranks: list[int]) -> None:
    """Place a tensor, and keep it the same object, which an optimizer or a tuner may refer to."""
    tensor, dims = refs[0].raw, module_state.get_dims(refs[0].layer)
    assert dims is not None
    pp_shards.place(refs, ranks, dims)
    if refs[0].raw is not tensor:
        tensor.grad, tensor.data = None, refs[0].raw.data
        for ref in refs:
            ref.replace(tensor)


def _guard_copies(wrapper: Any, layer: nn.Module) -> None:
    dims, ranks = module_state.get_dims(layer), _get_ranks(layer)
    for module in _get_copies(wrapper) if dims and dims.rank("pp") not in ranks else ():
        guard = partial(_refuse_call, ranks[0])
        module_state.track(module, module.register_forward_pre_hook(guard, prepend=True))


def _refuse_call(rank: int, module: nn.Module, *_: object) -> NoReturn:
    raise PipelineError(
        f"PEFT's copy of this {type(module).__name__} is on pipeline rank {rank}, and was called "
        f"outside a call of the whole model. {TRAINING_HINT}"
    )
