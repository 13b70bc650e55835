"""Correcting the sizes that a block's code takes from its input, which no attribute can change.

``y.view(B, T, C)``, with ``C`` from ``x.shape``, asks for the whole width of a rank's part.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from backendmap._compat.dispatch import is_mode_active, remove_mode
from backendmap.distributed.partition import DimPartition

SPLIT = "split"

_RESHAPES = (torch.Tensor.view, torch.Tensor.reshape, torch.reshape)
_SPLITS = (torch.Tensor.split, torch.split)


class ReshapeMode(TorchFunctionMode):
    """Acts on a reshape only if it would fail, and only by a rule.

    Args:
        rules: for a reshape from 3 to 4 dimensions, "3>4" and the one that counts heads. With the
            key "split", a fused column's output may be split by its whole segments.
        ratios: this rank's heads and all heads; likewise for KV heads.
        learn: to make the rules that are missing: picks one of the dimensions that would do.
    """

    def __init__(
        self,
        rules: dict[str, int],
        ratios: Sequence[tuple[int, int]],
        fused: Sequence[tuple[DimPartition, list[int]]],
        position: int,
        learn: Callable[[list[int]], int] | None = None,
    ) -> None:
        super().__init__()
        self._rules, self._ratios, self._learn = rules, ratios, learn
        self._fused = [(whole, list(map(len, cut.ranges[position]))) for cut, whole in fused]

    def start(self) -> None:
        if not is_mode_active(self):
            self.__enter__()

    def stop(self) -> None:
        """Leave the stack of modes, unless autograd has dropped this one already."""
        remove_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RESHAPES and len(args) > 1:
            sizes = args[1] if isinstance(args[1], tuple | list) else args[1:]
            if all(type(size) is int and size > 0 for size in sizes):
                args = args[0], self._reshaped(args[0], list(sizes))
        elif func in _SPLITS and len(args) > 1:
            dim = args[2] if len(args) > 2 else kwargs.get("dim", 0)
            args = args[0], self._split(args[0].shape[dim], args[1]), *args[2:]
        return func(*args, **kwargs)

    def _reshaped(self, tensor: torch.Tensor, sizes: list[int]) -> list[int]:
        asked, held = prod(sizes), tensor.numel()
        if asked == held or not any(asked * own == held * whole for own, whole in self._ratios):
            return sizes
        key = f"{tensor.dim()}>{len(sizes)}"
        if self._learn is not None and key not in self._rules:
            same = [a == b for a, b in zip(sizes, tensor.shape, strict=False)]
            first = [*same, False].index(False)
            fitting = [d for d in range(first, len(sizes)) if sizes[d] * held % asked == 0]
            counting = [d for d in fitting if any(sizes[d] == whole for _, whole in self._ratios)]
            if fitting:
                self._rules[key] = self._learn(counting or fitting)
        if self._rules.get(key, len(sizes)) < len(sizes):
            sizes[self._rules[key]] = -1
        return sizes

    def _split(self, length: int, asked: Any) -> Any:
        if self._learn is None and SPLIT not in self._rules:
            return asked
        for whole, own in self._fused:
            sizes = list(asked) if isinstance(asked, tuple | list) else [asked] * len(whole)
            if length == sum(own) and sizes == whole != own:
                self._rules[SPLIT] = 0
                return own
        return asked
