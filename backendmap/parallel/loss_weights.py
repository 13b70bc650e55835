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
_CLASS_LOSSES = (functional.cross_entropy, functional.nll_loss)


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
        self._items = _Items()
        self._may_observe = has_loss and num_items is None

    def run(self, compute_loss: Callable[[Batch], torch.Tensor], index: int) -> torch.Tensor:
        """Collective over the replicas, the first time: return a micro-batch's weighted loss."""
        if len(self._batches) * self._dims.size("dp") == 1:
            return compute_loss(self._batches[0])
        batch = _with_some_labels(self._batches[index])
        options = self._known.get(self._kind, [])
        if self._may_observe and (not options or self._differ(options)):
            with _LossObserver() as observer, running_eagerly():
                loss = compute_loss(batch)
            with torch.no_grad():
                found = observer.find_items(self._model, batch, loss)
            options = self._known[self._kind] = [o for o in options if o in found] or found
        else:
            loss = compute_loss(batch)
        if self._weights is None:
            self._items = options[0] if options else _Items()
            self._weights = self._compute_weights(self._items, loss)
        elif options and self._items not in options and self._differ([self._items, options[0]]):
            raise ValueError(
                "The first micro-batch has left open what the loss is a mean over, and a later one "
                "shows that it got a wrong weight. Pass num_items, a function that counts a "
                "micro-batch's items; or call zero_grad() and repeat this call."
            )
        weight = self._weights[index]
        # A mean over no labels is NaN.
        return torch.where(weight > 0, loss * weight, 0)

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
        if self._num_items is None and items.is_sum:
            return torch.full_like(counts, dims.size("dp"))
        total = counts.sum()
        if dims.size("dp") > 1:
            total = collectives.all_reduce(total.to(dims.device), dims.group("dp")).to(loss.device)
        return counts * dims.size("dp") / total.clamp(min=torch.finfo(dtype).tiny)


def _to_tensor(count: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if isinstance(count, torch.Tensor):
        return count.detach().reshape(()).to(device, dtype)
    return torch.full((), count, dtype=dtype, device=device)


def _label_keys(batch: Batch) -> list[str]:
    return [key for key in _index_keys(batch) if _LABELS.search(key)]


def _index_keys(batch: Batch) -> list[str]:
    return [k for k, v in batch.items() if torch.is_tensor(v) and v.dim() and v.dtype == torch.long]


def _with_some_labels(batch: Batch) -> Batch:
    """Give class 0 to labels that are all ignored. They have no weight, and then give no NaN."""
    keys = _label_keys(batch)
    if len(keys) != 1 or "num_items_in_batch" in batch:
        return batch
    labels = batch[keys[0]]
    return batch | {keys[0]: labels * (labels != _IGNORED).any()}


class _LossObserver(TorchFunctionMode):
    """Notes the losses over classes, and the sums, means and divisions that give a scalar."""

    def __init__(self) -> None:
        super().__init__()
        self._losses: list[dict[str, Any]] = []
        self._sums: list[torch.Tensor] = []
        self._means: list[tuple[torch.Tensor, Sequence[int]]] = []
        self._divisors: list[Any] = []
        self._quotients: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if func in _CLASS_LOSSES:
            self._losses.append({"target": args[1], **kwargs})
        if not (args and _is_scalar(result)):
            return result
        if name == "sum" or kwargs.get("reduction") == "sum":
            self._sums.append(result.detach())
        elif name == "mean" or name.endswith("_loss") or kwargs.get("reduction"):
            self._means.append((result.detach(), args[0].shape))
        elif name in _DIVISIONS and len(args) > 1:
            self._divisors.append(args[1].detach() if torch.is_tensor(args[1]) else args[1])
            self._quotients.append(result.detach())
        return result

    def find_items(self, model: nn.Module, batch: Batch, loss: torch.Tensor) -> list[_Items]:
        """Return what the loss may be a mean over, the likeliest first."""
        if "num_items_in_batch" in batch:
            given = float(batch["num_items_in_batch"])
            if any(float(divisor) == given for divisor in self._divisors):
                return [_Items(is_sum=True)]
        losses = [each for each in self._losses if not each["target"].is_floating_point()]
        by_target = [_match_target(batch, each) for each in losses]
        means = [each.get("reduction", "mean") == "mean" for each in losses]
        for each, items, is_mean in zip(losses, by_target, means, strict=True):
            if is_mean and items is not None:
                return [items]
            if is_mean and not _counts_all(each):
                raise _unknown_items("is a mean over targets that are none of the batch's tensors")
        options = list(dict.fromkeys([*filter(None, by_target), *_list_options(batch)]))
        for divisor in map(float, reversed([] if any(means) else self._divisors)):
            found = [each for each in options if isclose(each.count(batch), divisor, rel_tol=1e-5)]
            if found and divisor:
                return found
        if loss and any(torch.equal(total.to(loss), loss) for total in self._sums):
            return [_Items(is_sum=True)]
        # The largest mean is the loss, and not a penalty beside a fused kernel's.
        value, shape = max(self._means, key=lambda mean: mean[0].abs(), default=(0 * loss, ()))
        is_mean, keys = bool(2 * value.abs() >= loss.abs()) or any(means), _label_keys(batch)
        is_causal = any(get_integration(m).shifts_labels(m) for m in model.modules())
        if not is_mean and any(2 * each.abs() >= loss.abs() > 0 for each in self._quotients):
            raise _unknown_items("is divided by a number that counts nothing in the batch")
        if is_mean or not keys:
            return [_match_shape(batch, shape)]
        return [_Items(keys[0], int(is_causal and keys[0] != "shift_labels"), _IGNORED)]


def _unknown_items(cause: str) -> ValueError:
    return ValueError(
        f"The loss {cause}, so the micro-batches' weights are unknown. Put the targets or their "
        "mask in the batch, or pass num_items, a function that counts a micro-batch's items."
    )


def _match_shape(batch: Batch, shape: Sequence[int]) -> _Items:
    """Return the items of a mean over this shape: positions, if it has a tensor's; else rows."""
    for key, values in batch.items():
        for start in (0, 1) if torch.is_tensor(values) and values.dim() > 1 else ():
            rows, length = len(values), values.shape[1] - start
            if tuple(shape[:2]) == (rows, length) or tuple(shape[:1]) == (rows * length,):
                return _Items(key, start * (values.dim() == 2))
    return _Items()


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() == 0


def _counts_all(loss: dict[str, Any]) -> bool:
    target = shards.full_tensor(loss["target"])
    return loss.get("weight") is None and bool((target != loss.get("ignore_index", _IGNORED)).all())


def _match_target(batch: Batch, loss: dict[str, Any]) -> _Items | None:
    """Return which of the batch's elements a loss has had for its targets, if that shows."""
    target, ignored = (
        shards.full_tensor(loss["target"]).flatten(),
        loss.get("ignore_index", _IGNORED),
    )
    labels = _label_keys(batch)
    for key in (*labels, *(key for key in _index_keys(batch) if key not in labels)):
        values = batch[key].to(target.device)
        padded = functional.pad(values[..., 1:], (0, 1), value=ignored)
        for start, option in ((1, padded), (1, values[..., 1:]), (0, values)):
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
    counted += [(key, 0) for key in sorted(tensors, key=lambda k: "loss" not in k) if "mask" in key]
    for key, ignored in counted:
        yield from (_Items(key, start, ignored) for start in range(min(tensors[key].dim(), 2)))
    yield _Items()
    for key in (key for key, values in tensors.items() if values.dim() > 1):
        yield from (_Items(key), _Items(key, 1))
