"""Having transformers make a ``LazyMask`` for each mask while a context-parallel model runs."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from backendmap.parallel.context import tensor
from backendmap.parallel.context.attention.masks import LazyMask

_ROWS_AT_ONCE = 1024


class MaskOptions(NamedTuple):
    """How to make the masks of one call.

    Attributes:
        eager_configs: the configs whose attention was "eager" before it was switched.
        shortest_sharded: the length from which a sequence is sharded; infinite if none is.
    """

    eager_configs: list[Any]
    shortest_sharded: float


# For each thread that is running a context-parallel model.
_options: dict[int, MaskOptions] = {}
_lock = threading.Lock()


def start_lazy_masks(options: MaskOptions) -> None:
    """Have transformers make lazy masks on this thread, until ``stop_lazy_masks``.

    Models of transformers compare their attention's name with "sdpa", so a name of our own would
    change their paths. The mask function of that name is wrapped instead, and only for the call.
    """
    with _lock:
        table = _mask_functions()
        if getattr(table["sdpa"], "func", None) is not _lazy_sdpa_mask:
            table["sdpa"] = partial(_lazy_sdpa_mask, table["sdpa"])
        _options[threading.get_ident()] = options


def stop_lazy_masks() -> None:
    """Stop lazy masks on this thread. The last thread restores transformers' mask function."""
    with _lock:
        if _options.pop(threading.get_ident(), None) is None or _options:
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
    options = _options.get(threading.get_ident())
    if options is None or args:
        return dense(*args, **kwargs)
    is_eager = any(kwargs.get("config") is config for config in options.eager_configs)
    is_sharded = kwargs["q_length"] >= options.shortest_sharded
    if not (is_sharded or is_eager):
        return dense(**kwargs)
    for length in ("q_length", "kv_length"):
        kwargs[length] = int(kwargs[length])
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
    mask = LazyMask.create(shape, torch.device(kwargs.get("device", "cpu")), window)
    if not (is_eager and kwargs.get("attention_mask") is not None and _has_hidden_row(mask)):
        return mask
    # Under eager attention's own mask, such a row averages all values, and left padding has one.
    additive = sys.modules["transformers.masking_utils"].eager_mask(**kwargs)
    # torch's fused kernel gets that row's gradient wrong, and passes over a mask that needs one.
    return additive.requires_grad_(torch.is_grad_enabled() and not is_sharded)


def _has_hidden_row(mask: LazyMask) -> bool:
    rows, columns = map(range, mask.shape[2:])
    chunks = (rows[start : start + _ROWS_AT_ONCE] for start in rows[::_ROWS_AT_ONCE])
    return not all(mask.window(chunk, columns).any(-1).all() for chunk in chunks)


def _all_visible(batch: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return batch >= 0
