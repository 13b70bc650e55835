"""Weighting the micro-batches' losses, so that they add up to the loss of the whole batch.

A mean needs the weight of its share of the items. What the model counts as an item is seen in its
first loss. Each later loss is held to that, by the count that autograd has saved.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from backendmap._compat.compile import running_eagerly
from backendmap._compat.graph import output_shape, saved_divisor, saved_total_weight
from backendmap.distributed import collectives
from backendmap.distributed.late_checks import LateChecks
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.parallel.loss_items import Batch, Items, LossObserver, is_empty, with_some_labels

# How many operations before a loss its mean, or its division, is looked for.
_DEPTH = 8
_CURE = "Pass num_items, a function that counts a micro-batch's items"


@dataclass
class _Findings:
    """What one model's losses have shown, by the batch's keys and the loss function's code.

    Attributes:
        options: what the items may be.
        counted: the kinds of call whose loss has counted just as many items.
        others: the items of the loss's further terms, such as a z-loss, where they are others;
            None for a term that no weight fits.
    """

    options: dict[object, list[Items]] = field(default_factory=dict)
    counted: set[object] = field(default_factory=set)
    others: dict[object, list[Items | None]] = field(default_factory=dict)
    late: LateChecks = field(default_factory=LateChecks)


_findings: WeakKeyDictionary[nn.Module, _Findings] = WeakKeyDictionary()


def raise_late_error(model: nn.Module) -> None:
    """Raise if an accelerator has found, since, that an earlier call's weights were wrong."""
    if model in _findings and (error := _findings[model].late.find_error(wait=False)):
        raise error


class LossWeights:
    """The weights of one replica's micro-batches, for gradients that are averaged over replicas.

    Args:
        has_loss: False on a rank that lacks a pipeline's last stage, and so never comes to a loss.

    Attributes:
        error: one that only this replica may have found, for all ranks to raise after the passes.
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
        self._findings = _findings.setdefault(model, _Findings())
        self._known, self._counts = self._findings.options, torch.zeros(0, device="cpu")
        self.error: ValueError | None = None
        while isinstance(loss_fn, partial):
            loss_fn = loss_fn.func
        self._kind = frozenset(batches[0]), getattr(loss_fn, "__code__", type(loss_fn))
        self._weights: torch.Tensor | None = None
        self._items, self._has_weighted = Items(), False
        self._may_observe = has_loss and num_items is None

    def run(self, compute_loss: Callable[[Batch], torch.Tensor], index: int) -> torch.Tensor:
        """Collective over the replicas, the first time: return a micro-batch's weighted loss."""
        if len(self._batches) * self._dims.size("dp") == 1:
            return compute_loss(self._batches[0])
        batch, options, has_none = self._batches[index], self._known.get(self._kind, []), False
        if is_observed := self._may_observe and self._is_open(options):
            with LossObserver(self._model) as observer, running_eagerly():
                loss = compute_loss(batch)
            try:
                with torch.no_grad():
                    found = observer.find_items(batch, loss)
                    others = observer.find_other_items(batch, loss, found)
            except ValueError as error:
                self._fail(error)
                found, others = [], []
            # A loss over no items allows only a guess.
            if has_none := is_empty(loss):
                options = options or found
            else:
                options = self._known[self._kind] = [o for o in options if o in found] or found
                self._findings.others[self._kind] = others
        else:
            loss = compute_loss(with_some_labels(batch, options[0]) if options else batch)
        if self._weights is None or not (self._has_weighted or self._dims.size("dp") > 1):
            self._items = options[0] if options else Items()
            self._weights = self._compute_weights(self._items, loss)
        elif not has_none and self._is_disproved(options):
            cause = "The first micro-batch has left open what the loss is a mean over"
            self._fail(
                ValueError(
                    f"{cause}, and a later one shows that it got a wrong weight. {_CURE}; or call "
                    "zero_grad() and repeat this call."
                )
            )
        self._has_weighted |= not has_none
        nodes = _find_last_nodes(loss)
        if is_observed or (self._may_observe and self._kind in self._findings.counted):
            is_right = _has_count(nodes, self._items, self._counts[index])
            self._check_count(is_right, is_observed=is_observed)
        return _apply_weight(loss, nodes, self._items, self._weights[index])

    def _is_open(self, options: list[Items]) -> bool:
        """Whether the items are unknown, or autograd does not show the loss's own count."""
        if not options or self._differ(options):
            return True
        return options[0].counted_by is not None and self._kind not in self._findings.counted

    def _check_count(self, is_right: torch.Tensor | None, *, is_observed: bool) -> None:
        counted = self._findings.counted
        if is_observed:
            has_count = is_right is not None and bool(is_right) and not self._items.is_sum
            (counted.add if has_count else counted.discard)(self._kind)
        elif is_right is not None and not is_right.is_cpu:
            self._findings.late.add(is_right, _judge_count)
        elif is_right is not None and (error := _judge_count(bool(is_right))):
            self._fail(error)

    def _fail(self, error: ValueError) -> None:
        if self._dims.size("dp") == 1:
            raise error
        self.error = self.error or error

    def _is_disproved(self, options: list[Items]) -> bool:
        """Whether the weights in use are not those that these items give."""
        is_other = bool(options) and self._items not in options
        return is_other and self._differ([self._items, options[0]])

    def _differ(self, options: list[Items]) -> bool:
        """Whether it matters, in this step, which of these the items are."""
        if len(options) == 1 or any(each.is_sum for each in options):
            return len(options) > 1
        counts = [[float(each.count(batch)) for batch in self._batches] for each in options]
        return any(each != counts[0] for each in counts)

    def _compute_weights(self, items: Items, loss: torch.Tensor) -> torch.Tensor:
        dims, dtype = self._dims, torch.promote_types(loss.dtype, torch.float32)

        def count_each(count: Callable[[Batch], Any]) -> torch.Tensor:
            return torch.stack([_to_tensor(count(b), dtype, loss.device) for b in self._batches])

        counts = self._counts = count_each(self._num_items or items.count)
        terms = self._findings.others.get(self._kind, []) if self._may_observe else []
        others, other_counts = list(filter(None, terms)), counts
        if others:
            other_counts = count_each(lambda batch: sum(each.count(batch) for each in others))
        stacked = torch.stack([counts, other_counts])
        totals = stacked.sum(1, keepdim=True)
        if dims.size("dp") > 1:
            totals = collectives.all_reduce(totals.to(dims.device), dims.group("dp"))
        shares, other_shares = stacked / totals.to(loss.device).clamp(min=torch.finfo(dtype).tiny)
        if None in terms or (others and counts.is_cpu):
            _judge_terms(None not in terms and torch.allclose(shares, other_shares))
        elif others:
            self._findings.late.add(torch.isclose(shares, other_shares).all(), _judge_terms)
        if self._num_items is None and items.is_sum:
            return torch.full_like(counts, dims.size("dp"))
        return shares * dims.size("dp")


