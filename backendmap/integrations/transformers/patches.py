"""Patches of ``generate``, ``save_pretrained``, resizing and tying for a parallelized model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NoReturn

import torch
from torch import nn

from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed import exec_order
from backendmap.distributed.consensus import all_reduce_max, collective_check
from backendmap.distributed.device_mesh import control_group, world_control_group
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import Group
from backendmap.distributed.state import get_runtime
from backendmap.integrations.transformers.models import is_transformers_model
from backendmap.integrations.transformers.pretrained_saving import save_pretrained
from backendmap.model import module_state, signature, traversal
from backendmap.model.module_state import get_partition, get_stage_placement

# With these, replicas make different numbers of calls, or use what their idle steps give.
_UNSYNCABLE_OPTIONS = (
    "assistant_model",
    "assistant_early_exit",
    "prompt_lookup_num_tokens",
    "use_mtp",
    "prefill_chunk_size",
)
_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


def patch_methods(model: nn.Module, dims: ParallelDims) -> None:
    """Patch each model of transformers in ``model``, until ``parallelize`` is undone."""
    patch_saving(model, module_state.PARALLELIZE)
    is_sharded = dims.size("pp", "dp", "tp") * dims.size("ep") > 1 or dims.backend != NATIVE_BACKEND
    for _, module in traversal.named_modules(model):
        if not is_transformers_model(module):
            continue
        if is_sharded:
            if hasattr(module, "load_adapter"):
                module_state.wrap_method(module, "load_adapter", partial(_load_adapter, dims))
            module_state.patch_attr(module, "resize_token_embeddings", _refuse_resize)
        if dims.size("pp") > 1:
            module_state.patch_attr(module, "tie_weights", partial(_tie_weights, module))
        generate = signature.get_method(module, "generate")
        if generate is None:
            continue
        # The config counts all heads, so a static cache must take its shape from its keys.
        module_state.patch_attr(module, "_get_static_cache_init_shape", lambda: None)
        if hasattr(module, "_prefill"):
            module_state.wrap_method(module, "_prefill", _prefill_uncompiled)
        if dims.size("cp", "tp") > 1 and hasattr(module, "_get_stopping_criteria"):
            module_state.wrap_method(module, "_get_stopping_criteria", partial(_share_clock, dims))
        # A replica that is done must run on if its experts serve the others.
        serves_others = dims.size("cp", "tp") % dims.size("ep") > 0
        if dims.size("dp") > 1 and get_runtime(dims.backend)._has_units and not serves_others:
            module_state.wrap_method(module, "generate", _unsynced_generate)
        elif dims.size("dp") > 1:
            module_state.patch_attr(
                module, "_has_unfinished_sequences", partial(_has_unfinished_sequences, dims)
            )
            synced = update_wrapper(partial(_synced_generate, module, generate, dims), generate)
            module_state.patch_attr(module, "generate", synced)


def patch_saving(model: nn.Module, owner: str) -> None:
    """Make ``save_pretrained`` collective, until the owner's changes are undone."""
    for _, module in traversal.named_modules(model):
        if is_transformers_model(module):
            module_state.patch_attr(
                module, "save_pretrained", partial(save_pretrained, module), owner
            )


