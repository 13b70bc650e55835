"""Averaging the gradients that neither DDP nor the backend reduces, so any optimizer works."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from backendmap._compat.c10d import active_ddp
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import traversal
from backendmap.optim.grad_sync import GradReducer


class CPGradReducer(GradReducer):
    """Averages the gradients of replicated parameters over the dp and cp ranks together."""

    def __init__(self, model: nn.Module, dims: ParallelDims) -> None:
        super().__init__(model)
        # In a deep copy, the model has no state yet for the base class to read these from.
        self._groups = (dims.group("dp", "cp"),)
        self._model, self._dims = model, dims

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a weight has no hooks, and the copy of the model is not filled yet.
        return CPGradReducer, (self._model, self._dims)

    def refresh_hooks(self) -> None:
        """Call before each forward pass: weights may have been replaced, unfrozen or sharded."""
        self.watch(self._unreduced_params())

    def _unreduced_params(self) -> list[torch.Tensor]:
        ddp = active_ddp()
        if ddp is not None:
            self._check_group_size("DDP", ddp.process_group.size())
            return []
        params = []
        for ref in traversal.unique_refs(traversal.parameter_refs(self._model)):
            piece = ref.backend_and_piece(tp_local=True)[1] if ref.raw.requires_grad else None
            if piece is not None and hasattr(piece.tensor, "device_mesh"):
                self._check_group_size(f"The mesh of {ref.path}", piece.tensor.device_mesh.size())
            # As with dp alone, the scalars that FSDP2 refuses are left to optimizer().
            is_left_to_optimizer = self._dims.size("dp") > 1 and not ref.raw.dim()
            if piece is None and ref.raw.requires_grad and not is_left_to_optimizer:
                params.append(ref.raw)
        return params

    def _check_group_size(self, what: str, ranks: int) -> None:
        if ranks != (expected := self._dims.size("dp", "cp")):
            raise ValueError(
                f"{what} spans {ranks} ranks, but gradients must be averaged over all "
                f"{expected} of dp and cp together. Give it all of them."
            )
