"""Where each of torch's operations puts the tokens of its operands, or that it mixes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from backendmap._compat.dispatch import op_schema

# For each dimension of an operand: its place in the result, or None if the operation mixes it.
Places = Sequence[int | None]
Operands = Iterator[tuple[torch.Tensor, Places]]
Rule = Callable[[dict[str, Any]], Operands]

# Besides those that torch tags as pointwise.
_POINTWISE = """
    __and__ __iand__ __ior__ __or__ __xor__ _prelu_kernel _to_copy bernoulli clone complex copy
    empty_like exponential fill floor_divide full_like hardswish log_sigmoid_forward
    native_dropout normal ones_like polar rand_like randint_like randn_like uniform zero zeros_like
"""
# Besides those that torch tags as reductions: each works along "dim" or "dims" alone.
_ALONG = """
    _log_softmax _safe_softmax _softmax cumprod cumsum flip gather glu logcumsumexp roll scatter
    scatter_add scatter_reduce sort topk
"""
_PRODUCTS: dict[str, dict[str, Places]] = {
    "mm": {"self": (0, None), "mat2": (None, 1)},
    "addmm": {"mat1": (0, None), "mat2": (None, 1)},
    "bmm": {"self": (0, 1, None), "mat2": (0, None, 2)},
    "baddbmm": {"batch1": (0, 1, None), "batch2": (0, None, 2)},
    "mv": {"self": (0, None), "vec": (None,)},
}


def tensor_operands(given: dict[str, Any]) -> list[torch.Tensor]:
    values = (v for arg in given.values() for v in (arg if isinstance(arg, list) else [arg]))
    return [value for value in values if isinstance(value, torch.Tensor)]


def _aligned(tensor: torch.Tensor, dims: int) -> tuple[torch.Tensor, Places]:
    return tensor, range(dims - tensor.dim(), dims)


def _but(tensor: torch.Tensor, mixed: Sequence[int]) -> tuple[torch.Tensor, Places]:
    dims = {dim % tensor.dim() for dim in mixed} if tensor.dim() else ()
    return tensor, [None if dim in dims else dim for dim in range(tensor.dim())]


def _pointwise(given: dict[str, Any]) -> Operands:
    tensors = tensor_operands(given)
    dims = max(tensor.dim() for tensor in tensors)
    return (_aligned(tensor, dims) for tensor in tensors)


def _along(given: dict[str, Any], keepdim: bool = True) -> Operands:
    dims = given.get("dim", given.get("dims"))
    for tensor in tensor_operands(given):
        _, places = _but(tensor, [dims] if isinstance(dims, int) else dims or range(tensor.dim()))
        if not given.get("keepdim", keepdim):
            places = [p if p is None else p - places[:p].count(None) for p in places]
        yield tensor, places


def _product(places: dict[str, Places]) -> Rule:
    def rule(given: dict[str, Any]) -> Operands:
        yield from ((given[name], own) for name, own in places.items())
        if "self" not in places:
            yield _aligned(given["self"], len(next(iter(places.values()))))

    return rule


def _norm(given: dict[str, Any]) -> Operands:
    yield _but(given["input"], range(-len(given["normalized_shape"]), 0))


def _group_norm(given: dict[str, Any]) -> Operands:
    yield _but(given["input"], range(1, given["input"].dim()))


def _triangle(given: dict[str, Any]) -> Operands:
    yield _but(given["self"], (-2, -1))


def _convolution(given: dict[str, Any]) -> Operands:
    def is_single(dim: int) -> bool:
        stride, padding = (given[key][dim % len(given[key])] for key in ("stride", "padding"))
        return (given["weight"].shape[dim + 2], stride, padding) == (1, 1, 0)

    spatial = range(given["input"].dim() - 2)
    yield _but(given["input"], [1, *(dim + 2 for dim in spatial if not is_single(dim))])


def _lookup(table: torch.Tensor, dim: int, index: torch.Tensor) -> Operands:
    after = range(dim + index.dim(), table.dim() - 1 + index.dim())
    yield table, [*range(dim), None, *after]
    yield index, range(dim, dim + index.dim())


def _index(given: dict[str, Any]) -> Operands:
    used = [(dim, index) for dim, index in enumerate(given["indices"]) if index is not None]
    if len(used) == 1 and used[0][1].dtype not in (torch.bool, torch.uint8):
        yield from _lookup(given["self"], *used[0])


def _repeat(given: dict[str, Any]) -> Operands:
    # Repeated tokens are like tokens that are merged with a batch.
    yield _aligned(given["self"], len(given["repeats"]))


def _cat(given: dict[str, Any]) -> Operands:
    return (_but(tensor, [given["dim"]]) for tensor in given["tensors"] if tensor.numel())


def _stack(given: dict[str, Any]) -> Operands:
    for tensor in given["tensors"]:
        new = given["dim"] % (tensor.dim() + 1)
        yield tensor, [dim + (dim >= new) for dim in range(tensor.dim())]


def _pad(given: dict[str, Any]) -> Operands:
    yield _but(given["self"], [-1 - at // 2 for at, size in enumerate(given["pad"]) if size])


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_POINTWISE.split(), _pointwise),
    **dict.fromkeys(_ALONG.split(), _along),
    **{name: _product(places) for name, places in _PRODUCTS.items()},
    "native_layer_norm": _norm,
    "_fused_rms_norm": _norm,
    "native_group_norm": _group_norm,
    "tril": _triangle,
    "triu": _triangle,
    "convolution": _convolution,
    "embedding": lambda given: _lookup(given["weight"], 0, given["indices"]),
    "index_select": lambda given: _lookup(
        given["self"], given["dim"] % given["self"].dim(), given["index"].view(-1)
    ),
    "index": _index,
    "repeat": _repeat,
    "cat": _cat,
    "stack": _stack,
    "constant_pad_nd": _pad,
}


def op_name(operation: Any) -> str:
    """Return the name, which is the same for the form that works in place."""
    name = operation.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def get_rule(operation: Any) -> Rule | None:
    """An operand that a rule does not yield must not be split."""
    if operation.namespace != "aten":
        return None
    name = op_name(operation)
    if name in _RULES:
        return _RULES[name]
    if torch.Tag.reduction in operation.tags:
        return partial(_along, keepdim=False)
    # Not every form of a pointwise operation has the tag.
    forms = getattr(torch.ops.aten, name, operation.overloadpacket)
    is_pointwise = any(torch.Tag.pointwise in getattr(forms, f).tags for f in forms.overloads())
    mixes = name in ("equal", "allclose") or (name in ("max", "min") and not _is_binary(operation))
    return _pointwise if is_pointwise and not mixes else None


def _is_binary(operation: Any) -> bool:
    return any(argument.name == "other" for argument in op_schema(operation).arguments)
