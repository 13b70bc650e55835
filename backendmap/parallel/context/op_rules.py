"""For each ATen operation, where each dimension of its operands goes in the result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from backendmap._compat import dispatch

# For each dimension of an operand: its index in the result, or None if the operation mixes it.
DimMap = Sequence[int | None]
Operands = Iterator[tuple[torch.Tensor, DimMap]]
Rule = Callable[[dict[str, Any]], Operands]

# Besides those that torch tags as pointwise.
_POINTWISE = """
    __and__ __iand__ __ior__ __or__ __xor__ _prelu_kernel _to_copy bernoulli clone complex copy
    empty_like exponential fill floor_divide full_like hardswish log_sigmoid_forward
    native_dropout normal ones_like polar rand_like randint_like randn_like uniform zero zeros_like
"""
# Besides those that torch tags as reductions: each works along "dim" or "dims" alone.
_ALONG_DIM = """
    _log_softmax _safe_softmax _softmax cumprod cumsum flip gather glu logcumsumexp roll scatter
    scatter_add scatter_reduce sort topk
"""
_MATMULS: dict[str, dict[str, DimMap]] = {
    "mm": {"self": (0, None), "mat2": (None, 1)},
    "addmm": {"mat1": (0, None), "mat2": (None, 1)},
    "bmm": {"self": (0, 1, None), "mat2": (0, None, 2)},
    "baddbmm": {"batch1": (0, 1, None), "batch2": (0, None, 2)},
    "mv": {"self": (0, None), "vec": (None,)},
}


def tensor_operands(arguments: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors among an operation's arguments, including those in lists."""
    values = (v for arg in arguments.values() for v in (arg if isinstance(arg, list) else [arg]))
    return [value for value in values if isinstance(value, torch.Tensor)]


def _align_right(tensor: torch.Tensor, dims: int) -> tuple[torch.Tensor, DimMap]:
    return tensor, range(dims - tensor.dim(), dims)


def _mix_dims(tensor: torch.Tensor, mixed: Sequence[int]) -> tuple[torch.Tensor, DimMap]:
    dims = {dim % tensor.dim() for dim in mixed} if tensor.dim() else ()
    return tensor, [None if dim in dims else dim for dim in range(tensor.dim())]


def _pointwise(arguments: dict[str, Any]) -> Operands:
    tensors = tensor_operands(arguments)
    dims = max(tensor.dim() for tensor in tensors)
    return (_align_right(tensor, dims) for tensor in tensors)


def _along_dim(arguments: dict[str, Any], keepdim: bool = True) -> Operands:
    dims = arguments.get("dim", arguments.get("dims"))
    for tensor in tensor_operands(arguments):
        _, dim_map = _mix_dims(
            tensor, [dims] if isinstance(dims, int) else dims or range(tensor.dim())
        )
        if not arguments.get("keepdim", keepdim):
            dim_map = [p if p is None else p - dim_map[:p].count(None) for p in dim_map]
        yield tensor, dim_map


def _matmul_rule(dim_maps: dict[str, DimMap]) -> Rule:
    def rule(arguments: dict[str, Any]) -> Operands:
        yield from ((arguments[name], dim_map) for name, dim_map in dim_maps.items())
        if "self" not in dim_maps:
            yield _align_right(arguments["self"], len(next(iter(dim_maps.values()))))

    return rule


def _norm(arguments: dict[str, Any]) -> Operands:
    yield _mix_dims(arguments["input"], range(-len(arguments["normalized_shape"]), 0))


def _group_norm(arguments: dict[str, Any]) -> Operands:
    yield _mix_dims(arguments["input"], range(1, arguments["input"].dim()))


def _triangle(arguments: dict[str, Any]) -> Operands:
    yield _mix_dims(arguments["self"], (-2, -1))


