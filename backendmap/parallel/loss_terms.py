"""Following the scalars that a loss adds up, through the operations of one pass."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from backendmap.model import signature

DIVISIONS = frozenset(("__truediv__", "__itruediv__", "div", "div_", "divide", "true_divide"))
RECIPROCALS = frozenset(("__rdiv__", "__rtruediv__", "reciprocal"))
LINEAR = re.compile(r"_*[ir]?(add|sub|mul|neg)_*")

_SUMS = re.compile(r"(nan|ein)?sum|dot|inner|_*matmul_*")
_NONLINEAR = re.compile(
    r"_*(r?sqrt|exp|log|log1p|log10|r?pow|square|sigmoid|tanh|a?max|a?min|median|prod|var|std"
    r"|logsumexp|(linalg_(vector_)?)?norm)_*"
)


@dataclass(frozen=True, eq=False)
class Term:
    """One of the scalars that a loss adds up.

    Attributes:
        value: what it adds, with its factors and divisors, up to the sign.
        shape: that of the tensor which it is the sum or the mean of. It is empty for any other
            term, such as a fused kernel's.
        class_loss: the arguments, if it is a loss over classes.
        is_penalty: whether it depends on parameters alone.
        is_nonlinear: whether it is a maximum, the root of a mean, or the like.
    """

    value: torch.Tensor
    shape: Sequence[int] = ()
    is_sum: bool = False
    class_loss: dict[str, Any] | None = None
    factors: tuple[Any, ...] = ()
    divisors: tuple[Any, ...] = ()
    is_penalty: bool = False
    is_nonlinear: bool = False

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
        self._terms, self._from_params = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._reciprocals = WeakIdKeyDictionary()

    def get_terms(self, scalar: torch.Tensor) -> list[Term]:
        """Return a scalar's terms; itself, if its origin is unknown."""
        return self._terms.get(scalar) or [Term(scalar.detach().clone())]

    def note(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: torch.Tensor,
        class_loss: dict[str, Any] | None,
    ) -> None:
        """Note one operation."""
        if not (operands := signature.tensors_in(args)):
            return
        if all(map(self._is_from_params, operands)):
            self._from_params[result] = True
        else:
            self._from_params.pop(result, None)
        if not (result.is_floating_point() and self._is_scalar(name, operands[0], result)):
            return
        if name in RECIPROCALS:
            self._reciprocals[result] = operands[0].detach()
        term = Term(result.detach().clone(), class_loss=class_loss)
        if name == "stack":
            self._terms[result] = [term for each in operands for term in self.get_terms(each)]
        elif self._is_from_params(result):
            self._terms[result] = [replace(term, is_penalty=True)]
        elif all(not each.dim() or each in self._terms for each in operands):
            self._terms[result] = self._combine(name, args, operands) or [term]
        else:
            self._terms[result] = [_reduce(term, name, kwargs.get("reduction"), operands[0].shape)]

    def _is_from_params(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self._from_params

    def _is_scalar(self, name: str, operand: torch.Tensor, result: torch.Tensor) -> bool:
        """Whether a result is a scalar or a stack of them, and not the one value of a lone row."""
        if name == "stack" or not result.dim():
            return result.dim() <= 1
        is_reduced = name in ("sum", "mean") and len(operand) > 1
        return result.numel() == 1 and (is_reduced or operand in self._terms)

    def _combine(self, name: str, args: Sequence[Any], operands: list[torch.Tensor]) -> list[Term]:
        """Return the terms of an operation on scalars, if they follow from those of its inputs."""
        terms = [self.get_terms(each) for each in operands]
        scalars = [each.detach() if torch.is_tensor(each) else each for each in args]
        has_mean = [any(term.is_mean for term in each) for each in terms]
        is_known = [any(term.shape or term.is_nonlinear for term in each) for each in terms]
        # The operand with the loss, and not a count or a factor.
        index = is_known.index(True) if any(is_known) else 0
        is_nonlinear = bool(_NONLINEAR.fullmatch(name))
        if name in DIVISIONS and len(args) > 1:
            found, is_nonlinear = [term.divide(scalars[1]) for term in terms[0]], any(has_mean[1:])
        elif LINEAR.fullmatch(name) and "mul" in name and len(args) > 1:
            factor, is_nonlinear = args[1 - index], sum(has_mean) > 1
            if torch.is_tensor(factor) and factor in self._reciprocals:
                found = [term.divide(self._reciprocals[factor]) for term in terms[index]]
            else:
                found = [term.multiply(scalars[1 - index]) for term in terms[index]]
        elif LINEAR.fullmatch(name):
            found = [term for each in terms for term in each]
        elif name == "mean":
            found = [term.multiply(1 / operands[0].numel()) for term in terms[0]]
        else:  # A cast, the sum of a stack, or a guard against NaN.
            found = terms[index] if any(is_known) and name not in RECIPROCALS else []
        return [replace(term, is_nonlinear=True) for term in found] if is_nonlinear else found


def _reduce(term: Term, name: str, reduction: object, shape: Sequence[int]) -> Term:
    """Describe the scalar that an operation has made of a tensor of this shape."""
    if _SUMS.fullmatch(name) or reduction == "sum":
        return replace(term, shape=shape, is_sum=True)
    if name == "mean" or name.endswith("_loss") or reduction:
        return replace(term, shape=shape[:1] if reduction == "batchmean" else shape)
    return replace(term, is_nonlinear=bool(_NONLINEAR.fullmatch(name)))
