"""Inference mode, in the global view."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import enable_reentrant_dispatch

from backendmap._compat.dispatch import (
    TorchDispatchMode,
    call_composite_kernel,
    has_composite_kernel,
)


def decompose_as_in_training(tensors: Iterable[torch.Tensor]) -> AbstractContextManager[Any]:
    """Have DTensor see the same operations on these tensors as it does in training.

    Autograd splits a composite operation into simple ones. Without it DTensor gets the
    composite, and its rules for those are often wrong: ``a & b`` gives ``a``.
    """
    skipped = torch.is_inference_mode_enabled() or any(t.is_inference() for t in tensors)
    return _Decomposition() if skipped else nullcontext()


class _Decomposition(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and func.namespace == "aten" and has_composite_kernel(func):
            # Reentrant, or the steps would ignore that a tensor is marked as conjugated.
            with self, enable_reentrant_dispatch():
                return call_composite_kernel(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
