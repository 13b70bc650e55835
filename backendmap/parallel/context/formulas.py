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


class _Running(threading.local):
    totals: dict[int, int] | None = None


_running = _Running()


def begin(totals: dict[int, int]) -> None:
    """``totals`` has the whole length for each local one, if the model's own inputs are split."""
    table = sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS
    if getattr(table["sdpa"], "func", None) is not _mask:
        table["sdpa"] = partial(_mask, table["sdpa"])
    _running.totals = totals


def end() -> None:
    _running.totals = None


def _mask(dense: Callable[..., Any], /, *args: Any, **given: Any) -> torch.Tensor | None:
    if _running.totals is None or args:
        return dense(*args, **given)
    for length in ("q_length", "kv_length"):
        given[length] = _running.totals.get(given[length], given[length])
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
