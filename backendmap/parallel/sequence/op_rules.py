"""Running an ATen operation on this rank's tokens, if it treats each alone or adds them up.

Context parallelism's rules say where each dimension of an operand goes. A local operand keeps the
number of its dimensions: the last token dimension has this rank's tokens, and the others size 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import prod
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from backendmap._compat.dispatch import op_schema
from backendmap._compat.graph import current_node
from backendmap.parallel.context import op_rules
from backendmap.parallel.context.op_rules import DimMap, Operands, Rule
from backendmap.parallel.sequence import tensor as sharded
from backendmap.parallel.sequence.state import SPState
from backendmap.parallel.sequence.storage import TokenStorage, from_rows, own_tokens

aten = torch.ops.aten
# Besides pointwise operations and reductions. None of them has a size among its arguments.
_TOKENWISE = frozenset(
    [
        "_fused_rms_norm",
        "_log_softmax",
        "_softmax",
        "addmm",
        "cat",
        "constant_pad_nd",
        "cumsum",
        "embedding",
        "flip",
        "gather",
        "glu",
        "mm",
        "native_layer_norm",
        "scatter",
        "scatter_add",
        "sort",
        "stack",
        "topk",
    ]
)
_SOFTMAX_BACKWARDS = ("_softmax_backward_data", "_log_softmax_backward_data")
# Their first result is the input's gradient, and the others are sums over the tokens.
_NORM_BACKWARDS = ("native_layer_norm_backward", "_fused_rms_norm_backward")
_DENSE = (None, torch.preserve_format, torch.contiguous_format)

Arguments = dict[str, Any]


def _softmax_backward(arguments: Arguments) -> Operands:
    for tensor in op_rules.tensor_operands(arguments):
        mixed = arguments["dim"] % max(tensor.dim(), 1)
        yield tensor, [None if dim == mixed else dim for dim in range(tensor.dim())]


def _norm_backward(arguments: Arguments) -> Operands:
    mixed = len(arguments["normalized_shape"])
    for name in arguments.keys() & {"grad_out", "input", "mean", "rstd"}:
        yield arguments[name], [*range(arguments[name].dim() - mixed), *[None] * mixed]


@cache
def get_rule(func: Any) -> Rule | None:
    """Return the rule of an operation that may run on shards."""
    name = op_rules.op_name(func)
    # How many random numbers rrelu draws depends on the values.
    if name == "rrelu" or any(each.is_out for each in op_schema(func).arguments):
        return None
    if name in _SOFTMAX_BACKWARDS or name in _NORM_BACKWARDS:
        return _softmax_backward if name in _SOFTMAX_BACKWARDS else _norm_backward
    is_known = name in _TOKENWISE or torch.Tag.reduction in func.tags or _is_pointwise(func)
    return op_rules.get_rule(func) if is_known else None


@cache
def _is_pointwise(func: Any) -> bool:
    return any(map(op_rules.is_pointwise, (op_rules.op_name(func), func.overloadpacket.__name__)))


@cache
def _signature(func: Any) -> tuple[list[str], Arguments]:
    arguments = op_schema(func).arguments
    defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
    return [each.name for each in arguments], defaults


def _get_rows(tensor: Tensor) -> TokenStorage | None:
    """Return a tensor's storage, unless that has all tokens."""
    is_lazy = isinstance(tensor, sharded.TokenShardedTensor) and tensor._rows.local is not None
    return tensor._rows if is_lazy else None  # type: ignore[attr-defined]


def _count_token_dims(tensor: Tensor) -> int:
    rows = _get_rows(tensor)
    offset = int(tensor.storage_offset())
    return rows.count_token_dims(tensor.shape, tensor.stride(), offset) if rows else 0


def is_accumulating(tensor: Tensor) -> bool:
    """Whether autograd is about to make a sharded tensor the ``.grad`` of an ordinary one."""
    leaf = getattr(current_node(), "variable", tensor)
    return not isinstance(leaf, sharded.TokenShardedTensor)


