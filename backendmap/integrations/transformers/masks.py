"""Having transformers make a ``LazyMask`` for each mask while a context-parallel model runs."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from backendmap.parallel.context import tensor
from backendmap.parallel.context.attention.masks import HiddenRows, LazyMask, Uniformity

_ROWS_AT_ONCE = 1024
_WRAPPED = "sdpa", "eager"


class MaskOptions(NamedTuple):
    """How to make the masks of one call.

    Attributes:
        eager_configs: the configs whose attention is "eager", or was before it was switched.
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
    change their paths. Its own mask functions are wrapped instead, and only for the call.
    """
    with _lock:
        table = _mask_functions()
        for name in _WRAPPED:
            if getattr(table[name], "func", None) is not _make_mask:
                table[name] = partial(_make_mask, name, table[name])
        _options[threading.get_ident()] = options


def stop_lazy_masks() -> None:
    """Stop lazy masks on this thread. The last thread restores transformers' mask functions."""
    with _lock:
        if _options.pop(threading.get_ident(), None) is None or _options:
            return
        table = _mask_functions()
        for name in _WRAPPED:
            if getattr(table[name], "func", None) is _make_mask:
                _, original = table[name].args
                # Deleting uncovers the class's own entry, which another override may have hidden.
                del table[name]
                if table[name] is not original:
                    table[name] = original


def _mask_functions() -> Any:
    return sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS


def _make_mask(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    options, utils = _options.get(threading.get_ident()), sys.modules["transformers.masking_utils"]
    if options is None or args:
        return original(*args, **kwargs)
    is_eager = any(kwargs.get("config") is config for config in options.eager_configs)
    is_sharded = kwargs["q_length"] >= options.shortest_sharded
    dtype = kwargs.get("dtype", torch.float32)
    if name == "eager":
        is_lazy = is_sharded and original is utils.eager_mask
        return (
            _lazy_eager_mask(utils.sdpa_mask, kwargs, dtype, is_eager)
            if is_lazy
            else original(**kwargs)
        )
    mask = _lazy_mask(original, kwargs) if is_sharded or is_eager else original(**kwargs)
    if mask is None or not is_eager or kwargs.get("attention_mask") is None:
        return mask
    # Under eager attention's own mask, a hidden row averages all values, and left padding has one.
    if (hidden_rows := _find_hidden_rows(mask, dtype)) is None:
        return mask
    additive = _as_additive(mask, dtype, hidden_rows)
    # torch's fused kernel gets that row's gradient wrong, and passes over a mask that needs one.
    return (
        additive if is_sharded else additive.materialize().requires_grad_(torch.is_grad_enabled())
    )


def _lazy_eager_mask(
    dense: Callable[..., Any], kwargs: dict[str, Any], dtype: torch.dtype, averages_hidden: bool
) -> LazyMask | None:
    """Return eager attention's additive mask. Under flex attention a hidden row gives zeros."""
    never_skipped = {"allow_is_causal_skip": False}
    mask = _lazy_mask(dense, never_skipped | kwargs)
    if mask is None:  # There is no padding, and "sdpa" would have done without a mask.
        mask = _lazy_mask(dense, kwargs | never_skipped | {"attention_mask": None})
        return None if mask is None else _as_additive(mask, dtype, is_causal=True)
    may_hide = averages_hidden and kwargs.get("attention_mask") is not None
    return _as_additive(mask, dtype, _find_hidden_rows(mask, dtype) if may_hide else None)


def _as_additive(
    mask: LazyMask,
    dtype: torch.dtype,
    hidden_rows: HiddenRows | None = None,
    is_causal: bool = False,
) -> LazyMask:
    additive = LazyMask.create(mask.shape, mask.device, mask.window, mask.uniformity, dtype)
    additive.hidden_rows, additive.is_causal = hidden_rows, is_causal
    return additive


def _lazy_mask(dense: Callable[..., Any], given: dict[str, Any]) -> LazyMask | None:
    """Return the boolean mask that ``dense`` makes; None where that does without one."""
    kwargs = dict(given)
    for length in ("q_length", "kv_length"):
        kwargs[length] = int(kwargs[length])
    on_host: dict[str, Any] = kwargs | {"device": "cpu", "use_vmap": False, "attention_mask": None}
    for offset in ("q_offset", "kv_offset"):
        on_host[offset] = int(kwargs.get(offset, 0))
    needs_mask = dense(**on_host | {"mask_function": _all_visible}) is not None
    if (padding := kwargs.get("attention_mask")) is not None:
        # A copy, because the backward pass reads it again.
        padding = kwargs["attention_mask"] = tensor.full_tensor(padding).clone()
        # Wait for the device only where transformers would, to see whether there is padding.
        if padding.is_cpu or not needs_mask:
            on_host["attention_mask"], padding = padding.cpu(), None
            needs_mask = dense(**on_host | {"mask_function": _all_visible}) is not None
    if not needs_mask:
        return None
    kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    def window(rows: range, columns: range) -> torch.Tensor:
        bounds = {"q_length": len(rows), "kv_length": len(columns)}
        for offset, positions in (("q_offset", rows), ("kv_offset", columns)):
            bounds[offset] = on_host[offset] + positions.start
        return dense(**kwargs | bounds)

    shape = kwargs["batch_size"], 1, kwargs["q_length"], kwargs["kv_length"]
    uniformity = _band_uniformity(dense, on_host, may_be_padded=padding is not None)
    return LazyMask.create(shape, torch.device(kwargs.get("device", "cpu")), window, uniformity)


def _band_uniformity(
    dense: Callable[..., Any], on_host: dict[str, Any], *, may_be_padded: bool = False
) -> Uniformity | None:
    """Return what classifies the windows of a padded band, such as a causal or a sliding mask.

    Args:
        may_be_padded: whether there is a padding mask that ``on_host`` lacks.
    """
    if not _is_band(on_host.get("mask_function")):
        return None
    queries, keys = on_host["q_length"], on_host["kv_length"]
    one_row = on_host | {"q_length": 1, "allow_is_causal_skip": False}
    one_row["allow_is_bidirectional_skip"] = False
    is_real = dense(**one_row | {"mask_function": _all_visible})[:, 0, 0]
    # The last query's row, continued to the right, crosses every diagonal.
    last_row = {"q_offset": on_host["q_offset"] + queries - 1, "kv_length": keys + queries - 1}
    diagonals = dense(**one_row | last_row | {"attention_mask": None})[0, 0, 0]

    def uniformity(rows: range, columns: range) -> bool | None:
        crossed = diagonals[
            queries - rows.stop + columns.start : queries - rows.start + columns[-1]
        ]
        real = is_real[:, columns.start : columns.stop]
        if crossed.all() and real.all() and not may_be_padded:
            return True
        return None if crossed.any() and real.any() else False

    return uniformity


def _is_band(function: Any) -> bool:
    """Whether a mask function is one of transformers' that depend on the distance alone."""
    utils, code = sys.modules["transformers.masking_utils"], getattr(function, "__code__", None)
    if code is utils.and_masks().__code__:
        return all(map(_is_band, inspect.getclosurevars(function).nonlocals["mask_functions"]))
    bands = (
        utils.causal_mask_function,
        utils.bidirectional_mask_function,
        utils.sliding_window_overlay(1),
        utils.sliding_window_bidirectional_overlay(1),
    )
    return any(code is band.__code__ for band in bands)


def _find_hidden_rows(mask: LazyMask, dtype: torch.dtype) -> HiddenRows | None:
    rows, columns = map(range, mask.shape[2:])
    chunks = (rows[start : start + _ROWS_AT_ONCE] for start in rows[::_ROWS_AT_ONCE])
    sees_key = torch.cat([mask.window(chunk, columns).any(3, True) for chunk in chunks], 2)
    zero = sees_key.new_zeros((), dtype=dtype)
    return HiddenRows.find(zero.where(sees_key, torch.finfo(dtype).min))


def _all_visible(batch: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return batch >= 0
