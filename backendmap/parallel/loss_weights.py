"""Weighting the micro-batches' losses, so that they add up to the loss of the whole batch.

A mean needs the weight of its share of the items. What the model counts as an item is seen once,
in its first loss: from the targets of its cross-entropy, or from the number that it divides by.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from math import isclose
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from backendmap._compat.autograd import in_custom_function
from backendmap._compat.compile import running_eagerly
from backendmap.distributed import collectives
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import signature
from backendmap.model.integration import get_integration
from backendmap.parallel.pipeline import shards

Batch = dict[str, Any]

_IGNORED = -100
_LABELS = re.compile(r"label|target|^y$")
_DIVISIONS = frozenset(("__truediv__", "__itruediv__", "div", "div_", "divide", "true_divide"))
_LINEAR = re.compile(r"_*[ir]?(add|sub|mul|neg)_*")
_CLASS_LOSSES = (functional.cross_entropy, functional.nll_loss)
# How many operations before a loss its division by the number of items is looked for.
_DIVISION_DEPTH = 8


@dataclass(frozen=True)
class _Items:
    """What a loss is a mean over.

    Attributes:
        key: the batch's tensor whose elements are the items. None for the rows.
        start: the first position that counts, along the last dimension.
        ignored: the value that does not count, if any.
        class_weights: what each value counts for, if not 1.
        is_sum: whether the loss is no mean at all.
    """

    key: str | None = None
    start: int = 0
    ignored: int | None = None
    class_weights: torch.Tensor | None = field(default=None, compare=False)
    is_sum: bool = False

    def count(self, batch: Batch) -> Any:
        if self.key is None:
            return count_rows(batch)
        values = batch[self.key][..., self.start :]
        if self.ignored is None:
            return values.numel()
        counts = values != self.ignored
        if self.class_weights is not None:
            counts = self.class_weights.to(values.device)[values * counts] * counts
        return counts.sum()


# What the items may be: for each model, by the batch's keys and the code of the loss function.
_known: WeakKeyDictionary[nn.Module, dict[object, list[_Items]]] = WeakKeyDictionary()


def count_rows(batch: Mapping[str, Any]) -> int:
    """Return the first size of most of a batch's tensors. One of 1 may be meant for all rows."""
    sizes = [len(tensor) for tensor in signature.tensors_in(dict(batch)) if tensor.dim()]
    named = (batch.get(name) for name in ("input_ids", "labels"))
    first = next((len(each) for each in named if torch.is_tensor(each) and each.dim()), None)
    common = Counter([size for size in sizes if size != 1] or [1]).most_common(1)[0][0]
    return common if first is None else first


