"""The partial gradient of a weight, inside the hand-written backward pass that computes it."""

from __future__ import annotations

from typing import Any

import torch

from backendmap._compat.dispatch import no_torch_function_subclass, view_base
from backendmap.model import signature
from backendmap.parallel.context import operands
from backendmap.parallel.context.state import ContextParallelError

LOCAL_SUM_ERROR = (
    "in the backward pass of an autograd.Function that has a weight, a sum over the tokens is this "
    "rank's alone, and may only be returned as that weight's gradient. Change the tokens' gradient "
    "in a Function of its own, or in a hook, and the weight's after backward()."
)
# Whatever their other operands are, these commute with the sum over the ranks.
_LINEAR = """
    __get__ __getitem__ __iadd__ __isub__ __len__ __neg__ __repr__ __setitem__ add_ bfloat16 chunk
    clone contiguous copy_ detach dim double expand expand_as flatten float half is_contiguous mean
    narrow neg numel permute reshape reshape_as size split squeeze stride sub_ sum sum_to_size t to
    transpose type type_as unflatten unsqueeze view view_as
"""
_PRODUCTS = ("mul", "matmul", "mm", "bmm", "einsum", "linear", "outer", "rmul", "imul", "rmatmul")
_QUOTIENTS = ("div", "truediv", "itruediv")
_SUMS = ("add", "sub", "cat", "stack")


class LocalSum(torch.Tensor):
    """A sum over this rank's tokens, to which the other ranks' are added later."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        are_sums = [isinstance(each, cls) for each in signature.tensors_in((args, kwargs))]
        if not _is_linear(name := func.__name__, args, are_sums):
            raise ContextParallelError(
                f"Context parallelism cannot run {name}(): {LOCAL_SUM_ERROR}"
            )
        result = super().__torch_function__(func, types, args, kwargs)
        if operands.is_inplace(name):
            mark_local_sum(args[0])
        return result


def mark_local_sum(tensor: torch.Tensor) -> None:
    """Make a buffer that a local sum was written to a ``LocalSum``, in place, and its base too."""
    with no_torch_function_subclass():
        for written in (tensor, view_base(tensor)):
            if type(written) is torch.Tensor:
                written.__class__ = LocalSum


def _is_linear(name: str, args: Any, are_sums: list[bool]) -> bool:
    bare = name.strip("_")
    if bare in _PRODUCTS or bare in _QUOTIENTS:
        return sum(are_sums) == 1 and (bare in _PRODUCTS or isinstance(args[0], LocalSum))
    return name in _LINEAR.split() or (bare in _SUMS and len(are_sums) > 1 and all(are_sums))
