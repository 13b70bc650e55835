"""Following the scalars that a loss adds up, through the operations of one pass."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from backendmap.model import signature

DIVISIONS = frozenset(("__truediv__", "__itruediv__", "div", "div_", "divide", "true_divide"))
RECIPROCALS = frozenset(("__rdiv__", "__rtruediv__", "reciprocal"))
ADDITIONS = re.compile(r"_*[ir]?(add|sub|neg)_*")
PRODUCTS = re.compile(r"_*[ir]?mul(tiply)?_*")

_STACKS = frozenset(("stack", "cat"))
_DOTS = frozenset(("dot", "matmul", "__matmul__"))
# These leave a scalar's value as it is.
_CASTS = re.compile(
    r"to|float|double|type_as|clone|(un)?squeeze|reshape|view|__getitem__|nan_to_num|sum|mean"
    r"|detach"
)
_NONLINEAR = re.compile(
    r"_*(r?sqrt|exp|log(1p|2|10)?|r?pow|square|sigmoid|tanh|a?max|a?min|median|prod|var|std"
    r"|logsumexp|(linalg_(vector_)?)?norm)_*"
)
# A recurrence on scalars may double the terms at each step.
_MAX_TERMS = 32


def get_reduction(name: str, reduction: str | None) -> str | None:
    """Return "sum", "mean" or another ``reduction`` of torch's, for an operation that has one."""
    if name == "sum":
        return name
    return reduction or ("mean" if name == "mean" or name.endswith("_loss") else None)


@dataclass(frozen=True, eq=False)
class Term:
    """One of the scalars that a loss adds up.

    Attributes:
        value: what it adds, with its factors and divisors, up to the sign.
        shape: that of the tensor which it is the sum or the mean of. It is empty for any other
            term, such as a fused kernel's.
        class_loss: the arguments, if it is a loss over classes.
        is_penalty: whether it depends on parameters alone.
        nonlinear_in: the shape of the tensor whose maximum it is, the root of whose mean, or so.
    """

    value: torch.Tensor
    shape: Sequence[int] = ()
    is_sum: bool = False
    class_loss: dict[str, Any] | None = None
    factors: tuple[Any, ...] = ()
    divisors: tuple[Any, ...] = ()
    is_penalty: bool = False
    nonlinear_in: Sequence[int] = ()

    @property
    def is_mean(self) -> bool:
        return bool(self.shape) and not self.is_sum

    def multiply(self, factor: Any) -> Term:
        return replace(self, value=self.value * factor, factors=(*self.factors, factor))

    def divide(self, divisor: Any) -> Term:
        return replace(self, value=self.value / divisor, divisors=(*self.divisors, divisor))


