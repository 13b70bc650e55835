"""Correcting the sizes that a block's code takes from its input, which no attribute can change.

``y.view(B, T, C)``, with ``C`` from ``x.shape``, asks a local shard for the global width.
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
    """Corrects a reshape or split of a local shard, only if it would fail and only by a rule.

    Args:
        rules: for a reshape from 3 to 4 dimensions, the key "3>4" and the dimension that counts
            heads. With the key "split", a fused column's output may be split by its global segment
            lengths.
        ratios: the local and the global number of heads; likewise for KV heads.
        fused: the partition and the global segment lengths of each fused column layer.
        learn: if given, missing rules are added: it picks one of the dimensions that would fit.
    """

    def __init__(
        self,
        rules: dict[str, int],
        ratios: Sequence[tuple[int, int]],
        fused: Sequence[tuple[DimPartition, list[int]]],
        group_rank: int,
        learn: Callable[[list[int]], int] | None = None,
    ) -> None:
        super().__init__()
        self._rules, self._ratios, self._learn = rules, ratios, learn
        self._fused = [
            (full, list(map(len, partition.ranges[group_rank]))) for partition, full in fused
        ]

    def start(self) -> None:
        """Enter the mode, unless it is already active."""
        if not is_mode_active(self):
            self.__enter__()

    def stop(self) -> None:
        """Leave the stack of modes, unless autograd has dropped this one already."""
        remove_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RESHAPES and len(args) > 1:
            sizes = args[1] if isinstance(args[1], tuple | list) else args[1:]
            # Under context parallelism, the length of the sequence is a subclass of int.
            if all(isinstance(size, int) and size > 0 for size in sizes):
                args = args[0], self._correct_reshape(args[0], list(sizes))
        elif func in _SPLITS and len(args) > 1:
            dim = args[2] if len(args) > 2 else kwargs.get("dim", 0)
            args = args[0], self._correct_split(args[0].shape[dim], args[1]), *args[2:]
        return func(*args, **kwargs)

    def _correct_reshape(self, tensor: torch.Tensor, sizes: list[int]) -> list[int]:
        requested, available = prod(sizes), tensor.numel()
        if requested == available or not any(
            requested * local == available * full for local, full in self._ratios
        ):
            return sizes
        key = f"{tensor.dim()}>{len(sizes)}"
        if self._learn is not None and key not in self._rules:
            same = [a == b for a, b in zip(sizes, tensor.shape, strict=False)]
            first = [*same, False].index(False)
            fitting = [d for d in range(first, len(sizes)) if sizes[d] * available % requested == 0]
            counting = [d for d in fitting if any(sizes[d] == full for _, full in self._ratios)]
            if fitting:
                self._rules[key] = self._learn(counting or fitting)
        if self._rules.get(key, len(sizes)) < len(sizes):
            sizes[self._rules[key]] = -1
        return sizes

    def _correct_split(self, length: int, requested: Any) -> Any:
        if self._learn is None and SPLIT not in self._rules:
            return requested
        for full, local in self._fused:
            sizes = (
                list(requested) if isinstance(requested, tuple | list) else [requested] * len(full)
            )
            if length == sum(local) and sizes == full != local:
                self._rules[SPLIT] = 0
                return local
        return requested