def run_on_shards(func: Any, args: Any, kwargs: Arguments, caller: FrameType) -> Any:
    """Return the result of an operation, or None if it needs all tokens.

    Collective if it sums over the tokens.
    """
    if (rule := get_rule(func)) is None:
        return None
    names, defaults = _signature(func)
    arguments = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
    tensors = op_rules.tensor_operands(arguments)
    lazy = [(tensor, rows) for tensor in tensors if (rows := _get_rows(tensor))]
    if not lazy or not _can_run(func, arguments, tensors, [rows for _, rows in lazy]):
        return None
    # An operand with fewer tokens, such as the embedding of the positions, is gathered.
    first, rows = max(lazy, key=lambda pair: pair[1].tokens)
    if is_accumulating(first):
        return None
    if (partial := _sum_locally(func, args, kwargs, arguments, first)) is not None:
        return rows.state.complete_sum(partial, caller)
    operands = list(rule(arguments))
    token_shape = _find_token_shape(func, first, operands)
    if token_shape is None or not {id(t) for t, _ in lazy} <= {id(t) for t, _ in operands}:
        return None
    written = args[0] if op_schema(func).is_mutable else None
    if written is not None and written is not first:
        return None
    if written is not None:
        rows.prepare_write()
    local = dict(_localize(func, operands, token_shape, rows.state))
    # Another operand may have been a view of the same storage, and have gathered it.
    if not rows.is_sharded or any(value is None for value in local.values()):
        return None
    rows.state.check_operands(func.overloadpacket, [t for t in tensors if not _get_rows(t)])
    if torch.Tag.nondeterministic_seeded in func.tags:
        results = _draw_for_all_tokens(func, args, kwargs, first, local[id(first)], token_shape)
    else:
        results = _call(func, args, kwargs, lambda tensor: local.get(id(tensor), tensor))
    if written is not None or results is None:
        return None if results is None else written
    return _wrap_results(func, results, token_shape, rows, caller)


def _can_run(
    func: Any, arguments: Arguments, tensors: list[Tensor], storages: list[TokenStorage]
) -> bool:
    state, device = storages[0].state, storages[0].memory.device
    if not state.is_running or any(r.state is not state or not r.is_sharded for r in storages):
        return False
    # Inside a block, another operand or the random numbers may differ between the ranks.
    is_alone = len(tensors) == len(storages) and torch.Tag.nondeterministic_seeded not in func.tags
    return (
        (is_alone or not state.open_regions)
        and arguments.get("device") in (None, device)
        and arguments.get("layout") in (None, torch.strided)
        and arguments.get("memory_format") in _DENSE
        and all(t.layout == torch.strided and (t.device == device or not t.dim()) for t in tensors)
    )


def _call(func: Any, args: Any, kwargs: Arguments, localize: Callable[[Tensor], Any]) -> Any:
    # Not recursive: that closure would be a cycle, which keeps the operands until it is collected.
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return [localize(each) if isinstance(each, Tensor) else each for each in value]
        return localize(value) if isinstance(value, Tensor) else value

    return func(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})


def _find_token_shape(
    func: Any, first: Tensor, operands: list[tuple[Tensor, DimMap]]
) -> list[int] | None:
    """Return the sizes of the result's token dimensions, if they are its leading ones."""
    dims = _count_token_dims(first)
    mapped = next((list(dim_map[:dims]) for each, dim_map in operands if each is first), [])
    if not mapped or (last := mapped[-1]) is None:
        return None
    # Only broadcasting may put dimensions before them, whose sizes the other operands show.
    added = last + 1 - dims
    if mapped != list(range(added, last + 1)) or (added and not _is_pointwise(func)):
        return None
    return [*[1] * added, *first.shape[:dims]]


