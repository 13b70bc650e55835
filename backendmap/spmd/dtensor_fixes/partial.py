"""When the global view reduces a partial tensor first, because DTensor would mishandle it."""

from __future__ import annotations

import re
from collections.abc import Callable
from numbers import Number
from typing import Any

import torch
from torch.nn import functional

from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.pytree import tree_leaves
from backendmap.layout.placement import Placement, placement_of_grad
from backendmap.spmd import spec
from backendmap.spmd.autograd import redistribute_from_spec

# Their backward pass fails on a partial tensor, as does that of some of torch.nn.functional.
_NORMS = {
    *("norm", "dist", "linalg_norm", "linalg_matrix_norm", "linalg_vector_norm"),
    *("layer_norm", "native_layer_norm"),
}
_ADDS = re.compile(r"(__[ri]?)?(add|sub(tract)?)_*")
_MULTIPLIES = re.compile(r"(__[ri]?)?mul(tiply)?_*")
_DIVIDES = re.compile(r"(__[ri]?)?(true_?|floor_?)?div(ide)?_*")


def is_partial(value: Any) -> bool:
    return is_dtensor(value) and any(p.is_partial() for p in value.placements)


def reduce_partial(value: Any) -> Any:
    """Collective where needed. Reduce a partial DTensor; return anything else as it is."""
    if not is_dtensor(value):
        return value
    tensor = spec.normalize_placements(value)
    if not is_partial(tensor):
        return tensor
    totals = placement_of_grad(Placement.from_torch(tensor.placements))
    return redistribute_from_spec(tensor, value.device_mesh, totals, may_alias=False)


def needs_reduction(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the partial tensors among the operands must be reduced before the call."""
    name = getattr(func, "__name__", "")
    operands = [*args, *(value for key, value in kwargs.items() if key != "alpha")]
    tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor)]
    partials = list(filter(is_partial, tensors))
    if not partials:
        return False
    if name in _NORMS or (getattr(functional, name, None) is func and name != "linear"):
        return True
    if len(tensors) > 1 and not all(map(_is_inexact, partials)):
        # DTensor would make the other operand partial by dividing it, and so make it a float.
        return True
    # DTensor caches one plan for a number and for a scalar replica. If that plan moves an
    # operand, it is not carried out for the number, which each rank then adds to its partial sum.
    if _ADDS.fullmatch(name) or (_DIVIDES.fullmatch(name) and not _scales(name, args, kwargs)):
        return any(map(_is_scalar, operands))
    return False


def has_rounded_terms(result: Any, args: Any) -> bool:
    """Whether each term of a partial sum was cast to an integer by itself, as torch 2.11 does."""
    source: Any = args[0] if args else None
    if not (is_partial(result) and is_partial(source)) or result.dtype == source.dtype:
        return False
    return result.dtype == torch.bool or (_is_inexact(source) and not _is_inexact(result))


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_linear_inplace(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this in-place operation can be applied to each rank's partial sum."""
    name = getattr(func, "__name__", "")
    linear = name in ("zero_", "neg_") or _ADDS.fullmatch(name) or _scales(name, args, kwargs)
    return bool(linear) and not needs_reduction(func, args, kwargs)


def _is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.ndim and not is_partial(value)
    return isinstance(value, Number)


def _scales(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call multiplies or divides a partial tensor by something that is not one."""
    exact = "floor" not in name and not kwargs.get("rounding_mode") and not name.startswith("__r")
    scaling = _MULTIPLIES.fullmatch(name) or (_DIVIDES.fullmatch(name) and exact)
    return bool(scaling) and [is_partial(operand) for operand in args] == [True, False]
