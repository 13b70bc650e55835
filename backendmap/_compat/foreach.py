"""Runs the elementwise ``foreach`` and ``fused`` operators on DTensors' local tensors.

An optimizer passes all its parameters in one list. DTensor refuses a list that also has plain
tensors, such as an adapter's, and has no rule for some of these operators.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from backendmap._compat.dtensor import dtensor_spec, is_dtensor, local_tensor, make_dtensor_spec

_FOREACH = (
    *("abs", "add", "addcdiv", "addcmul", "copy", "div", "lerp", "maximum", "mul", "neg"),
    *("pow", "reciprocal", "sign", "sqrt", "sub", "zero"),
)
_FUSED = ("adagrad", "adam", "adamw", "sgd")


def allow_mixed_lists(tensors: Iterable[torch.Tensor]) -> None:
    """If one of the tensors is a DTensor, let any list mix DTensors and plain tensors from now."""
    if any(map(is_dtensor, tensors)):
        _register()


def allow_masked_fill(tensors: Iterable[torch.Tensor]) -> None:
    """If one of the tensors is a DTensor, let ``x[mask] = value`` work on its shards from now."""
    if any(map(is_dtensor, tensors)):
        _handlers().setdefault(torch.ops.aten.index_put_.default, _put_under_mask)


def _handlers() -> dict[Any, Any]:
    from torch.distributed.tensor import DTensor

    # Without this table, torch's own error for a mixed list stands.
    return getattr(getattr(DTensor, "_op_dispatcher", None), "_custom_op_handlers", {})


@cache
def _register() -> None:
    names = [f"_foreach_{name}{suffix}" for name in _FOREACH for suffix in ("", "_")]
    for name in (*names, *(f"_fused_{name}_" for name in _FUSED)):
        packet = getattr(torch.ops.aten, name, None)
        for overload in packet.overloads() if packet else ():
            if not overload.endswith("out"):
                _handlers().setdefault(getattr(packet, overload), _run)


def _run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    lists = [arg for arg in args if isinstance(arg, list | tuple) and arg]
    rows = list(zip(*lists, strict=False))
    has_other = any(map(is_dtensor, (*args, *kwargs.values())))
    if has_other or len(set(map(len, lists))) != 1 or not all(map(_is_local, rows)):
        return _run_by_torchs_rule(op, args, kwargs)
    results = op(*map(_unwrap, args), **kwargs)
    return results and [_wrap(result, row[0]) for result, row in zip(results, rows, strict=True)]


def _put_under_mask(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    target, (mask, *others), value, *rest = args
    is_fill = is_dtensor(mask) and mask.dtype == torch.bool and not (others or value.ndim)
    if not is_fill or is_dtensor(value) or not _is_local((target, mask)):
        return _run_by_torchs_rule(op, args, kwargs)
    op(local_tensor(target), [local_tensor(mask)], value, *rest, **kwargs)
    return target


def _run_by_torchs_rule(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handler = _handlers().pop(op, None)  # None if another thread is here too.
    try:
        return op(*args, **kwargs)
    finally:
        if handler is not None:
            _handlers()[op] = handler


def _is_local(row: tuple[Any, ...]) -> bool:
    """Whether the operands at one index of the lists are all plain, or all sharded alike."""
    if not any(map(is_dtensor, row)):
        return True
    first, *others = map(dtensor_spec, filter(is_dtensor, row))
    return (
        is_dtensor(row[0])
        and not any(placement.is_partial() for placement in first.placements)
        and all(
            (spec.mesh, spec.placements, spec.shape) == (first.mesh, first.placements, first.shape)
            for spec in others
        )
        and all(is_dtensor(each) or not getattr(each, "ndim", 0) for each in row)
    )


def _unwrap(arg: Any) -> Any:
    if not isinstance(arg, list | tuple):
        return arg
    return [local_tensor(each) if is_dtensor(each) else each for each in arg]


def _wrap(local: torch.Tensor, like: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    if not is_dtensor(like):
        return local
    spec = dtensor_spec(like)
    if local.dtype != spec.tensor_meta.dtype:
        spec = make_dtensor_spec(spec.mesh, spec.placements, spec.shape, spec.stride, local.dtype)
    return DTensor(local, spec, requires_grad=False)
