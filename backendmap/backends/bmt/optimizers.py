"""Mends BMTrain's two Adam optimizers for today's torch, and for writes to the weights."""

from __future__ import annotations

import sys
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import bmtrain as bmt
import torch
from torch.optim.adam import adam
from torch.optim.optimizer import register_optimizer_step_pre_hook

from backendmap._compat.dispatch import register_foreach_type

CLASSES = (bmt.optim.AdamOptimizer, bmt.optim.AdamOffloadOptimizer)
_WRITTEN = "_backendmap_written"


@cache
def install() -> None:
    """Patch the optimizers' modules. Call this once BMTrain has started."""
    # Or torch's optimizers would loop over the parameters on a GPU, where foreach is the default.
    register_foreach_type(bmt.DistributedParameter)
    for cls in CLASSES:
        names = vars(sys.modules[cls.__module__])
        names.update(torch=_WithoutForeach(names["torch"]), check_torch_version=_compare_version)
    register_optimizer_step_pre_hook(_update_masters)


class _WithoutForeach:
    """The ``torch`` that the optimizers see. foreach refuses their step count, an integer."""

    optim = SimpleNamespace(_functional=SimpleNamespace(adam=partial(adam, foreach=False)))

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _compare_version(version: str) -> int:
    # BMTrain's own fails to parse that of a pre-release, such as 2.13.0a0.
    return (torch.__version__ > version) - (torch.__version__ < version)


def note_write(parameter: torch.Tensor) -> None:
    """Keep the next step from overwriting the parameter from a float32 copy of its old values."""
    install()
    vars(parameter)[_WRITTEN] = True


@torch.no_grad()
def _update_masters(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for parameter, state in optimizer.state.items() if isinstance(optimizer, CLASSES) else ():
        if vars(parameter).pop(_WRITTEN, False) and "_param_fp32" in state:
            master = state["_param_fp32"]
            values = parameter.detach().to(master.device)
            # One that came from a checkpoint with the weight keeps its further digits.
            master.copy_(master.where(master.to(values.dtype) == values, values))