def _prefill_uncompiled(
    prefill: Callable[..., Any],
    /,
    input_ids: torch.Tensor,
    generation_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A static cache that is allocated within a CUDA graph is overwritten by the next chunk."""
    with module_state.replaced_attrs(generation_config, {"disable_compile": True}):
        return prefill(input_ids, generation_config, *args, **kwargs)


def _share_clock(dims: ParallelDims, method: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    """Return the stopping criteria, with one verdict on ``max_time`` for a replica's ranks."""
    criteria = method(*args, **kw)
    group = control_group(dims.group("cp", "tp"), dims.ranks("cp", "tp"))
    return type(criteria)(
        _SharedTimeLimit(each, group) if hasattr(each, "max_time") else each for each in criteria
    )


@dataclass(frozen=True)
class _SharedTimeLimit:
    criterion: Callable[..., torch.Tensor]
    group: Group

    def __call__(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        # transformers' own criterion reads only the clock, and answers on the device of the ids.
        is_clock = type(self.criterion).__name__ == "MaxTimeCriteria"
        is_done = self.criterion(torch.empty(1, 0) if is_clock else input_ids, *args, **kwargs)
        is_late = all_reduce_max([self.group], [bool(is_done.any())])[0]
        return input_ids.new_full(input_ids.shape[:1], is_late, dtype=torch.bool)


def _unsynced_generate(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A replica that is done joins the others' gathers, and needs no idle steps."""
    return generate(*args, **{**kwargs, "synced_gpus": False})


def _synced_generate(
    model: nn.Module, generate: Callable[..., Any], dims: ParallelDims, /, *args: Any, **kwargs: Any
) -> Any:
    """Collective: replicas gather weights together, so one that has finished must run on."""
    axis = "ep" if dims.size("ep") > 1 else "dp"
    with collective_check([dims.group("dp", "cp")], "generate()", ""):
        configs = getattr(model, "generation_config", None), kwargs.get("generation_config"), *args
        for name in (*_UNSYNCABLE_OPTIONS, *_CACHES):
            values = [kwargs[name]] if name in kwargs else [getattr(c, name, None) for c in configs]
            if any(value is not None and value is not False for value in values):
                raise ValueError(
                    f"generate() cannot take {name} with {axis}={dims.size(axis)}, where a replica "
                    "that is done runs on with the others. Leave it out, or parallelize with "
                    f"{axis}=1."
                )
    result = generate(*args, **{**kwargs, "synced_gpus": True})
    if isinstance(result, dict):
        # The idle steps have written to the cache.
        return type(result)(**{key: value for key, value in result.items() if key not in _CACHES})
    return result


def _has_unfinished_sequences(dims: ParallelDims, is_done: bool, *_: object, **__: object) -> bool:
    """Collective: whether any replica has tokens left to generate."""
    if dims.size("ep") > 1:  # Another replica may need this one's shards to finish its step.
        exec_order.join_others(world_control_group())
    # transformers would ask torch.distributed, which BMTrain does not start.
    group = dims.group("dp", "cp")
    busy = torch.full((1,), int(not is_done), device=group.device)
    group.all_reduce(busy, "max")
    return bool(busy)


def _load_adapter(
    dims: ParallelDims, load: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if dims.size("pp") > 1:
        raise NotImplementedError(
            "transformers' load_adapter() cannot load into a pipeline, whose ranks each hold a "
            "part of the adapter. Use PeftModel.from_pretrained() or backendmap.adapters.load(), "
            "or load it before parallelize()."
        )
    try:
        return load(*args, **kwargs)
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        raise NotImplementedError(
            "The adapter's file has tensors of other shapes than this rank's, which the report "
            "above lists. If they are the base model's, such as embeddings or biases, load it with "
            "PeftModel.from_pretrained(), or before parallelize()."
        ) from error


def _tie_weights(model: Any, /, *_: object, **__: object) -> None:
    """Tie a pipeline's weights again, as after ``to_empty``. transformers would resize a bias."""
    names = model.get_expanded_tied_weights_keys(all_submodels=True)
    pairs = [[traversal.get_ref(model, name) for name in pair] for pair in names.items()]
    for target, source in pairs:
        one, other = (
            (get_stage_placement(ref.layer, ref.name), get_partition(ref.layer, ref.name))
            for ref in (target, source)
        )
        if one != other:
            raise NotImplementedError(
                f"{target.path} cannot be tied to {source.path} now, because other ranks hold it. "
                "Tie the weights before parallelize()."
            )
    for target, source in pairs:
        target.replace(source.raw)


def _refuse_resize(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "Each rank holds only a shard of this model. Resize its embeddings before parallelize()."
    )