def _judge_terms(has_one_weight: bool) -> None:
    if not has_one_weight:
        warnings.warn(
            "The micro-batches' losses do not add up to the whole batch's: a term of the loss, "
            "such as a z-loss or a root, is no mean over the same items as the rest. Average all "
            f"terms over the same items. Or {_CURE.lower()}, to weight all terms by those.",
            stacklevel=1,
        )


def _judge_count(is_right: bool) -> ValueError | None:
    if is_right:
        return None
    return ValueError(
        "A micro-batch's loss has left out targets that the first one counted, so its "
        f"gradients have a wrong weight. {_CURE}, or mask the labels in the batch itself."
    )


def _find_last_nodes(loss: torch.Tensor) -> list[Any]:
    found: dict[Any, None] = {}
    nodes: list[Any] = [loss.grad_fn]
    for _ in range(_DEPTH):
        nodes = [node for node in dict.fromkeys(nodes) if node is not None and node not in found]
        found |= dict.fromkeys(nodes)
        nodes = [source for node in nodes for source, _ in node.next_functions]
    return list(found)


def _has_count(nodes: list[Any], items: Items, count: torch.Tensor) -> torch.Tensor | None:
    """Return whether the loss has counted a multiple of so many items, if it has counted any."""
    found = None
    # A divisor often has an epsilon added.
    slack = 0.5 / count if items.counted_by == "divisor" else 1e-6
    for total in filter(torch.is_tensor, (_read_count(node, items) for node in nodes)):
        eps = torch.finfo(total.dtype if total.is_floating_point() else count.dtype).eps
        # A scalar on the CPU stays there, since its copy would wait for the device.
        times = total.detach().to(count.dtype) / count
        error = (times - times.round().clamp(min=1)).abs()
        # No items, or a count beyond float16, give NaN.
        is_right = ~(error > 2 * eps * times + slack) | (count == 0)
        found = is_right if found is None else found | is_right
    return found


def _read_count(node: Any, items: Items) -> torch.Tensor | None:
    """Return the number of items that one of a loss's last operations has had, if it shows."""
    if items.counted_by == "divisor":
        return saved_divisor(node)
    if items.counted_by == "terms":
        return None
    total = saved_total_weight(node)
    if total is not None or items.counted_by is None or output_shape(node, 0):
        return total
    # A reduction to a scalar has the selection as its input.
    source, index = next(iter(node.next_functions), (None, 0))
    shape = [] if source is None else output_shape(source, index)
    return torch.tensor(shape[0], device="cpu") if shape else None


def _apply_weight(
    loss: torch.Tensor, nodes: list[Any], items: Items, weight: torch.Tensor
) -> torch.Tensor:
    """Return their product. A mean over no items is 0 / 0, whose value and gradient become 0."""
    has_items, by_terms = weight > 0, items.counted_by == "terms"

    def drop_gradients(gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
        return tuple(
            torch.where(has_items, g, 0) if g is not None and (by_terms or not g.dim()) else g
            for g in gradients
        )

    for node in nodes:
        if node.name().startswith(("DivBackward", "MulBackward")):
            node.register_hook(drop_gradients)
    return torch.where(has_items, loss * weight, 0)


def _to_tensor(count: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if isinstance(count, torch.Tensor):
        return count.detach().reshape(()).to(device, dtype)
    return torch.full((), count, dtype=dtype, device=device)
