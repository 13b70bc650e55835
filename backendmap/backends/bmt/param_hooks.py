"""Watching BMTrain's gathers: the gradients that flow back through them, and their order."""

from __future__ import annotations

import weakref
import zlib
from typing import Any

import bmtrain as bmt
import torch

_WATCH = "gather"
_order = 0


def record_gather(name: str) -> None:
    """Note that this rank gathered the weight or Block called ``name``."""
    global _order
    _order = zlib.crc32(name.encode(), _order)


def pop_gather_checksum() -> int:
    """Return a checksum of this rank's gathers since the last call."""
    global _order
    taken, _order = _order, 0
    return taken


class GatherHook:
    """Takes the place of one parameter's ``gather`` method, and scales its gradients.

    Attributes:
        losses: how many losses BMTrain sums into the gradient; None while it is not trained here.
        used: whether a gradient has arrived since ``.grad`` was last cleared.
    """

    def __init__(self, parameter: Any) -> None:
        self._parameter = weakref.ref(parameter)
        self._has_gathered = False
        self.name = ""
        self.losses: int | None = None
        self.used = False

    def __call__(self) -> torch.Tensor:
        record_gather(self.name)
        whole = bmt.DistributedParameter.gather(self._parameter())
        if whole.requires_grad:
            self._has_gathered = True
            whole.register_hook(self._through_gather)
        return whole

    def take_means(self, losses: int) -> None:
        """From now on, divide what arrives. Unlike dividing ``.grad``, that never happens twice."""
        parameter: Any = self._parameter()
        self.losses, self.used = losses, parameter.grad is not None
        parameter.register_hook(self._at_parameter)
        if parameter.grad is not None:
            parameter.grad.div_(losses)

    def _through_gather(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        # Always a new tensor: BMTrain reduces a gradient's storage from its start, and resizes
        # it. For a slice, as torch.cat hands back, that gives wrong numbers.
        return None if gradient is None else gradient / (self.losses or 1)

    def _at_parameter(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        self.used = True
        parameter: Any = self._parameter()
        # Outside a Block, what came through a gather is scaled already, and what did not, such as
        # a penalty on this rank's stretch, is not summed over the ranks.
        scaled = self._has_gathered and not parameter._in_block
        return gradient if scaled or self.losses == 1 else gradient / (self.losses or 1)


def get_gather_hook(parameter: Any) -> GatherHook:
    """Return the parameter's watch, setting one first if need be."""
    if _WATCH not in vars(parameter):
        setattr(parameter, _WATCH, GatherHook(parameter))
    return vars(parameter)[_WATCH]
