"""While a split model runs, transformers makes a formula for it in place of each mask."""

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
_totals: dict[int, dict[int, int]] = {}
_lock = threading.Lock()


def start_lazy_masks(totals: dict[int, int]) -> None:
    """Have transformers make lazy masks on this thread, until ``stop_lazy_masks``.

    Its models compare their attention's name with "sdpa", so a name of our own would change
    their paths. The mask function of that name is wrapped instead, and only for the call.

    Args:
        totals: the full length for each local one, if the model's own inputs are sharded.
    """
    with _lock:
        table = _mask_functions()
        if getattr(table["sdpa"], "func", None) is not _mask:
            table["sdpa"] = partial(_mask, table["sdpa"])
        _totals[threading.get_ident()] = totals


def stop_lazy_masks() -> None:
    with _lock:
        if _totals.pop(threading.get_ident(), None) is None or _totals:
            return
        table = _mask_functions()
        if getattr(table["sdpa"], "func", None) is _mask:
            (original,) = table["sdpa"].args
            # That uncovers the class's own entry, which another override may have hidden.
            del table["sdpa"]
            if table["sdpa"] is not original:
                table["sdpa"] = original


def _mask_functions() -> Any:
    return sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS


def _mask(dense: Callable[..., Any], /, *args: Any, **given: Any) -> torch.Tensor | None:
    totals = _totals.get(threading.get_ident())
    if totals is None or args:
        return dense(*args, **given)
    for length in ("q_length", "kv_length"):
        given[length] = totals.get(given[length], given[length])
    if given.get("attention_mask") is not None:
        # A copy, because the backward pass reads it again.
        given["attention_mask"] = tensor.full_tensor(given["attention_mask"]).clone()
    if dense(**given | {"mask_function": _everywhere, "use_vmap": False}) is None:
        return None
    given |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    def window(rows: range, columns: range) -> torch.Tensor:
        place = {"q_length": len(rows), "kv_length": len(columns)}
        for offset, span in (("q_offset", rows), ("kv_offset", columns)):
            place[offset] = given.get(offset, 0) + span.start
        return dense(**given | place)

    shape = given["batch_size"], 1, given["q_length"], given["kv_length"]
    return LazyMask.of(shape, torch.device(given.get("device", "cpu")), window)


def _everywhere(batch: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return batch >= 0