def _convolution(arguments: dict[str, Any]) -> Operands:
    def is_single(dim: int) -> bool:
        stride, padding = (
            arguments[key][dim % len(arguments[key])] for key in ("stride", "padding")
        )
        return (arguments["weight"].shape[dim + 2], stride, padding) == (1, 1, 0)

    spatial = range(arguments["input"].dim() - 2)
    yield _mix_dims(arguments["input"], [1, *(dim + 2 for dim in spatial if not is_single(dim))])


def _embedding(table: torch.Tensor, dim: int, index: torch.Tensor) -> Operands:
    after = range(dim + index.dim(), table.dim() - 1 + index.dim())
    yield table, [*range(dim), None, *after]
    yield index, range(dim, dim + index.dim())


def _index(arguments: dict[str, Any]) -> Operands:
    used = [(dim, index) for dim, index in enumerate(arguments["indices"]) if index is not None]
    if len(used) == 1 and used[0][1].dtype not in (torch.bool, torch.uint8):
        yield from _embedding(arguments["self"], *used[0])


def _searchsorted(arguments: dict[str, Any]) -> Operands:
    if isinstance(values := arguments["self"], torch.Tensor):
        yield values, range(values.dim())
        if arguments["sorted_sequence"].dim() > 1:
            yield _mix_dims(arguments["sorted_sequence"], [-1])


def _repeat(arguments: dict[str, Any]) -> Operands:
    # Repeated tokens are like tokens that are flattened with a batch.
    yield _align_right(arguments["self"], len(arguments["repeats"]))


def _cat(arguments: dict[str, Any]) -> Operands:
    return (
        _mix_dims(tensor, [arguments["dim"]]) for tensor in arguments["tensors"] if tensor.numel()
    )


def _stack(arguments: dict[str, Any]) -> Operands:
    for tensor in arguments["tensors"]:
        new = arguments["dim"] % (tensor.dim() + 1)
        yield tensor, [dim + (dim >= new) for dim in range(tensor.dim())]


def _pad(arguments: dict[str, Any]) -> Operands:
    yield _mix_dims(
        arguments["self"], [-1 - at // 2 for at, size in enumerate(arguments["pad"]) if size]
    )


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_POINTWISE.split(), _pointwise),
    **dict.fromkeys(_ALONG_DIM.split(), _along_dim),
    **{name: _matmul_rule(dim_map) for name, dim_map in _MATMULS.items()},
    "native_layer_norm": _norm,
    "_fused_rms_norm": _norm,
    "native_group_norm": _group_norm,
    "tril": _triangle,
    "triu": _triangle,
    "convolution": _convolution,
    "embedding": lambda arguments: _embedding(arguments["weight"], 0, arguments["indices"]),
    "index_select": lambda arguments: _embedding(
        arguments["self"], arguments["dim"] % arguments["self"].dim(), arguments["index"].view(-1)
    ),
    "index": _index,
    "repeat": _repeat,
    "searchsorted": _searchsorted,
    "cat": _cat,
    "stack": _stack,
    "constant_pad_nd": _pad,
}


@cache
def op_name(operation: Any) -> str:
    """Return an operation's name, which is the same for its in-place variant."""
    name = operation.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def get_rule(operation: Any) -> Rule | None:
    """Return an operation's rule, if any. An operand that it does not yield must be unsharded."""
    if operation.namespace != "aten":
        return None
    name = op_name(operation)
    if name in _RULES:
        return _RULES[name]
    if torch.Tag.reduction in operation.tags:
        return partial(_along_dim, keepdim=False)
    names = name, operation.overloadpacket.__name__
    mixes = name in ("equal", "allclose") or (name in ("max", "min") and not _is_binary(operation))
    return _pointwise if any(map(is_pointwise, names)) and not mixes else None


def is_pointwise(name: str) -> bool:
    """Whether ATen has an operation of this name that is pointwise, in some of its overloads."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, each) for each in getattr(packet, "overloads", list)())
    return name in _POINTWISE.split() or any(map(dispatch.is_pointwise, overloads))


def _is_binary(operation: Any) -> bool:
    return any(argument.name == "other" for argument in dispatch.op_schema(operation).arguments)
