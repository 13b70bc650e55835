"""Adding the terms to a call of any class of layer. Pickled models name these hooks.

A linear that ``parallelize`` has split adds them itself, and so needs no further exchange.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap.adapters.layers import BIAS, LORA, get_lora
from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed import autograd
from backendmap.model import adapter_state, module_state
from backendmap.model.adapter_state import FeatureShard
from backendmap.model.description import is_transposed
from backendmap.model.storage import ParamRef


def register_hooks(layer: nn.Module) -> None:
    hooks = adapter_state.ensure_adapter_state(layer).hooks
    if not hooks:
        hooks.append(layer.register_forward_pre_hook(before))
        # First: a later hook may free the weights, and a user's should see the whole output.
        options = {"with_kwargs": True, "prepend": True, "always_call": True}
        hooks.append(layer.register_forward_hook(after, **options))


def adds_its_bias(layer: nn.Module) -> bool:
    return type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)


def before(layer: nn.Module, _: object) -> None:
    # Another class may ignore a bias that it was not made with, or take it for one rank's part.
    has_bias = BIAS in adapter_state.ensure_adapter_state(layer).additions
    if has_bias and not adds_its_bias(layer) and not module_state.is_tp_sharded(layer, "weight"):
        vars(layer)["bias"] = None


def after(layer: nn.Module, args: Any, *rest: Any) -> Any:
    record, lora = adapter_state.ensure_adapter_state(layer), get_lora(layer)
    was_hidden = BIAS in record.additions and vars(layer).pop("bias", ...) is None
    # After an exception, torch passes no keywords.
    if len(rest) < 2 or rest[1] is None:
        return None
    kwargs, result = rest
    is_lookup = lora is not None and lora.is_lookup
    if module_state.is_tp_sharded(layer, "weight") and not is_lookup:
        return None
    due = [each for kind, each in record.additions.items() if kind == LORA or was_hidden]
    if not due:
        return None
    x = args[0] if args else next(iter(kwargs.values()))
    # Some frameworks return the bias apart.
    is_pair = (
        type(result) is tuple and len(result) == 2 and dispatch.backend_of(layer) != NATIVE_BACKEND
    )
    output = result[0] if is_pair else result
    share = _share(layer, x, output, is_lookup)
    for addition in due:
        if share is None:
            term = addition.delta(layer, x, None)
        elif share.is_row:
            term = autograd.reduce_from_tp_region(addition.delta(layer, x, share), share.group)
        else:
            term = addition.delta(layer, autograd.copy_to_tp_region(x, share.group), share)
        output = (output + term).to(output.dtype)
    return (output, result[1]) if is_pair else output


def _share(layer: nn.Module, x: Any, output: Any, is_lookup: bool) -> FeatureShard | None:
    """Return the features of this call, if the layer's own framework has split them."""
    record = adapter_state.ensure_adapter_state(layer)
    rows, columns = record.shape
    if _is_local(x) and _is_local(output):
        if is_lookup and output.shape == (*x.shape, columns):
            return None
        if (
            is_lookup
            and module_state.is_tp_sharded(layer, "weight")
            and output.shape[:-1] == x.shape
        ):
            # Such as T5's bias of each head.
            record.share = record.share or _held(layer, False, 1)
            return record.share
        if not is_lookup and x.shape[:-1] == output.shape[:-1]:
            is_row, is_column = x.shape[-1] != columns, output.shape[-1] != rows
            if not (is_row or is_column):
                return None
            dim = int(is_row != is_transposed(ParamRef("", layer, "weight")))
            share = record.share = record.share or _held(layer, is_row, dim)
            if share is not None and is_row != is_column and is_row == share.is_row:
                return share
    shapes = [tuple(v.shape) if _is_local(v) else type(v).__name__ for v in (x, output)]
    raise NotImplementedError(
        f"An adapter cannot follow this {type(layer).__name__}, which has a weight of "
        f"{record.shape} and turned {shapes[0]} into {shapes[1]}. Its input and output must be "
        "ordinary tensors with the same tokens. Leave it out of the targets, or split the plain "
        "model with parallelize()."
    )


def _is_local(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not hasattr(value, "device_mesh")


def _held(layer: nn.Module, is_row: bool, dim: int) -> FeatureShard | None:
    """Collective: the last axis of a piece splits the features, and the others only store them."""
    piece = ParamRef("", layer, "weight").piece()
    if not piece.axes:
        return None
    *others, group = piece.axes
    with torch.inference_mode(False):
        flags = torch.zeros(piece.shape[dim], dtype=torch.int32, device=group.device)
        for box, _ in piece.parts:
            flags[box.index[dim]] = 1
        for other in others:
            other.all_reduce(flags, "max")
        (features,) = flags.nonzero().T
    first = int(features[0]) if len(features) else 0
    return FeatureShard(group, is_row, partial(_selected, features), first, len(flags))


def _selected(features: torch.Tensor, whole: torch.Tensor, dim: int) -> torch.Tensor:
    return whole.index_select(dim, features)
