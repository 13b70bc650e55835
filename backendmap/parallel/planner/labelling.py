"""How the result of an operation is sharded, given how its operands are, and what it computes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from backendmap.parallel.planner.sharding import Fractions, Label, Role
from backendmap.parallel.sequence import op_rules

aten = torch.ops.aten
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm"}
_COPIES = {"_to_copy", "clone", "native_dropout"}
_LEAVES_BLOCK = Role.ROW, Role.GATHERED, Role.HEAD, Role.ADAPTER


class Operand(NamedTuple):
    """A tensor, with the label of its storage.

    Attributes:
        is_expanded: whether it has more elements than its storage.
    """

    label: Label
    numel: int
    is_expanded: bool = False


def is_product(func: Any) -> bool:
    return func.overloadpacket.__name__ in _PRODUCTS


def find_exit(func: Any, operands: Sequence[Operand]) -> Label | None:
    """Return the label of the weight, if this is a product or lookup whose result is unsharded."""
    if not (is_product(func) or func is aten.embedding.default):
        return None
    labels = [each.label for each in operands]
    if any(each.has_rows and each.tp for each in labels):
        labels = [e._replace(role=Role.ROW) if e.role is Role.EXPERTS else e for e in labels]
    return next((each for each in labels if each.role in _LEAVES_BLOCK), None)


def merge(operands: Sequence[Operand]) -> Label:
    """Return the label of work on these operands: it is divided as finely as any of them."""
    labels = [each.label for each in operands]
    tp = min((each.tp for each in labels if each.tp), default=None, key=sum)
    return Label(
        any(each.has_rows for each in labels),
        tp,
        tp is None and any(each.is_sp for each in labels),
        any(each.is_cp for each in labels),
        max((each.experts for each in labels), default=0),
    )


def label_result(
    func: Any,
    operands: Sequence[Operand],
    result: torch.Tensor,
    by_heads: Mapping[Fractions, Fractions],
    *,
    has_rows: bool,
    length: int | None,
) -> Label:
    """Return the label of a result in a forward pass.

    Args:
        by_heads: see `ShardedModel`.
        has_rows: whether its size shows that it grows with the batch.
        length: that of the sequence, if context parallelism is on.
    """
    label = merge(operands)
    is_square = result.shape[-2:] == (length, length)
    if is_square and (result.dim() == 4 or func is aten.bmm.default):
        return label._replace(has_rows=label.has_rows or has_rows, role=Role.PAIRS)
    if not (has_rows or label.has_rows):  # Such as autocast's copy of a weight.
        return max(operands, key=lambda each: each.numel).label if operands else label
    label = label._replace(has_rows=True)
    if (weight := find_exit(func, operands)) is not None:
        is_summed = weight.role is Role.ROW or func is aten.embedding.default
        role = Role.LOGITS if weight.role is Role.HEAD and not is_summed else None
        return label._replace(tp=None, is_sp=is_summed and weight.tp is not None, role=role)
    if label.tp and any(each.is_expanded for each in operands):
        label = label._replace(tp=by_heads.get(label.tp, label.tp))
    if label.is_sp and not (func.overloadpacket.__name__ in _COPIES or op_rules.get_rule(func)):
        label = label._replace(is_sp=False)
    is_logits = any(
        each.label.role is Role.LOGITS and 2 * result.numel() >= each.numel for each in operands
    )
    return label._replace(role=Role.LOGITS) if is_logits else label


def label_gradient(
    func: Any, operands: Sequence[Operand], numel: int, forward: Sequence[Operand]
) -> Label:
    """Return the label of a result in a backward pass. A gradient is sharded as its value is.

    Args:
        forward: the operands, and then the results, of the operation that is differentiated.
    """
    # Autograd adds up a value's gradients while the node that made the last one is running.
    candidates = (*operands, *forward) if func is aten.add.Tensor else (*forward, *operands)
    return next((each.label for each in candidates if each.numel == numel), merge(operands))


def count_flops(func: Any, operands: Sequence[torch.Tensor], made: Sequence[torch.Tensor]) -> int:
    """Return the floating-point operations of a product or a convolution, and 0 for others."""
    if is_product(func):
        left, right = operands[1:3] if "add" in func.__name__ else operands[:2]
        return 2 * left.numel() * right.shape[-1]
    if func is aten.convolution.default:
        return 2 * made[0].numel() * prod(operands[1].shape[1:])
    if func is aten.convolution_backward.default:
        return 4 * operands[0].numel() * prod(operands[2].shape[1:])
    return 0