def _localize(
    func: Any, operands: list[tuple[Tensor, DimMap]], token_shape: list[int], state: SPState
) -> Iterator[tuple[int, Tensor | None]]:
    """Yield each operand's id with its part for this rank's tokens; None if it has no such part."""
    lead = len(token_shape)
    broadcasts = _is_pointwise(func) or func is aten.addmm.default
    for tensor, dim_map in operands:
        dims = sum(dim is not None and dim < lead for dim in dim_map)
        sizes, expected = list(tensor.shape[:dims]), token_shape[lead - dims :]
        is_full = sizes == expected and prod(sizes) == prod(token_shape)
        fits = list(dim_map[:dims]) == list(range(lead - dims, lead)) and (
            is_full
            or not dims
            or (broadcasts and all(a in (1, b) for a, b in zip(sizes, expected, strict=True)))
        )
        if not fits:
            yield id(tensor), None
            return
        if (rows := _get_rows(tensor)) and is_full and _count_token_dims(tensor) == dims:
            yield id(tensor), rows.local_view(tensor, dims)
            continue
        sharded.materialize(tensor, str(func.overloadpacket))
        yield id(tensor), _select_tokens(tensor, dims, token_shape, state)


def _select_tokens(full: Tensor, dims: int, token_shape: Sequence[int], state: SPState) -> Tensor:
    """Return the rows for this rank's tokens, of a tensor that has or broadcasts to all."""
    tokens, sizes = prod(token_shape), full.shape[:dims]
    if prod(sizes) == 1:
        return full
    own, rows = own_tokens(tokens, state.group), full.flatten(0, dims - 1)
    if len(rows) == tokens:
        selected = rows[own]
    else:
        index = torch.arange(len(rows), device=full.device).view(sizes).expand(token_shape)
        selected = rows.index_select(0, index.flatten()[own])
    return selected[(None,) * (dims - 1)]


def _draw_for_all_tokens(
    func: Any, args: Any, kwargs: Arguments, first: Tensor, local: Any, token_shape: list[int]
) -> Any:
    """Run a random operation as one process does, so that the ranks' generators stay alike."""
    rows, dims = _get_rows(first), len(token_shape)
    others = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if rows is None or len(others) > 1 or not first.is_contiguous():
        return None
    full = local.new_zeros(first.shape)
    own = _select_tokens(full, dims, token_shape, rows.state).copy_(local)
    results = _call(func, args, kwargs, lambda _: full)
    if op_schema(func).is_mutable:
        return local.copy_(own)
    found = [
        _select_tokens(each, dims, token_shape, rows.state).clone()
        for each in ([results] if isinstance(results, Tensor) else results)
    ]
    return found[0] if isinstance(results, Tensor) else tuple(found)


def _wrap_results(
    func: Any, results: Any, token_shape: list[int], rows: TokenStorage, caller: FrameType
) -> Any:
    def wrap(local: Tensor | None) -> Tensor | None:
        if local is None:
            return None
        # An empty result is a placeholder, unless it has the token dimensions.
        shape = *token_shape, *local.shape[len(token_shape) :]
        if not local.numel():
            return local.new_empty(shape) if local.shape[0] else local
        return sharded.wrap(from_rows(rows.state, local, rows.tokens), shape)

    if isinstance(results, Tensor):
        return wrap(results)
    if op_rules.op_name(func) not in _NORM_BACKWARDS:
        return tuple(map(wrap, results))
    sums = (None if each is None else rows.state.complete_sum(each, caller) for each in results[1:])
    return wrap(results[0]), *sums


def _sum_locally(
    func: Any, args: Any, kwargs: Arguments, arguments: Arguments, first: Tensor
) -> Tensor | None:
    """Return this rank's part of a sum over all tokens, such as a weight's gradient; else None."""
    rows = _get_rows(first)
    assert rows is not None
    if func in (aten.sum.dim_IntList, aten.sum.default) and (dims := _count_token_dims(first)):
        summed = {dim % first.dim() for dim in arguments.get("dim") or range(first.dim())}
        if all(dim in summed or first.shape[dim] == 1 for dim in range(dims)):
            return func(rows.local_view(first, dims), *args[1:], **kwargs)
    if func is aten.mm.default and args[1].shape[0] == rows.tokens:
        factors = args[0].T, args[1]
        if all(_count_token_dims(each) == 1 or not _get_rows(each) for each in factors):
            left, right = (
                own.local_view(each, 1)
                if (own := _get_rows(each))
                else _select_tokens(each, 1, [rows.tokens], rows.state)
                for each in factors
            )
            return left.T @ right
    return None