class LossWeights:
    """The weights of one replica's micro-batches, for gradients that are averaged over replicas.

    Args:
        has_loss: False on a rank that lacks a pipeline's last stage, and so never comes to a loss.
    """

    def __init__(
        self,
        model: nn.Module,
        dims: ParallelDims,
        batches: Sequence[Batch],
        loss_fn: Any,
        num_items: Callable[[Batch], Any] | None,
        *,
        has_loss: bool,
    ) -> None:
        self._model, self._dims, self._batches, self._num_items = model, dims, batches, num_items
        self._known = _known.setdefault(model, {})
        while isinstance(loss_fn, partial):
            loss_fn = loss_fn.func
        self._kind = frozenset(batches[0]), getattr(loss_fn, "__code__", type(loss_fn))
        self._weights: torch.Tensor | None = None
        self._items, self._has_weighted = _Items(), False
        self._may_observe = has_loss and num_items is None

    def run(self, compute_loss: Callable[[Batch], torch.Tensor], index: int) -> torch.Tensor:
        """Collective over the replicas, the first time: return a micro-batch's weighted loss."""
        if len(self._batches) * self._dims.size("dp") == 1:
            return compute_loss(self._batches[0])
        batch, options, is_empty = self._batches[index], self._known.get(self._kind, []), False
        if self._may_observe and (not options or self._differ(options)):
            with _LossObserver() as observer, running_eagerly():
                loss = compute_loss(batch)
            with torch.no_grad():
                found = observer.find_items(self._model, batch, loss)
            # A loss over no items allows only a guess.
            if is_empty := _is_empty(loss):
                options = options or found
            else:
                options = self._known[self._kind] = [o for o in options if o in found] or found
        else:
            loss = compute_loss(_with_some_labels(batch, options[0]) if options else batch)
        if self._weights is None or not (self._has_weighted or self._dims.size("dp") > 1):
            self._items = options[0] if options else _Items()
            self._weights = self._compute_weights(self._items, loss)
        elif not is_empty and self._is_disproved(options):
            raise ValueError(
                "The first micro-batch has left open what the loss is a mean over, and a later one "
                "shows that it got a wrong weight. Pass num_items, a function that counts a "
                "micro-batch's items; or call zero_grad() and repeat this call."
            )
        self._has_weighted |= not is_empty
        return _apply_weight(loss, self._weights[index])

    def _is_disproved(self, options: list[_Items]) -> bool:
        """Whether the weights in use are not those that these items give."""
        is_other = bool(options) and self._items not in options
        return is_other and self._differ([self._items, options[0]])

    def _differ(self, options: list[_Items]) -> bool:
        """Whether it matters, in this step, which of these the items are."""
        if len(options) == 1 or any(each.is_sum for each in options):
            return len(options) > 1
        counts = [[float(each.count(batch)) for batch in self._batches] for each in options]
        return any(each != counts[0] for each in counts)

    def _compute_weights(self, items: _Items, loss: torch.Tensor) -> torch.Tensor:
        dims, dtype = self._dims, torch.promote_types(loss.dtype, torch.float32)
        count = self._num_items or items.count
        counts = torch.stack(
            [_to_tensor(count(batch), dtype, loss.device) for batch in self._batches]
        )
        total = counts.sum()
        if dims.size("dp") > 1:
            total = collectives.all_reduce(total.to(dims.device), dims.group("dp")).to(loss.device)
        if self._num_items is None and items.is_sum:
            return torch.full_like(counts, dims.size("dp"))
        return counts * dims.size("dp") / total.clamp(min=torch.finfo(dtype).tiny)


def _is_empty(loss: torch.Tensor) -> bool:
    return not loss.abs() > 0


