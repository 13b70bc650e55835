"""What ``generate`` of transformers must know of a split model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from backendmap.core.pretrained import is_transformers_model
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import cuts, traversal
from backendmap.parallel import signature

# With these, replicas make different numbers of calls, or use what their idle steps give.
_UNEVEN = (
    "assistant_model",
    "assistant_early_exit",
    "prompt_lookup_num_tokens",
    "use_mtp",
    "prefill_chunk_size",
)
_CACHES = ("cache", "past_key_values", "state", "mems", "past_buckets_states")


def patch_generation(model: nn.Module, grid: ParallelDims) -> None:
    for _, module in traversal.named_modules(model):
        generate = signature.get_method(module, "generate")
        if generate is None:
            continue
        if is_transformers_model(module):
            # The config counts all heads, so a static cache must take its shape from its keys.
            cuts.override(module, grid, "_get_static_cache_init_shape", lambda: None)
        if is_transformers_model(module) and grid.replicas > 1:
            cuts.override(module, grid, "_has_unfinished_sequences", partial(_goes_on, grid))
            generate = update_wrapper(partial(_synced, module, generate, grid), generate)
        # Also if it is unchanged: a backend may wrap it, and that too is to be taken back.
        cuts.override(module, grid, "generate", generate)


def _synced(
    model: nn.Module, generate: Callable[..., Any], grid: ParallelDims, /, *args: Any, **kwargs: Any
) -> Any:
    """Collective: replicas gather weights together, so one that is done must run on."""
    with collective_check([grid.dp], "generate()", ""):
        configs = getattr(model, "generation_config", None), kwargs.get("generation_config"), *args
        for name in (*_UNEVEN, *_CACHES):
            values = [kwargs[name]] if name in kwargs else [getattr(c, name, None) for c in configs]
            if any(value is not None and value is not False for value in values):
                raise ValueError(
                    f"generate() cannot take {name} with dp={grid.replicas}, where a replica that "
                    "is done runs on with the others. Leave it out, or parallelize with dp=1."
                )
    result = generate(*args, **{**kwargs, "synced_gpus": True})
    if isinstance(result, dict):
        # The idle steps have written to the cache.
        return type(result)(**{key: value for key, value in result.items() if key not in _CACHES})
    return result


def _goes_on(grid: ParallelDims, is_done: bool, *_: object, **__: object) -> bool:
    """Collective: whether any replica has tokens left to generate."""
    # transformers would ask torch.distributed, which BMTrain does not start.
    busy = torch.tensor([int(not is_done)], device=grid.dp.device)
    grid.dp.all_reduce(busy, "max")
    return bool(busy)