class TermTracker:
    """Knows the terms of each scalar that the operations which it is told of have made."""

    def __init__(self) -> None:
        # A stack of scalars has the terms of all of them.
        self._terms, self._from_params = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # For the result of ``1 / count``, that count.
        self._denominators = WeakIdKeyDictionary()

    def get_terms(self, scalar: torch.Tensor) -> list[Term]:
        """Return a scalar's terms; itself, if its origin is unknown."""
        return self._terms.get(scalar) or [Term(scalar.detach().clone())]

    def note(
        self,
        name: str,
        args: Sequence[Any],
        reduction: str | None,
        result: torch.Tensor,
        class_loss: dict[str, Any] | None,
    ) -> None:
        """Note one operation, with what `get_reduction` says of it."""
        if not (operands := signature.tensors_in(args)):
            return
        if all(map(self._is_from_params, operands)) and not re.search("^new_|_like$", name):
            self._from_params[result] = True
        else:
            self._from_params.pop(result, None)
        if not result.is_floating_point():
            return
        if result.dim() == 1 and (found := self._stack(name, operands)):
            self._terms[result] = found
        elif self._is_scalar(name, operands[0], result):
            term = Term(result.detach().clone(), class_loss=class_loss)
            if self._is_from_params(result):
                found = [replace(term, is_penalty=True)]
            else:
                found = self._find_terms(term, name, args, reduction, operands)
            self._terms[result] = found if 0 < len(found) <= _MAX_TERMS else [term]
            if name in RECIPROCALS:
                self._denominators[result] = operands[0].detach()

    def _is_from_params(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self._from_params

    def _is_scalar(self, name: str, operand: torch.Tensor, result: torch.Tensor) -> bool:
        """Whether a result is a scalar, and not the one value of a lone row."""
        if not result.dim():
            return True
        is_reduced = name in ("sum", "mean") and operand.dim() and len(operand) > 1
        is_cast = operand in self._terms and name not in _STACKS
        return result.numel() == 1 and bool(is_reduced or is_cast)

    def _stack(self, name: str, operands: list[torch.Tensor]) -> list[Term]:
        """Return the terms of a stack of means, which may be weighted. Sums may be one a row."""
        known = [self._terms.get(each, []) for each in operands]
        if name in _STACKS:
            has_means = all(any(term.is_mean for term in terms) for terms in known)
            return [term for terms in known for term in terms] if has_means else []
        stacks = [terms for terms, each in zip(known, operands, strict=True) if each.numel() > 1]
        return max(stacks, key=len, default=[]) if PRODUCTS.fullmatch(name) else []

    def _find_terms(
        self,
        term: Term,
        name: str,
        args: Sequence[Any],
        reduction: str | None,
        operands: list[torch.Tensor],
    ) -> list[Term]:
        """Return the terms of a scalar result, which is this term if nothing more is known."""
        first, shape = operands[0], operands[0].shape
        if first in self._terms and first.numel() == 1 and _CASTS.fullmatch(name):
            return self.get_terms(first)
        if first in self._terms and name in ("sum", "mean"):
            factor = 1 / len(first) if name == "mean" else 1
            return [each.multiply(factor) for each in self.get_terms(first)]
        if name in _DOTS and (stacks := [each for each in operands if each in self._terms]):
            return self.get_terms(stacks[0])
        if all(not t.dim() or (t.numel() == 1 and t in self._terms) for t in operands):
            return self._combine(term, name, args, operands)
        if reduction == "sum":
            return [replace(term, shape=shape, is_sum=True)]
        if reduction:
            return [replace(term, shape=shape[:1] if reduction == "batchmean" else shape)]
        return [replace(term, nonlinear_in=shape)] if _NONLINEAR.fullmatch(name) else []

    def _combine(
        self, term: Term, name: str, args: Sequence[Any], operands: list[torch.Tensor]
    ) -> list[Term]:
        """Return the terms of an operation on scalars."""
        if len(args) > 1 and PRODUCTS.fullmatch(name):
            loss, factor = sorted(args[:2], key=self._rank_as_factor)
            if torch.is_tensor(factor) and factor in self._denominators:
                return [each.divide(self._denominators[factor]) for each in self.get_terms(loss)]
            return self._scale(Term.multiply, loss, factor)
        if len(args) > 1 and name in DIVISIONS:
            return self._scale(Term.divide, *args[:2]) if torch.is_tensor(args[0]) else []
        terms = [each for operand in operands for each in self.get_terms(operand)]
        if _NONLINEAR.fullmatch(name):
            shape = max(tuple(each.nonlinear_in or each.shape) for each in terms)
            return [replace(term, nonlinear_in=shape)]
        return terms if ADDITIONS.fullmatch(name) else []

    def _scale(
        self, apply: Callable[[Term, Any], Term], loss: torch.Tensor, other: Any
    ) -> list[Term]:
        """Multiply or divide a scalar's terms. By a mean, that is not linear."""
        terms = self.get_terms(loss)
        if torch.is_tensor(other):
            if means := [each.shape for each in self.get_terms(other) if each.is_mean]:
                terms = [replace(each, nonlinear_in=means[0]) for each in terms]
            other = other.detach()
        return [apply(each, other) for each in terms]

    def _rank_as_factor(self, operand: Any) -> tuple[bool, ...]:
        """Order the operands of a product, so that the loss comes before its factor."""
        if not torch.is_tensor(operand):
            return (True,)
        has_shape = any(term.shape for term in self.get_terms(operand))
        return False, self._is_from_params(operand), not operand.requires_grad, not has_shape
