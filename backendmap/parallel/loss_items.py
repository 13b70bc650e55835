"""Finding what a loss is a mean over, by watching one pass.

That shows in the targets of its cross-entropy, in the number that it divides by, or in its shape.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import isclose, prod
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from backendmap._compat.autograd import in_custom_function
from backendmap.model import signature
from backendmap.model.integration import get_integration
from backendmap.parallel.loss_terms import (
    ADDITIONS,
    DIVISIONS,
    PRODUCTS,
    RECIPROCALS,
    Term,
    TermTracker,
    get_reduction,
)
from backendmap.parallel.pipeline import shards
from backendmap.parallel.vocab_statistics import IGNORE_INDEX

Batch = dict[str, Any]

_LABELS = re.compile(r"label|target|^y$")
_CLASS_LOSSES = (functional.cross_entropy, functional.nll_loss)


@dataclass(frozen=True)
class Items:
    """What a loss is a mean over.

    Attributes:
        key: the batch's tensor whose elements are the items. None for the rows.
        start: the first position that counts, along the last dimension.
        ignored: the value that does not count, if any.
        class_weights: what each value counts for, if not 1.
        is_sum: whether the loss is no mean at all.
        counted_by: where the loss has a count of its own, which the data may change: in its
            divisor, in that of each of its terms, or in the size of the selection that it is the
            mean of.
    """

    key: str | None = None
    start: int = 0
    ignored: int | None = None
    class_weights: torch.Tensor | None = field(default=None, compare=False)
    is_sum: bool = False
    counted_by: Literal["divisor", "terms", "selection"] | None = field(default=None, compare=False)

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


def count_rows(batch: Mapping[str, Any]) -> int:
    """Return the first size of most of a batch's tensors. One of 1 may be meant for all rows."""
    sizes = [len(tensor) for tensor in signature.tensors_in(dict(batch)) if tensor.dim()]
    named = (batch.get(name) for name in ("input_ids", "labels"))
    first = next((len(each) for each in named if torch.is_tensor(each) and each.dim()), None)
    common = Counter([size for size in sizes if size != 1] or [1]).most_common(1)[0][0]
    return common if first is None else first


def is_empty(loss: torch.Tensor) -> bool:
    """Whether a loss may be one over no items."""
    return not loss.abs() > 0


def _label_keys(batch: Batch) -> list[str]:
    return [key for key in _index_keys(batch) if _LABELS.search(key)]


def _index_keys(batch: Batch) -> list[str]:
    return [k for k, v in batch.items() if torch.is_tensor(v) and v.dim() and v.dtype == torch.long]


def with_some_labels(batch: Batch, items: Items) -> Batch:
    """Give class 0 to labels that are all ignored, and so have no weight, but may give NaN."""
    if items.ignored != IGNORE_INDEX or items.key not in _label_keys(batch):
        return batch
    labels = batch[items.key]
    return batch | {items.key: labels * (labels != IGNORE_INDEX).any()}


