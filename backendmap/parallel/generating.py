"""What ``generate`` of transformers must know of a split model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from backendmap.layers import cuts, tree
from backendmap.parallel import calls, hub
from backendmap.runtime.grid import Grid


def install(model: nn.Module, grid: Grid) -> None:
    for _, module in tree.modules(model):
        generate = calls.method(module, "generate")
        if generate is None or not hub.is_model(module):
            continue
        # The config counts all heads, so a static cache must take its shape from the first keys.
        cuts.override(module, grid, "_get_static_cache_init_shape", lambda: None)
        if grid.dp.size > 1:
            synced = update_wrapper(partial(_synced, generate), generate)
            cuts.override(module, grid, "generate", synced)
            cuts.override(module, grid, "_has_unfinished_sequences", partial(_goes_on, grid))


def _synced(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The replicas gather weights together, so one that is done must run on with the others."""
    return generate(*args, **{**kwargs, "synced_gpus": True})


def _goes_on(grid: Grid, is_done: bool, *_: object, **__: object) -> bool:
    # transformers would ask torch.distributed, which BMTrain does not start.
    busy = torch.tensor([int(not is_done)], device=grid.dp.device)
    grid.dp.all_reduce(busy, "max")
    return bool(busy)