def _apply_weight(loss: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return their product. A mean over no items is 0 / 0, whose value and gradient become 0."""
    has_items = weight > 0

    def drop_gradients(gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
        return tuple(g if g is None or g.dim() else torch.where(has_items, g, 0) for g in gradients)

    nodes: set[Any] = {loss.grad_fn} - {None}
    for _ in range(_DIVISION_DEPTH):
        for node in nodes:
            if node.name().startswith("DivBackward"):
                node.register_hook(drop_gradients)
        nodes = {source for node in nodes for source, _ in node.next_functions} - {None}
    return torch.where(has_items, loss * weight, 0)


def _to_tensor(count: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if isinstance(count, torch.Tensor):
        return count.detach().reshape(()).to(device, dtype)
    return torch.full((), count, dtype=dtype, device=device)


def _label_keys(batch: Batch) -> list[str]:
    return [key for key in _index_keys(batch) if _LABELS.search(key)]


def _index_keys(batch: Batch) -> list[str]:
    return [k for k, v in batch.items() if torch.is_tensor(v) and v.dim() and v.dtype == torch.long]


def _with_some_labels(batch: Batch, items: _Items) -> Batch:
    """Give class 0 to labels that are all ignored, and so have no weight, but may give NaN."""
    if items.ignored != _IGNORED or items.key not in _label_keys(batch):
        return batch
    labels = batch[items.key]
    return batch | {items.key: labels * (labels != _IGNORED).any()}


class _LossObserver(TorchFunctionMode):
    """Notes the losses over classes, and the sums, means and divisions that give a scalar."""

    def __init__(self) -> None:
        super().__init__()
        self._losses: list[dict[str, Any]] = []
        # Each with a copy, since the code may go on in place.
        self._sums: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._means: list[tuple[torch.Tensor, Sequence[int]]] = []
        self._divisors: list[Any] = []
        self._quotients: list[torch.Tensor] = []
        self._reciprocals: list[float] = []
        self._selections: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if func in _CLASS_LOSSES:
            self._losses.append({"target": args[1], **kwargs})
        if _is_selection(name, args) and result.dim():
            self._selections.add(len(result))
        # The sum in a fused kernel's Function is of terms that the kernel has divided.
        if not (args and _is_scalar(result)) or (name == "sum" and in_custom_function()):
            return result
        if name == "sum" or kwargs.get("reduction") == "sum":
            self._sums.append((result, result.detach().clone()))
        elif name == "mean" or name.endswith("_loss") or kwargs.get("reduction"):
            self._means.append((result.detach(), args[0].shape))
        elif name in _DIVISIONS and len(args) > 1:
            self._divisors.append(args[1].detach() if torch.is_tensor(args[1]) else args[1])
            self._sums = [each for each in self._sums if each[0] is not result]
            self._quotients.append(result.detach())
        elif name in ("__rdiv__", "__rtruediv__", "reciprocal"):
            self._divisors.append(args[0].detach())
        elif _LINEAR.fullmatch(name):
            factors = [each for each in args if "mul" in name and isinstance(each, float)]
            self._reciprocals += [1 / factor for factor in factors if 0 < factor < 0.5]
            sums = {id(total) for total, _ in self._sums}
            if {id(each) for each in args if torch.is_tensor(each)} <= sums:
                self._sums.append((result, result.detach().clone()))
        return result

    def find_items(self, model: nn.Module, batch: Batch, loss: torch.Tensor) -> list[_Items]:
        """Return what the loss may be a mean over, the likeliest first."""
        if "num_items_in_batch" in batch:
            given = float(batch["num_items_in_batch"])
            if any(float(divisor) == given for divisor in self._divisors):
                return [_Items(is_sum=True)]
        is_causal = any(get_integration(m).shifts_labels(m) for m in model.modules())
        losses = [each for each in self._losses if not each["target"].is_floating_point()]
        by_target = [_match_target(batch, each, is_causal=is_causal) for each in losses]
        means = [each.get("reduction", "mean") == "mean" for each in losses]
        for each, items, is_mean in zip(losses, by_target, means, strict=True):
            if is_mean and (found := self._match_class_mean(batch, each, items)):
                return found
        options = list(dict.fromkeys([*filter(None, by_target), *_list_options(batch)]))
        if not any(means) and (found := self._match_divisor(batch, options, loss)):
            return found
        # The largest mean is the loss, and not a penalty beside a fused kernel's.
        value, shape = max(self._means, key=lambda mean: mean[0].abs(), default=(0 * loss, ()))
        is_mean = bool(self._means) and not 2 * value.abs() < loss.abs()
        keys, is_mean = _label_keys(batch), is_mean or any(means)
        is_sum = any(torch.equal(total.to(loss), loss) for _, total in self._sums)
        if is_mean and not (is_sum and loss):
            return self._match_mean(batch, shape)
        if not is_sum and any(2 * each.abs() >= loss.abs() > 0 for each in self._quotients):
            raise _unknown_items("is divided by a number that counts nothing in the batch")
        has_sum = any(2 * total.abs() >= loss.abs() for _, total in self._sums)
        if is_sum or (has_sum and (losses or not keys)):
            return [_Items(is_sum=True)]
        if not keys:
            return [_Items()]
        return [_Items(keys[0], int(is_causal and keys[0] != "shift_labels"), _IGNORED)]

    def _match_class_mean(
        self, batch: Batch, loss: dict[str, Any], items: _Items | None
    ) -> list[_Items]:
        """Return the items of a mean over classes; none if each of its other targets counts."""
        target = shards.full_tensor(loss["target"])
        count = int((target != loss.get("ignore_index", _IGNORED)).sum())
        masks = _match_masks(batch, count) if loss.get("weight") is None else []
        if items is not None:
            # A mask may apply to the targets, and just have left them all in.
            is_padded = items.key in _label_keys(batch)
            known = [items.key, *(["attention_mask", *_label_keys(batch)] if is_padded else [])]
            masks = [each for each in masks if each.key not in known]
            return [*masks, items] if count in self._selections else [items, *masks]
        if loss.get("weight") is None and count == target.numel():
            return []
        if not masks:
            raise _unknown_items("is a mean over targets that are none of the batch's tensors")
        return masks

    def _match_divisor(
        self, batch: Batch, options: list[_Items], loss: torch.Tensor
    ) -> list[_Items]:
        """Return those that are as many as a divisor, which more likely is a tensor than not."""
        for divisor in [*sorted(self._divisors, key=torch.is_tensor)[::-1], *self._reciprocals]:
            count = float(divisor)
            if torch.is_tensor(divisor) and count <= 1 and _is_empty(loss):
                count = 0  # It may have been clamped.
            if found := [o for o in options if isclose(o.count(batch), count, rel_tol=1e-5)]:
                return found
        return []

    def _match_mean(self, batch: Batch, shape: Sequence[int]) -> list[_Items]:
        """Return the items of a mean over this shape: those of a mask, positions or rows."""
        if not shape:
            return [_Items()]
        whole, masks = _match_shape(batch, shape), _match_masks(batch, shape[0])
        is_selected = shape[0] in self._selections
        if masks and (is_selected or whole is None):
            return masks
        if whole is None and is_selected:
            raise _unknown_items("is a mean over elements that none of the batch's masks selects")
        return [whole or _Items()]


def _unknown_items(cause: str) -> ValueError:
    return ValueError(
        f"The loss {cause}, so the micro-batches' weights are unknown. Put the targets or their "
        "mask in the batch, or pass num_items, a function that counts a micro-batch's items."
    )


def _match_masks(batch: Batch, count: int) -> list[_Items]:
    """Return the labels and masks that leave in so many elements."""
    return [o for o in _list_options(batch) if o.ignored is not None and o.count(batch) == count]


def _match_shape(batch: Batch, shape: Sequence[int]) -> _Items | None:
    """Return the positions of a tensor, or the rows, if a shape begins with those."""
    for key, values in batch.items():
        for start in (0, 1) if torch.is_tensor(values) and values.dim() > 1 else ():
            rows, length = len(values), values.shape[1] - start
            if tuple(shape[:2]) == (rows, length) or tuple(shape[:1]) == (rows * length,):
                return _Items(key, start * (values.dim() == 2))
    return _Items() if shape[0] == count_rows(batch) else None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() == 0


def _is_selection(name: str, args: Sequence[Any]) -> bool:
    """Whether an operation takes the elements at which a mask is true."""
    if name not in ("__getitem__", "masked_select") or len(args) < 2:
        return False
    index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    return isinstance(index, torch.Tensor) and index.dtype == torch.bool


def _match_target(batch: Batch, loss: dict[str, Any], *, is_causal: bool) -> _Items | None:
    """Return which of the batch's elements a loss has had for its targets, if that shows."""
    target, ignored = (
        shards.full_tensor(loss["target"]).flatten(),
        loss.get("ignore_index", _IGNORED),
    )
    labels = _label_keys(batch)
    for key in (*labels, *(key for key in _index_keys(batch) if key not in labels)):
        values = batch[key].to(target.device)
        padded = functional.pad(values[..., 1:], (0, 1), value=ignored)
        skipped = max(values.numel() - len(target), 0) * values.shape[-1] // max(values.numel(), 1)
        options = [(1, padded), (skipped, values[..., skipped:])]
        # Several heads may share the targets and the mean.
        if (copies := len(target) // max(values.numel(), 1)) > 1:
            options = [(0, values.expand(copies, *values.shape))]
        for start, option in options if is_causal else reversed(options):
            if (start == 0 or values.dim() > 1) and torch.equal(option.flatten(), target):
                return _Items(key, start, ignored, loss.get("weight"))
    # In another order, or several times each, as for several heads.
    for key, start in product(labels, (0, 1)):
        values = batch[key][..., start:].flatten().to(target.device)
        times = len(target) // max(len(values), 1)
        if times and torch.equal(values.repeat(times).sort().values, target.sort().values):
            return _Items(key, start, ignored, loss.get("weight"))
    return None


def _list_options(batch: Batch) -> Iterator[_Items]:
    """Yield what a loss may be divided by, the likeliest first."""
    tensors = {k: v for k, v in batch.items() if torch.is_tensor(v) and v.dim()}
    counted = [(key, _IGNORED) for key in _label_keys(batch)]
    masks = [key for key, values in tensors.items() if "mask" in key or values.dtype == torch.bool]
    counted += [(key, 0) for key in sorted(masks, key=lambda key: "loss" not in key)]
    for key, ignored in counted:
        yield from (_Items(key, start, ignored) for start in range(min(tensors[key].dim(), 2)))
    yield _Items()
    for key in (key for key, values in tensors.items() if values.dim() > 1):
        yield from (_Items(key), _Items(key, 1))
