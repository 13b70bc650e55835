"""Having transformers make a ``LazyMask`` for each mask while a context-parallel model runs."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from backendmap.parallel.context import tensor
from backendmap.parallel.context.attention.masks import LazyMask

# For each thread that is running a context-parallel model, the full length of each local one.
_global_lengths: dict[int, dict[int, int]] = {}
_lock = threading.Lock()


def start_lazy_masks(global_lengths: dict[int, int]) -> None:
    """Have transformers make lazy masks on this thread, until ``stop_lazy_masks``.

    Models of transformers compare their attention's name with "sdpa", so a name of our own would
    change their paths. The mask function of that name is wrapped instead, and only for the call.

    Args:
        global_lengths: the full length for each local one, if the model's own inputs are sharded.
    """
    with _lock:
        table = _mask_functions()
        if getattr(table["sdpa"], "func", None) is not _lazy_sdpa_mask:
            table["sdpa"] = partial(_lazy_sdpa_mask, table["sdpa"])
        _global_lengths[threading.get_ident()] = global_lengths


def stop_lazy_masks() -> None:
    """Stop lazy masks on this thread. The last thread restores transformers' mask function."""
    with _lock:
        if _global_lengths.pop(threading.get_ident(), None) is None or _global_lengths:
            return
        table = _mask_functions()
        if getattr(table["sdpa"], "func", None) is _lazy_sdpa_mask:
            (original,) = table["sdpa"].args
            # Deleting uncovers the class's own entry, which another override may have hidden.
            del table["sdpa"]
            if table["sdpa"] is not original:
                table["sdpa"] = original


def _mask_functions() -> Any:
    return sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS


def _lazy_sdpa_mask(dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> torch.Tensor | None:
    global_lengths = _global_lengths.get(threading.get_ident())
    if global_lengths is None or args:
        return dense(*args, **kwargs)
    for length in ("q_length", "kv_length"):
        kwargs[length] = global_lengths.get(kwargs[length], kwargs[length])
    if kwargs.get("attention_mask") is not None:
        # A copy, because the backward pass reads it again.
        kwargs["attention_mask"] = tensor.full_tensor(kwargs["attention_mask"]).clone()
    if dense(**kwargs | {"mask_function": _all_visible, "use_vmap": False}) is None:
        return None
    kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    def window(rows: range, columns: range) -> torch.Tensor:
        bounds = {"q_length": len(rows), "kv_length": len(columns)}
        for offset, positions in (("q_offset", rows), ("kv_offset", columns)):
            bounds[offset] = kwargs.get(offset, 0) + positions.start
        return dense(**kwargs | bounds)

    shape = kwargs["batch_size"], 1, kwargs["q_length"], kwargs["kv_length"]
    return LazyMask.create(shape, torch.device(kwargs.get("device", "cpu")), window)


def _all_visible(batch: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return batch >= 0