class LossObserver(TorchFunctionMode):
    """Notes the losses over classes, and the sums, means and divisions that give a scalar."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._is_causal = any(get_integration(m).shifts_labels(m) for m in model.modules())
        self._losses: list[dict[str, Any]] = []
        # Each with a copy, since the code may go on in place.
        self._sums: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._means: list[tuple[torch.Tensor, Sequence[int]]] = []
        self._divisors: list[Any] = []
        self._quotients: list[torch.Tensor] = []
        self._reciprocals: list[float] = []
        self._selections: set[int] = set()
        # The scalars that come from a sum without a gradient, and those that divide a whole tensor.
        self._counts: dict[int, torch.Tensor] = {}
        self._term_divisors: list[torch.Tensor] = []
        self._tracker = TermTracker()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        # Under vmap a scalar stands for many, and cannot be read afterwards.
        if torch.is_tensor(result) and torch.func.debug_unwrap(result).dim() != result.dim():
            return result
        args = [*args, *(kwargs[key] for key in ("input", "other") if key in kwargs)]
        reduction, class_loss = get_reduction(name, kwargs.get("reduction")), None
        if func in _CLASS_LOSSES:
            self._losses.append(class_loss := {"target": args[1], **kwargs})
        if _is_selection(name, args) and result.dim():
            self._selections.add(len(result))
        if isinstance(result, torch.Tensor) and not in_custom_function():
            self._note_count(name, args, result)
            self._tracker.note(name, args, reduction, result, class_loss)
        # The sum in a fused kernel's Function is of terms that the kernel has divided.
        if not (args and _is_scalar(result)) or (name == "sum" and in_custom_function()):
            return result
        if reduction == "sum":
            self._sums.append((result, result.detach().clone()))
        elif reduction:
            self._means.append((result.detach(), args[0].shape))
        elif name in DIVISIONS and len(args) > 1:
            self._divisors.append(args[1].detach() if torch.is_tensor(args[1]) else args[1])
            self._sums = [each for each in self._sums if each[0] is not result]
            self._quotients.append(result.detach())
        elif name in RECIPROCALS:
            self._divisors.append(args[0].detach())
        elif ADDITIONS.fullmatch(name) or PRODUCTS.fullmatch(name):
            factors = [each for each in args if "mul" in name and isinstance(each, float)]
            self._reciprocals += [1 / factor for factor in factors if 0 < factor < 0.5]
            sums = {id(total) for total, _ in self._sums}
            if {id(each) for each in args if torch.is_tensor(each)} <= sums:
                self._sums.append((result, result.detach().clone()))
        return result

    def _note_count(self, name: str, args: Sequence[Any], result: torch.Tensor) -> None:
        has_count = any(id(each) in self._counts for each in args)
        if not (has_count or name in ("sum", "count_nonzero")):
            return
        if not result.dim() and not result.requires_grad:
            self._counts[id(result)] = result
        elif result.dim() and name in DIVISIONS and len(args) > 1 and id(args[1]) in self._counts:
            self._term_divisors.append(args[1])

    def find_other_items(
        self, batch: Batch, loss: torch.Tensor, options: list[Items]
    ) -> list[Items | None]:
        """Return the items of each term that has none of these options; None if no weight fits."""
        terms = [term for term in self._tracker.get_terms(loss) if term.value != 0]
        is_sum = options[0].is_sum
        found: list[Items | None] = []
        for term in terms:
            is_nonlinear = term.nonlinear_in and _match_shape(batch, term.nonlinear_in)
            # Each micro-batch adds a penalty once more to a sum.
            if is_nonlinear or (term.is_penalty and is_sum):
                found.append(None)
            elif len(terms) > 1:
                items = self._match_term(batch, term)
                if items and set(items).isdisjoint(options):
                    found.append(items[0] if items[0].is_sum == is_sum else None)
        return found

    def _match_term(self, batch: Batch, term: Term) -> list[Items]:
        """Return what a term may be a mean over; none if it has no value for each item."""
        if not term.shape:
            return []
        loss, whole = term.class_loss, _match_shape(batch, term.shape)
        if loss is not None and not loss["target"].is_floating_point():
            whole = _match_target(batch, loss, is_causal=self._is_causal) or whole
        masks = _match_masks(batch, term.shape[0]) if term.shape[0] in self._selections else []
        found = [*masks, *filter(None, [whole])]
        if not (found and term.is_sum):
            return found
        counts = [*map(float, term.divisors), *(1 / float(f) for f in term.factors if f)]
        # Each item may have several features.
        counts += [count / prod(term.shape[2:]) for count in counts]
        divided = [
            option
            for option in (*found, *_list_options(batch))
            if any(isclose(option.count(batch), count, abs_tol=0.01) for count in counts)
        ]
        if not divided and self._term_divisors:
            return []
        # A constant may match a count by chance.
        is_count = divided and any(map(torch.is_tensor, term.divisors))
        return divided if is_count else [*divided, Items(is_sum=True)]

    def find_items(self, batch: Batch, loss: torch.Tensor) -> list[Items]:
        """Return what the loss may be a mean over, the likeliest first."""
        if "num_items_in_batch" in batch:
            given = float(batch["num_items_in_batch"])
            if any(float(divisor) == given for divisor in self._divisors):
                return [Items(is_sum=True)]
        terms = [term for term in self._tracker.get_terms(loss) if not term.is_penalty]
        losses = self._select_losses(batch, terms)
        by_target = [_match_target(batch, each, is_causal=self._is_causal) for each in losses]
        means = [each.get("reduction", "mean") == "mean" for each in losses]
        for each, items, is_mean in zip(losses, by_target, means, strict=True):
            if is_mean and (found := self._match_class_mean(batch, each, items)):
                return found
        options = list(dict.fromkeys([*filter(None, by_target), *_list_options(batch)]))
        if not any(means) and (found := self._match_divisor(batch, options, loss)):
            return found
        largest = min(loss.abs(), max((term.value.abs() for term in terms), default=loss.abs()))
        # The largest mean is the loss, and not a penalty beside a fused kernel's.
        scaled = [(term.value, term.shape) for term in terms if term.is_mean] or self._means
        value, shape = max(scaled, key=lambda mean: mean[0].abs(), default=(0 * loss, ()))
        is_mean = bool(scaled) and not 2 * value.abs() < largest
        keys, is_mean = _label_keys(batch), is_mean or any(means)
        is_sum = any(torch.equal(total.to(loss), loss) for _, total in self._sums)
        # A cast changes the value.
        is_sum |= len(terms) == 1 and terms[0].is_sum and not terms[0].divisors + terms[0].factors
        # The mean over a lone row equals that row's sum.
        is_sum &= [tuple(term.shape) for term in terms if term.is_mean] != [(1,)]
        if is_mean and not (is_sum and loss):
            return self._match_mean(batch, shape)
        quotients = self._quotients + [t.value for t in terms if t.is_sum and t.divisors]
        is_divided = any(2 * each.abs() >= loss.abs() > 0 for each in quotients)
        if (is_divided and not is_sum) or any(_counts_none(each, loss) for each in self._divisors):
            raise _unknown_items("is divided by a number that counts nothing in the batch")
        if found := self._match_terms(batch, options, loss):
            return found
        has_sum = any(2 * total.abs() >= loss.abs() for _, total in self._sums)
        if is_sum or (has_sum and (losses or not keys)):
            return [Items(is_sum=True)]
        if not keys:
            return [Items()]
        return [Items(keys[0], int(self._is_causal and keys[0] != "shift_labels"), IGNORE_INDEX)]

    def _select_losses(self, batch: Batch, terms: list[Term]) -> list[dict[str, Any]]:
        """Return the losses over classes, without those that the loss is known not to add."""
        # A sum over a short vector may hold any of them.
        is_known = all(t.class_loss is not None or _has_positions(batch, t.shape) for t in terms)
        added = {id(term.class_loss) for term in terms}
        return [
            each
            for each in self._losses
            if not each["target"].is_floating_point()
            if not is_known or id(each) in added or each.get("reduction") == "none"
        ]

    def _match_class_mean(
        self, batch: Batch, loss: dict[str, Any], items: Items | None
    ) -> list[Items]:
        """Return the items of a mean over classes; none if each of its other targets counts."""
        target = shards.full_tensor(loss["target"])
        count = int((target != loss.get("ignore_index", IGNORE_INDEX)).sum())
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

    def _match_divisor(self, batch: Batch, options: list[Items], loss: torch.Tensor) -> list[Items]:
        """Return those that are as many as a divisor, which more likely is a tensor than not."""
        divisors = [*sorted(self._divisors, key=torch.is_tensor)[::-1], *self._reciprocals]
        terms = self._tracker.get_terms(loss)
        # A loss that has its own count is no mean over a constant, such as its channels.
        if len(terms) == 1 and terms[0].is_sum and any(map(torch.is_tensor, terms[0].divisors)):
            divisors = [each for each in divisors if torch.is_tensor(each)]
        for divisor in divisors:
            count = 0 if _counts_none(divisor, loss) else float(divisor)
            if found := [o for o in options if isclose(o.count(batch), count, rel_tol=1e-5)]:
                # A constant beside a mean, or beside another divisor, may match by chance.
                is_alone = not self._means and len(self._divisors) == 1 and not self._reciprocals
                is_count = torch.is_tensor(divisor) or is_alone
                return [replace(o, counted_by="divisor") for o in found] if is_count else found
        return []

    def _match_terms(self, batch: Batch, options: list[Items], loss: torch.Tensor) -> list[Items]:
        """Return the items of a sum whose terms were divided by their count; none if by none."""
        counts = [
            each for each in self._term_divisors if abs(float(each) - round(float(each))) < 0.01
        ]
        for divisor in reversed(counts):
            count = 0 if _counts_none(divisor, loss) else round(float(divisor))
            if found := [option for option in options if option.count(batch) == count]:
                return [replace(option, counted_by="terms") for option in found]
        if counts:
            raise _unknown_items("has terms that are divided by a count of nothing in the batch")
        return []

    def _match_mean(self, batch: Batch, shape: Sequence[int]) -> list[Items]:
        """Return the items of a mean over this shape: those of a mask, positions or rows."""
        if not shape:
            return [Items()]
        whole, masks = _match_shape(batch, shape), _match_masks(batch, shape[0])
        is_selected = shape[0] in self._selections
        if not is_selected:
            return [whole] if whole else masks or [Items()]
        if not (found := masks or ([whole] if whole else [])):
            raise _unknown_items("is a mean over elements that none of the batch's masks selects")
        return [replace(each, counted_by="selection") for each in found]


def _counts_none(divisor: Any, loss: torch.Tensor) -> bool:
    """Whether a divisor may be a count of no items, which may have been clamped."""
    return torch.is_tensor(divisor) and float(divisor) <= 1 and is_empty(loss)


def _unknown_items(cause: str) -> ValueError:
    return ValueError(
        f"The loss {cause}, so the micro-batches' weights are unknown. Put the targets or their "
        "mask in the batch, or pass num_items, a function that counts a micro-batch's items."
    )


def _match_masks(batch: Batch, count: int) -> list[Items]:
    """Return the labels and masks that leave in so many elements."""
    return [o for o in _list_options(batch) if o.ignored is not None and o.count(batch) == count]


def _match_shape(batch: Batch, shape: Sequence[int]) -> Items | None:
    """Return the positions of a tensor, or the rows, if a shape begins with those."""
    for key, values in batch.items():
        for start in (0, 1) if torch.is_tensor(values) and values.dim() > 1 else ():
            rows, length = len(values), values.shape[1] - start
            is_grid = tuple(shape[:2]) in ((rows, length), (length, rows))
            if is_grid or tuple(shape[:1]) == (rows * length,):
                return Items(key, start * (values.dim() == 2))
    return Items() if shape[0] == count_rows(batch) else None


def _has_positions(batch: Batch, shape: Sequence[int]) -> bool:
    return bool(shape) and _match_shape(batch, shape) not in (None, Items())


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() == 0


def _is_selection(name: str, args: Sequence[Any]) -> bool:
    """Whether an operation takes the elements at which a mask is true."""
    if name not in ("__getitem__", "masked_select") or len(args) < 2:
        return False
    index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    return isinstance(index, torch.Tensor) and index.dtype == torch.bool


def _match_target(batch: Batch, loss: dict[str, Any], *, is_causal: bool) -> Items | None:
    """Return which of the batch's elements a loss has had for its targets, if that shows."""
    target = shards.full_tensor(loss["target"]).flatten()
    ignored = loss.get("ignore_index", IGNORE_INDEX)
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
                return Items(key, start, ignored, loss.get("weight"))
    # In another order, or several times each, as for several heads.
    for key, start in product(labels, (0, 1)):
        values = batch[key][..., start:].flatten().to(target.device)
        times = len(target) // max(len(values), 1)
        if times and torch.equal(values.repeat(times).sort().values, target.sort().values):
            return Items(key, start, ignored, loss.get("weight"))
    return None


def _list_options(batch: Batch) -> Iterator[Items]:
    """Yield what a loss may be divided by, the likeliest first."""
    tensors = {k: v for k, v in batch.items() if torch.is_tensor(v) and v.dim()}
    counted = [(key, IGNORE_INDEX) for key in _label_keys(batch)]
    masks = [key for key, values in tensors.items() if "mask" in key or values.dtype == torch.bool]
    counted += [(key, 0) for key in sorted(masks, key=lambda key: "loss" not in key)]
    for key, ignored in counted:
        yield from (Items(key, start, ignored) for start in range(min(tensors[key].dim(), 2)))
    yield Items()
    for key in (key for key, values in tensors.items() if values.dim() > 1):
        yield from (Items(key), Items(key, 1))
