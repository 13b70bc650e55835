"""The operations that need no full logits: views of tokens, scales, soft caps, biases and losses.

A rule takes the torch function and its arguments. It returns None if those need the full logits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from inspect import signature
from math import isfinite
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backendmap._compat.dispatch import shares_storage
from backendmap.parallel.context.tensor import SeqShardedTensor, full_tensor
from backendmap.parallel.loss.logits import RULES, LazyLogits
from backendmap.parallel.vocab_statistics import IGNORE_INDEX, widen

Rule = Callable[..., Any]


def _rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for torch's functions and methods of these names, where its arguments fit."""

    def register(rule: Rule) -> Rule:
        bind = signature(rule).bind

        @wraps(rule)
        def run(func: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                first = bind(func, *args, **kwargs).args[1]
            except TypeError:
                return None
            return rule(func, *args, **kwargs) if isinstance(first, LazyLogits) else None

        for owner in (torch, Tensor, functional):
            RULES.update({getattr(owner, n): run for n in names.split() if hasattr(owner, n)})
        return rule

    return register


def _is_vocab_dim(logits: LazyLogits, dim: Any) -> bool:
    return isinstance(dim, int) and dim in (logits.vocab_dim, logits.vocab_dim - logits.dim())


def _select(
    logits: LazyLogits, tokens: Tensor, dim: int, take: Callable[[Tensor], Tensor]
) -> LazyLogits:
    """Return some of the logits' tokens: a view, if torch's result would be one."""
    if shares_storage(tokens, logits.tokens):
        return logits.make_view(tokens, dim, take)
    return logits.of(logits.operands, logits.calls, tokens, dim, logits.dtype)


def _stand_in(logits: LazyLogits) -> Tensor:
    """Return the tokens' numbers with a vocabulary of two, which its stride of 0 identifies."""
    shape = list(logits.shape)
    shape[logits.vocab_dim] = 2
    return logits.tokens.unsqueeze(logits.vocab_dim).expand(shape)


def _from_stand_in(
    logits: LazyLogits, moved: Tensor, take: Callable[[Tensor], Tensor]
) -> LazyLogits:
    dim = next(d for d in range(moved.dim()) if (moved.shape[d], moved.stride(d)) == (2, 0))
    return logits.make_view(moved.select(dim, 0), dim, take)


@_rule("view reshape")
def _reshape(func: Any, logits: LazyLogits, /, *sizes: Any) -> Any:
    shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    if not (_is_vocab_dim(logits, -1) and shape and all(type(n) is not bool for n in shape)):
        return None
    if not all(isinstance(n, int) and not hasattr(n, "full") for n in shape):
        return None
    *rest, last = map(int, shape)
    if last != logits.shape[-1] and (
        last != -1 or torch.Size(rest).numel() != logits.tokens.numel()
    ):
        return None
    return _select(logits, logits.tokens.reshape(rest), len(rest), lambda t: func(t, shape))


@_rule("flatten")
def _flatten(func: Any, input: LazyLogits, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end = start_dim % input.dim(), end_dim % input.dim()
    if end >= input.vocab_dim:
        return None
    tokens, dim = input.tokens.flatten(start, end), input.vocab_dim - (end - start)
    return _select(input, tokens, dim, lambda t: func(t, start, end))


@_rule("movedim permute squeeze swapaxes t transpose unsqueeze")
def _move_dims(func: Any, input: LazyLogits, /, *args: Any, **kwargs: Any) -> Any:
    def take(tensor: Tensor) -> Tensor:
        return func(tensor, *args, **kwargs)

    return _from_stand_in(input, take(_stand_in(input)), take)


@_rule("chunk split")
def _split(func: Any, input: LazyLogits, sizes: Any, dim: int = 0) -> Any:
    if _is_vocab_dim(input, dim):
        return None
    return _from_stand_ins(input, lambda t: func(t, sizes, dim))


@_rule("unbind")
def _unbind(func: Any, input: LazyLogits, dim: int = 0) -> Any:
    return None if _is_vocab_dim(input, dim) else _from_stand_ins(input, lambda t: func(t, dim))


def _from_stand_ins(logits: LazyLogits, split: Callable[[Tensor], Any]) -> tuple[Tensor, ...]:
    parts = enumerate(split(_stand_in(logits)))
    return tuple(_from_stand_in(logits, part, lambda t, i=i: split(t)[i]) for i, part in parts)  # type: ignore[misc]


@_rule("narrow")
def _narrow(func: Any, input: LazyLogits, dim: int, start: int, length: int) -> Any:
    return None if _is_vocab_dim(input, dim) else _move_dims(func, input, dim, start, length)


@_rule("__getitem__")
def _index(func: Any, logits: LazyLogits, key: Any, /) -> Any:
    entries = list(key) if isinstance(key, tuple) else [key]
    # Tensors of indices may name a token twice.
    masks = [e for e in entries if type(e) is Tensor and e.dtype == torch.bool]
    basic = [e for e in entries if type(e) in (int, slice) or e is None or e is ...]
    if not _is_vocab_dim(logits, -1) or len(masks) + len(basic) < len(entries):
        return None
    used = sum(m.dim() for m in masks) + sum(e is not None and e is not ... for e in basic)
    if used == logits.dim() or any(e is ... for e in entries[:-1]):
        last, size = entries.pop(), logits.shape[-1]
        if type(last) is not slice or last.indices(size) != (0, size, 1):
            return None
    tokens = logits.tokens[tuple(entries)]
    return _select(logits, tokens, tokens.dim(), lambda t: t[key])


@_rule("is_contiguous")
def _is_contiguous(_: Any, logits: LazyLogits, /) -> bool:
    return not logits.viewed or (_is_vocab_dim(logits, -1) and logits.tokens.is_contiguous())


@_rule("contiguous")
def _contiguous(func: Any, logits: LazyLogits, /) -> Any:
    return logits if _is_contiguous(func, logits) else logits.derive(logits.operands)


@_rule("clone")
def _clone(_: Any, input: LazyLogits) -> Any:
    return input.derive(input.operands)


@_rule("detach")
def _detach(func: Any, input: LazyLogits) -> Any:
    with torch.no_grad():
        return input.make_view(input.tokens, input.vocab_dim, func)


@_rule("new_empty new_full new_ones new_tensor new_zeros")
def _new(func: Any, logits: LazyLogits, /, *args: Any, **kwargs: Any) -> Any:
    return func(logits.tokens.new_empty(0, dtype=logits.dtype), *args, **kwargs)


@_rule("bfloat16 double float half to type_as")
def _cast(func: Any, logits: LazyLogits, /, *args: Any, **kwargs: Any) -> Any:
    empty = logits.tokens.new_empty(0, dtype=logits.dtype)
    result = func(empty, *args, **kwargs)
    if result.device != empty.device or not result.is_floating_point():
        return None
    return logits if result is empty else logits.derive(logits.operands, result.dtype)


def _is_replicated(value: Any, logits: LazyLogits) -> bool:
    """Whether a value is an ordinary tensor that would not add dimensions to the logits."""
    is_plain = isinstance(value, Tensor) and not isinstance(value, LazyLogits | SeqShardedTensor)
    return is_plain and value.dim() <= logits.dim() and not value.is_complex()


def _result_dtype(logits: LazyLogits, other: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, other.dtype) if other.dim() else logits.dtype


@_rule("mul multiply __mul__ __rmul__")
def _multiply(_: Any, input: LazyLogits, other: Any) -> Any:
    operands = input.operands
    if isinstance(other, int | float):
        return input.derive(operands.times(other)) if other and isfinite(other) else None
    if not (_is_replicated(other, input) and other.numel() == 1 and operands.is_linear):
        return None
    factor = operands.localize(other.to(input.device).sum(), is_by_vocabulary=False)
    return input.derive(operands.times_inputs(factor), _result_dtype(input, other))


@_rule("div divide true_divide __truediv__")
def _divide(func: Any, input: LazyLogits, other: Any) -> Any:
    is_number = isinstance(other, int | float) and other
    is_scalar = is_number or (_is_replicated(other, input) and other.numel() == 1)
    return _multiply(func, input, 1 / other) if is_scalar else None


@_rule("neg negative __neg__")
def _negate(func: Any, input: LazyLogits) -> Any:
    return _multiply(func, input, -1)


@_rule("tanh")
def _tanh(_: Any, input: LazyLogits) -> Any:
    return input.derive(replace(input.operands, cap=1.0)) if input.operands.is_linear else None


@_rule("add __add__ __radd__")
def _add(_: Any, input: LazyLogits, other: Any) -> Any:
    operands = input.operands
    if not operands.is_linear:
        return None
    if isinstance(other, LazyLogits):
        theirs = other.operands
        is_alike = theirs.is_linear and theirs.vocab == operands.vocab
        is_alike &= other.shape == input.shape and theirs.seq_dim == operands.seq_dim
        if not (is_alike and input.is_whole and other.is_whole):
            return None
        return input.derive(operands.plus(theirs), _result_dtype(input, other))
    is_row = _is_replicated(other, input) and other.shape[-1:] == (other.numel(),)
    if not (is_row and _is_vocab_dim(input, -1) and other.numel() == input.shape[-1]):
        return None
    bias = operands.localize((other / operands.scale).flatten(), is_by_vocabulary=True)
    return input.derive(operands.plus_bias(bias), _result_dtype(input, other))


@_rule("add_ div_ mul_ tanh_ __iadd__ __imul__ __itruediv__")
def _in_place(func: Any, logits: LazyLogits, /, *args: Any) -> Any:
    if logits.viewed or (logits.requires_grad and not torch.is_grad_enabled()):
        return None
    name = func.__name__.strip("_").removeprefix("i").replace("truediv", "div")
    result = RULES[getattr(Tensor, name)](func, logits, *args)
    if result is None or result.requires_grad != logits.requires_grad:
        return None
    logits.operands = result.operands
    return logits


def _softmax_dtype(logits: LazyLogits) -> torch.dtype:
    return widen(logits.dtype) if torch.is_autocast_enabled(logits.device.type) else logits.dtype


def _reduced(logits: LazyLogits, values: Tensor, keepdim: bool, dtype: torch.dtype) -> Tensor:
    # A copy, which the caller may write to.
    return (values.unsqueeze(logits.vocab_dim) if keepdim else values).to(dtype, copy=True)


@_rule("logsumexp")
def _logsumexp(_: Any, input: LazyLogits, dim: Any, keepdim: bool = False) -> Any:
    if not _is_vocab_dim(input, dim):
        return None
    return _reduced(input, input.statistics("logsumexp").logsumexp, keepdim, input.dtype)


@_rule("argmax")
def _argmax(_: Any, input: LazyLogits, dim: Any = None, keepdim: bool = False) -> Any:
    if not _is_vocab_dim(input, dim):
        return None
    with torch.no_grad():
        return _reduced(input, input.statistics("argmax").argmax, keepdim, torch.long)


@_rule("mean sum")
def _sum(func: Any, input: LazyLogits, dim: Any, keepdim: bool = False, dtype: Any = None) -> Any:
    if not _is_vocab_dim(input, dim):
        return None
    total = input.statistics(func.__name__, with_sum=True).sum
    values = total / input.shape[dim] if func.__name__ == "mean" else total
    return _reduced(input, values, keepdim, dtype or input.dtype)


@_rule("log_softmax")
def _log_softmax(
    _: Any, input: LazyLogits, dim: Any = None, dtype: Any = None, _stacklevel: int = 0
) -> Any:
    if not _is_vocab_dim(input, dim):
        return None
    operands, tokens = input.operands, input.tokens.flatten()
    shift = -input.statistics("log_softmax").logsumexp.flatten()
    offset = (
        shift.new_zeros(operands.tokens.numel()) if operands.offset is None else operands.offset
    )
    operands = replace(operands, offset=offset.index_add(0, tokens, shift))
    return input.derive(operands, dtype or _softmax_dtype(input))


def _as_ids(targets: Any, logits: LazyLogits) -> Tensor | None:
    """Collective: return one id for each token; None if ``targets`` is something else."""
    if isinstance(targets, LazyLogits) or not isinstance(targets, Tensor):
        return None
    is_valid = targets.dtype == torch.long and targets.device == logits.device
    return full_tensor(targets) if is_valid else None


def _out_of_range(ids: Tensor) -> Tensor:
    """Return ids in which `IGNORE_INDEX` raises, as any other negative one does."""
    return ids.masked_fill(ids == IGNORE_INDEX, -1)


@_rule("gather")
def _gather(_: Any, input: LazyLogits, dim: Any, index: Any) -> Any:
    ids = _as_ids(index, input) if _is_vocab_dim(input, dim) else None
    if ids is None or ids.shape != input.tokens.unsqueeze(input.vocab_dim).shape:
        return None
    return _reduced(input, input.statistics("gather", _out_of_range(ids)).target, True, input.dtype)


@_rule("cross_entropy nll_loss")
def _cross_entropy(
    func: Any,
    input: LazyLogits,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = IGNORE_INDEX,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    is_usual = size_average is None and reduce is None and reduction in ("none", "mean", "sum")
    is_usual &= 0 <= label_smoothing <= 1 and input.vocab_dim == min(1, input.dim() - 1)
    if weight is not None:
        is_usual &= not label_smoothing and weight.shape == (input.shape[input.vocab_dim],)
    ids = _as_ids(target, input) if is_usual else None
    if ids is None or ids.shape != input.tokens.shape:
        return None
    is_ignored = ids == ignore_index
    marked = _out_of_range(ids).masked_fill(is_ignored, IGNORE_INDEX)
    found = input.statistics(func.__name__, marked, with_sum=bool(label_smoothing))
    losses = found.target * (label_smoothing - 1)
    if label_smoothing:
        losses = losses - found.sum * (label_smoothing / input.shape[input.vocab_dim])
    if func is not functional.nll_loss:
        losses = losses + found.logsumexp
    weights = ~is_ignored
    if weight is not None:
        weights = weight[ids * weights] * weights
        losses = losses * weights
    losses = losses.masked_fill(is_ignored, 0)
    if reduction != "none":
        losses = losses.sum() / weights.sum() if reduction == "mean" else losses.sum()
    return losses.to(_softmax_dtype(input))


def _commuted(rule: Rule) -> Rule:
    def run(func: Any, *args: Any, **kwargs: Any) -> Any:
        is_swapped = len(args) == 2 and not isinstance(args[0], LazyLogits)
        return rule(func, *(args[::-1] if is_swapped else args), **kwargs)

    return run


for _func in (torch.mul, Tensor.mul, Tensor.__mul__, torch.add, Tensor.add, Tensor.__add__):
    RULES[_func] = _commuted(RULES[_func])
