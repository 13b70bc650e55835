"""Changes in place, in the global view. torch's DTensor loses some, and misplaces others."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.nn import functional

from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.pytree import tree_leaves, tree_map
from backendmap.layout.errors import LayoutError
from backendmap.layout.placement import Placement
from backendmap.spmd.autograd import redistribute_from_spec
from backendmap.spmd.dtensor_fixes import fallback, partial
from backendmap.spmd.dtensor_fixes.fallback import Function

_OPERATORS = {
    *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")),
    *(f"__i{name}__" for name in ("and", "or", "xor", "lshift", "rshift", "div", "matmul")),
}
_RESHAPES = {
    *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_"),
    *("swapaxes_", "swapdims_", "t_", "transpose_"),
}
# What a function updates on the side, and the option that makes it do so.
_UPDATES: dict[Function, tuple[str, tuple[str, ...]]] = {
    functional.batch_norm: ("training", ("running_mean", "running_var")),
    functional.instance_norm: ("use_input_stats", ("running_mean", "running_var")),
    functional.embedding: ("max_norm", ("weight",)),
    functional.embedding_bag: ("max_norm", ("weight",)),
}


def inplace_target(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return what the call changes in place, or None."""
    name = getattr(func, "__name__", "")
    if "dropout" in name and not (kwargs.get("training", True) and kwargs.get("p", 1)):
        return None
    if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
        raise LayoutError(
            "In the global view, assigning to .data would leave a distributed tensor as it is. "
            "Use x.data.copy_(value)."
        )
    in_place = name in _OPERATORS or (name.endswith("_") and not name.endswith("__"))
    in_place = (in_place and name not in ("requires_grad_", "detach_")) or name == "__setitem__"
    return args[0] if args and (in_place or kwargs.get("inplace")) else kwargs.get("out")


def updated_operands(func: Function, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the operands that the call changes besides computing its result."""
    if func not in _UPDATES:
        return []
    switch, names = _UPDATES[func]
    given = inspect.signature(func).bind(*args, **kwargs).arguments
    return [given[name] for name in names if given.get(switch) and given.get(name) is not None]


def run_updating_op(
    func: Function, args: Any, kwargs: dict[str, Any], updated: list[torch.Tensor]
) -> Any:
    """Collective. Call ``func``, and update its operands: DTensor would update only copies."""

    def on_each_rank(*full_args: Any, **options: Any) -> tuple[Any, list[torch.Tensor]]:
        return func(*full_args, **options), updated_operands(func, full_args, options)

    on_each_rank.__name__ = func.__name__
    result, new_values = fallback.run_replicated(on_each_rank, args, kwargs)
    with torch.no_grad():
        for target, value in zip(updated, new_values, strict=True):
            _store(target.data, value)
    return result


def run_inplace_op(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Collective where needed. Make a call that changes torch's DTensors in place."""
    name = func.__name__
    if (out := kwargs.get("out")) is not None:
        # Its dtype may be the one to compute in, so the call cannot be made without it.
        result = fallback.run_replicated(func, args, kwargs)
        for target, value in zip(tree_leaves(out), tree_leaves(result), strict=True):
            _store(target, value)
        return out
    if name in _RESHAPES:
        raise LayoutError(
            f"In the global view, {name} cannot change a distributed tensor's shape in place. "
            "Make a new tensor, as in x = x.squeeze()."
        )
    target = args[0]
    if not is_dtensor(target):
        return func(*args, **kwargs)
    if _is_safe(func, args, kwargs):
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not fallback.lacks_sharding_rule(error):
                raise
    initializes = getattr(func, "__module__", None) == "torch.nn.init"
    with torch.set_grad_enabled(torch.is_grad_enabled() and not initializes):
        _store(target, _compute_out_of_place(func, args, kwargs))
    return None if name == "__setitem__" else target


def _is_safe(func: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether DTensor itself makes this change rightly."""
    if partial.is_partial(args[0]):
        return partial.is_linear_inplace(func, args, kwargs)
    if func.__name__ == "fill_":
        return not any(isinstance(value, torch.Tensor) for value in (*args[1:], *kwargs.values()))
    return func.__name__ in ("add_", "sub_", "mul_", "div_", "copy_", "zero_")


def _compute_out_of_place(func: Function, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """Return the new value of the first argument, which itself stays as it is."""
    target, name = args[0], func.__name__
    # Autograd may keep the operands, so none of them can be the tensor that is then written.
    copy = partial.reduce_partial(target) if partial.is_partial(target) else target.clone()
    args, kwargs = tree_map(lambda leaf: copy if leaf is target else leaf, (args, kwargs))
    if kwargs.get("inplace"):
        return fallback.call_op(func, args, {**kwargs, "inplace": False})
    out_of_place = f"__{name[3:]}" if name in _OPERATORS else name.removesuffix("_")
    # Autograd passes a gradient through the logical operations only if they are in place.
    alike = hasattr(torch.Tensor, out_of_place) and not (
        target.requires_grad and "logical_" in name
    )
    if alike and not fallback.needs_replicated(out_of_place, args, kwargs):
        return fallback.call_op(getattr(torch.Tensor, out_of_place), args, kwargs)

    def change(full: torch.Tensor, *rest: Any, **options: Any) -> torch.Tensor:
        func(full, *rest, **options)
        return full

    change.__name__ = name
    return fallback.run_replicated(change, args, kwargs)


def _store(target: Any, value: Any) -> None:
    if value.shape != target.shape or not torch.can_cast(value.dtype, target.dtype):
        raise LayoutError(
            f"A {value.dtype} result of shape {tuple(value.shape)} cannot be written into a "
            f"{target.dtype} tensor of shape {tuple(target.shape)}. Keep it as a new tensor."
        )
    if value.placements != target.placements:
        # copy_ refuses some redistributions, and makes a partial tensor by an inexact division.
        value = partial.reduce_partial(value).to(target.dtype)
        value = redistribute_from_spec(
            value, target.device_mesh, Placement.from_torch(target.placements)
        )
    target.copy_(value)
