"""What ``parallelize`` leaves for Accelerate, without importing it."""

from __future__ import annotations

import sys
import weakref

from torch import nn

from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import module_state
from backendmap.model.ddp_guard import TRAINERS_HINT
from backendmap.model.integration import Integration

_last_dims: list[weakref.ref[ParallelDims]] = []


def get_last_dims() -> ParallelDims | None:
    """Return those of the model that was parallelized last, if it still exists."""
    return _last_dims[0]() if _last_dims else None


class AccelerateIntegration(Integration):
    """Keeps Accelerate's own ``Accelerator``, and so the stock trainers, off a sharded model."""

    package = "accelerate"

    def after_parallelize(self, model: nn.Module, dims: ParallelDims) -> None:
        _last_dims[:] = [weakref.ref(dims)]
        if dims.size("dp") > 1 and dims.backend == NATIVE_BACKEND:
            module_state.patch_attr(model, "_is_accelerate_prepared", _NotPrepared())


class _NotPrepared:
    """False, but raises if ``prepare_model`` asks on its way to DDP.

    It asks a model nothing else before its own error about DTensors, which DDP's guard never sees.
    """

    def __bool__(self) -> bool:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "prepare_model" and not caller.f_locals.get("evaluation_mode"):
            raise ValueError(
                "Accelerate would wrap this sharded model in DistributedDataParallel, which "
                f"overwrites each rank's shards with rank 0's. {TRAINERS_HINT}"
            )
        return False
