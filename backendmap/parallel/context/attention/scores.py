"""Hand-written attention, run as ring or Ulysses attention.

The product of sharded queries and keys is put off. If it is then scaled, masked, given to a softmax
and multiplied by values, no scores are kept. Anything else gets the rows of this rank's queries.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backendmap._compat.autograd import in_custom_function
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import make_wrapper_subclass, no_torch_function_subclass
from backendmap._compat.frames import outer_frames
from backendmap._compat.pytree import tree_map_only
from backendmap.parallel.context.attention import sdpa
from backendmap.parallel.context.attention.masks import LazyMask
from backendmap.parallel.context.seq_dim import read_seq_dim
from backendmap.parallel.context.state import ContextParallelError

PRODUCTS = frozenset(("matmul", "__matmul__", "bmm", "baddbmm"))
_METADATA = frozenset(("size", "dim", "numel", "is_floating_point", "is_complex", "__hash__"))
_VALUE_ATTRIBUTES = frozenset(("T", "mT", "H", "mH", "data", "real", "imag"))
_GRADIENT_ATTRIBUTES = frozenset(("requires_grad", "grad_fn", "is_leaf"))


def _modes(device: torch.device) -> tuple[bool, bool, bool]:
    return torch.is_grad_enabled(), in_custom_function(), torch.is_autocast_enabled(device.type)


@dataclass(frozen=True)
class _Scores:
    """What has been done to the product of ``q`` and ``k``, in the order of the fields.

    Attributes:
        modes: autograd's and autocast's, which were the same for each step.
        masks: additive or boolean ones, of which a lazy one comes first.
        has_dropped: a list that has an item once the dropout has drawn its numbers.
        dense: holds the result, once it is computed. Views share it.
    """

    q: Tensor
    k: Tensor
    modes: tuple[bool, bool, bool]
    scale: float = 1.0
    masks: tuple[Tensor, ...] = ()
    has_softmax: bool = False
    dropout: float = 0.0
    has_dropped: list[bool] = field(default_factory=list)
    dense: list[Tensor] = field(default_factory=list)

    @property
    def requires_grad(self) -> bool:
        return self.modes[0] and any(each.requires_grad for each in (self.q, self.k, *self.masks))

    def draw_dropout(self) -> float:
        if self.dropout and self.has_dropped:
            _refuse("they are used twice after dropout. Use those before it, or turn it off.")
        self.has_dropped.append(True)
        return self.dropout


class LazyScores(Tensor):
    """The scores or weights of attention, in their full shape and with no memory."""

    scores: _Scores
    is_used = False

    @staticmethod
    def create(scores: _Scores, shape: tuple[int, ...], dtype: torch.dtype) -> LazyScores:
        lazy = make_wrapper_subclass(LazyScores, shape, dtype=dtype, device=scores.q.device)
        lazy.scores = scores
        return lazy

    def derive(self, dtype: torch.dtype | None = None, **changes: Any) -> LazyScores:
        """Return the result of one more step."""
        scores = replace(self.scores, dense=[], **changes)
        return LazyScores.create(scores, self.shape, dtype or self.dtype)

    def materialize(self) -> Tensor:
        """Collective: return the rows of this rank's queries, which are computed once."""
        own = self.scores
        if not own.dense:
            had_grad, was_in_function, _ = own.modes
            if was_in_function != in_custom_function() and (had_grad or torch.is_grad_enabled()):
                _refuse(
                    "they enter or leave a custom Function or a reentrant activation checkpoint. "
                    "Pass it their clone(), or use_reentrant=False."
                )
            with torch.set_grad_enabled(had_grad), torch.autocast(self.device.type, enabled=False):
                rows = torch.einsum("...qd,...kd->...qk", own.q, own.k) * own.scale
                for mask in reversed(own.masks):
                    is_boolean = mask.dtype == torch.bool
                    rows = rows.where(mask, -torch.inf) if is_boolean else rows + mask
                rows = rows.softmax(-1) if own.has_softmax else rows
                own.dense.append(functional.dropout(rows.to(self.dtype), own.draw_dropout()))
        return own.dense[0] if own.dense[0].shape == self.shape else own.dense[0].view(self.shape)

    @classmethod
    @dynamo_disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if args and isinstance(lazy := args[0], LazyScores):
            attribute = func.__self__.__name__ if name == "__get__" else None
            if attribute == "requires_grad" and not (lazy.scores.dense or _is_asked_by_backend()):
                return lazy.scores.requires_grad
            # A backend looks for gradients among a layer's outputs, where used weights often are.
            is_value = attribute in _VALUE_ATTRIBUTES or (
                attribute in _GRADIENT_ATTRIBUTES and (lazy.scores.dense or not lazy.is_used)
            )
            if name in _METADATA or (attribute and not is_value):
                with no_torch_function_subclass():
                    return func(*args, **kwargs)
            if name in ("register_hook", "retain_grad") and lazy.is_used:
                _refuse(f"they get no gradient once they are used. Call {name}() before that.")
            step = _STEPS.get(name.strip("_") if name.endswith("__") else name)
            if step and not lazy.scores.dense and lazy.scores.modes == _modes(lazy.device):
                result = step(func, *args, **kwargs)
                if result is not None:
                    lazy.is_used |= result is not lazy
                    return result
        args, kwargs = tree_map_only(LazyScores, LazyScores.materialize, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        # Autograd makes such aliases of what passes through a Function.
        aten, lazy = torch.ops.aten, args[0]
        if func not in (aten.detach.default, aten.alias.default, aten.view.default):
            _refuse(f"{func} got them from outside Python. Pass it their clone().")
        alias = LazyScores.create(lazy.scores, lazy.shape, lazy.dtype)
        alias.is_used = lazy.is_used
        return alias


def _is_asked_by_backend() -> bool:
    caller = next(outer_frames(sys._getframe(2)), None)
    module = "" if caller is None else caller.f_globals.get("__name__", "")
    return module.partition(".")[0] in ("backendmap", "bmtrain", "torch")


def _refuse(cause: str) -> None:
    raise ContextParallelError(f"Context parallelism does not keep attention's scores, and {cause}")


def _has_tokens_at(tensor: Any, dim: int) -> bool:
    if not isinstance(tensor, Tensor) or isinstance(tensor, LazyScores):
        return False
    with no_torch_function_subclass():
        seq_dim = read_seq_dim(tensor)
        return bool(seq_dim and seq_dim.dim == tensor.dim() + dim and seq_dim.is_unmerged(tensor))


def defer_product(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Return one of ``PRODUCTS`` as ``LazyScores``, if it is of sharded queries and keys."""
    options = dict(kwargs)
    operands = [*args, *(options.pop(key) for key in ("batch1", "batch2") if key in options)]
    beta, alpha = options.pop("beta", 1), options.pop("alpha", 1)
    if options or len(operands) != 2 + (name == "baddbmm") or beta not in (0, 1):
        return None
    *bias, q, k = operands
    if not (_has_tokens_at(q, -2) and _has_tokens_at(k, -1) and q.is_floating_point()):
        return None
    # A bias for each pair would stay until the backward pass, with the rows of all ranks.
    if q.shape[:-2] != k.shape[:-2] or any(each.shape[-2:-1] != (1,) for each in bias):
        return None
    # Copies, which the model cannot change before they are used.
    q, k = (each.clone() for each in sdpa.autocast(q, k.mT))
    shape = *map(int, q.shape[:-1]), int(k.shape[-2])
    lazy = LazyScores.create(_Scores(q, k, _modes(q.device), alpha), shape, q.dtype)
    return lazy + bias[0] if bias and beta else lazy


def _scale(func: Any, lazy: LazyScores, factor: Any = None, **options: Any) -> Tensor | None:
    own = lazy.scores
    if options or not isinstance(factor, int | float) or own.masks or own.has_softmax or not factor:
        return None
    return lazy.derive(scale=own.scale / factor if "div" in func.__name__ else own.scale * factor)


def _with_mask(lazy: LazyScores, mask: Tensor, dtype: torch.dtype) -> Tensor | None:
    own, shape = lazy.scores, lazy.shape
    masks = sorted((*own.masks, mask), key=lambda each: not isinstance(each, LazyMask))
    # Rows that are hidden entirely are found in the first alone, as a lazy mask is the model's own.
    fits = len(masks) == 1 or [isinstance(each, LazyMask) for each in masks] == [True, False]
    if own.has_softmax or not fits or own.q.shape[:-2] != shape[:-2]:
        return None
    is_within = torch.broadcast_shapes(tuple(map(int, mask.shape)), shape) == shape
    return lazy.derive(dtype, masks=tuple(masks)) if is_within else None


def _add(func: Any, lazy: LazyScores, other: Any = None, **options: Any) -> Tensor | None:
    is_tensor = isinstance(other, Tensor) and not isinstance(other, LazyScores)
    if options or not is_tensor or not other.is_floating_point() or not other.dim():
        return None
    return _with_mask(lazy, other, torch.promote_types(lazy.dtype, other.dtype))


def _masked_fill(func: Any, lazy: LazyScores, mask: Tensor, value: Any) -> Tensor | None:
    if not isinstance(value, int | float) or value > torch.finfo(torch.half).min:
        return None
    source = mask.cast_from if isinstance(mask, LazyMask) and not mask.dense else None
    if source is not None and source.hidden_rows is None:
        return _with_mask(lazy, source, lazy.dtype)
    # A row that is filled with a finite number averages the values, and passes no gradient.
    return _with_mask(lazy, ~mask, lazy.dtype) if value == -torch.inf else None


def _view(func: Any, lazy: LazyScores, *args: Any, **kwargs: Any) -> Tensor | None:
    like = func(torch.empty(lazy.shape, dtype=lazy.dtype, device="meta"), *args, **kwargs)
    own, batch = lazy.scores, like.shape[:-2]
    if like.shape[-2:] != lazy.shape[-2:] or like.dtype != lazy.dtype:
        return None
    is_for_keys = all(mask.shape[-2:-1] == (1,) for mask in own.masks)
    if len(batch) > own.q.dim() - 2 and is_for_keys:  # The heads are parted from the batch.
        before = own.q.shape[:-2]
        q, k, *masks = (
            each.expand(*before, -1, -1).reshape(*batch, *each.shape[-2:])
            for each in (own.q, own.k, *own.masks)
        )
        own = replace(own, q=q, k=k, masks=tuple(masks))
    return LazyScores.create(own, like.shape, lazy.dtype)


def _run_on_sample(func: Any, lazy: LazyScores, *args: Any, **kwargs: Any) -> Tensor:
    sample = torch.empty([0] * lazy.dim(), dtype=lazy.dtype, device=lazy.device)
    with no_torch_function_subclass():
        return func(sample, *args, **kwargs)


def _cast(func: Any, lazy: LazyScores, *args: Any, **kwargs: Any) -> Tensor | None:
    like = _run_on_sample(func, lazy, *args, **kwargs)
    if like.device != lazy.device or not like.is_floating_point() or "copy" in kwargs:
        return None
    return lazy if like.dtype == lazy.dtype else lazy.derive(like.dtype)


def _softmax(func: Any, lazy: LazyScores, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dim not in (-1, lazy.dim() - 1) or lazy.scores.has_softmax:
        return None
    return lazy.derive(_run_on_sample(func, lazy, dim, *args, **kwargs).dtype, has_softmax=True)


def _dropout(func: Any, lazy: LazyScores, *args: Any, **options: Any) -> Tensor | None:
    if func is not functional.dropout or options["inplace"]:
        return None
    if not (options["training"] and options["p"]):
        return lazy
    is_on_weights = lazy.scores.has_softmax and not lazy.scores.dropout
    return lazy.derive(dropout=options["p"], has_dropped=[]) if is_on_weights else None


def _attend(func: Any, lazy: LazyScores, value: Any = None, **options: Any) -> Tensor | None:
    own = lazy.scores
    if options or not (own.has_softmax and _has_tokens_at(value, -2)):
        return None
    (value,), batch = sdpa.autocast(value), own.q.shape[:-2]
    if value.shape[:-2] != lazy.shape[:-2] or not prod(batch):
        return None
    mask, bias = (*own.masks, None, None)[:2]
    v = value.reshape(*batch, *value.shape[-2:]).to(own.q.dtype)
    out = sdpa.attention(
        own.q, own.k, v, mask, own.draw_dropout(), False, scale=own.scale, bias=bias
    )
    return out.reshape(*lazy.shape[:-1], -1).to(value.dtype).contiguous()


# Each returns None for what is not a step of attention.
_STEPS: dict[str, Callable[..., Tensor | None]] = {
    **dict.fromkeys(("mul", "rmul", "div", "truediv"), _scale),
    **dict.fromkeys(("view", "reshape"), _view),
    **dict.fromkeys(("to", "float", "type_as", "contiguous"), _cast),
    **dict.fromkeys(("matmul", "bmm"), _attend),
    "add": _add,
    "masked_fill": _masked_fill,
    "softmax": _softmax,
    "dropout": _dropout,
}
