"""Hooks on BMTrain's parameter all-gathers, which scale gradients and record the gather order."""

from __future__ import annotations

import weakref
import zlib
from typing import Any

import bmtrain as bmt
import torch

from backendmap._compat.autograd import requiring_grad
from backendmap.backends.bmt import communicator

_GATHER_ATTR = "gather"
_gather_checksum: int | None = None


def record_gather(name: str) -> None:
    """Record that this rank gathered the weight or Block called ``name``."""
    global _gather_checksum
    _gather_checksum = zlib.crc32(name.encode(), _gather_checksum or 0)


def pop_gather_checksum() -> int | None:
    """Return a checksum of the gathers recorded since the last call, or None if there were none."""
    global _gather_checksum
    checksum, _gather_checksum = _gather_checksum, None
    return checksum


class GatherHook:
    """Replaces one parameter's ``gather`` method, and scales the parameter's gradients.

    Attributes:
        name: the parameter's name in the model, for the checksum of the gather order.
        grad_divisor: how many losses BMTrain sums into the gradient; None until averaging is on.
        used: whether a gradient has arrived since ``.grad`` was last cleared.
        unit: the `ParamUnit` that compares the ranks before each gather, if there is one.
    """

    def __init__(self, parameter: Any) -> None:
        self._parameter = weakref.ref(parameter)
        self._has_gathered = False
        self.name = ""
        self.grad_divisor: int | None = None
        self.used = False
        self.unit: Any = None

    def __call__(self) -> torch.Tensor:
        if self.unit is None:
            record_gather(self.name)
            communicator.load_stream_wait_compute()
        full = (
            self.unit.gather() if self.unit else bmt.DistributedParameter.gather(self._parameter())
        )
        if full.requires_grad:
            self._has_gathered = True
            full.register_hook(self._scale_full_grad)
        if self.unit is not None:
            self.unit.mark_copy(full)
        return full

    def enable_averaging(self, grad_divisor: int) -> None:
        """Divide the current ``.grad``, and each gradient that arrives later, by ``grad_divisor``.

        Unlike dividing ``.grad`` at each step, dividing on arrival never scales a gradient twice.
        """
        parameter: Any = self._parameter()
        self.grad_divisor, self.used = grad_divisor, parameter.grad is not None
        with requiring_grad(parameter):
            parameter.register_hook(self._scale_local_grad)
        if parameter.grad is not None:
            parameter.grad.div_(grad_divisor)

    def _scale_full_grad(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        # Always a new tensor: BMTrain reduces a gradient's storage from its start, and resizes
        # it. For a slice, as torch.cat's backward gives, that gives wrong numbers.
        return None if gradient is None else gradient / (self.grad_divisor or 1)

    def _scale_local_grad(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        self.used = True
        parameter: Any = self._parameter()
        # Outside a Block, what came through a gather is scaled already, and what did not, such as
        # a penalty on this rank's flat shard, is not summed over the ranks.
        scaled = (self._has_gathered or self.unit) and not parameter._in_block
        return gradient if scaled or self.grad_divisor == 1 else gradient / (self.grad_divisor or 1)


def get_gather_hook(parameter: Any) -> GatherHook:
    """Return the parameter's `GatherHook`, installing one if it has none."""
    if _GATHER_ATTR not in vars(parameter):
        setattr(parameter, _GATHER_ATTR, GatherHook(parameter))
    return vars(parameter)[_GATHER_ATTR]
