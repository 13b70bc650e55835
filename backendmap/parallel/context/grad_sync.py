"""Averaging the gradients that neither DDP nor the backend reduces, so any optimizer works."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import in_backward, is_partial_backward, queue_callback
from backendmap._compat.c10d import active_ddp
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import module_state, traversal
from backendmap.model.storage import ParamRef
from backendmap.optim.grad_buckets import GradBuckets, Replicas
from backendmap.optim.grad_hooks import HookedShards
from backendmap.optim.sharded_model import ShardedModel


class CPGradReducer:
    """Averages the gradients of replicated parameters over the dp and cp ranks together.

    The turns at which its buckets start are the backward passes of attention.
    """

    def __init__(self, model: nn.Module, dims: ParallelDims) -> None:
        self._model, self._dims = model, dims
        self._buckets, self._turns = GradBuckets(self._join_backward), 0
        self._later_hooks = HookedShards(dims.group("cp"))
        # What ends the running pass. Only autograd holds it, so it is freed if the pass raises.
        self._callback: Callable[[], object] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a weight has no hooks, and the copy of the model is not filled yet.
        return CPGradReducer, (self._model, self._dims)

    def refresh_hooks(self) -> None:
        """Call before each forward pass: weights may have been replaced, unfrozen or sharded."""
        if not in_backward():
            self._reset()
        refs, group = self._unreduced_params(), self._dims.group("dp", "cp")
        refs = [] if module_state.is_in_sharded_model(self._model) else refs
        self._buckets.watch([ref.raw for ref in refs], Replicas.of(self._model, (group,)))
        self._later_hooks.watch(refs)
        if (sharded := ShardedModel.find(self._model)) is not None:
            sharded.later_hooks = self._later_hooks

    def remove(self) -> None:
        self._buckets.remove()
        self._later_hooks.watch(())

    def hook_output(self, output: torch.Tensor, *, is_attention: bool) -> None:
        """Watch for the gradient of attention's result, or of one of the model's.

        The model's begins the pass, which else might end with one reentrant activation checkpoint.
        """
        if self._buckets.parameters and output.grad_fn is not None:
            output.grad_fn.register_prehook(partial(self._reach_output, is_attention))

    def _reach_output(self, is_attention: bool, _: object) -> None:
        if not is_partial_backward():
            self._join_backward()
            if not is_attention:
                self._later_hooks.join_backward()
            # Another replica may have a sequence that is too short to shard, or skip a layer.
            if is_attention and self._dims.size("dp") == 1:
                self._turns += 1
                self._buckets.take_turn(self._turns)

    def _join_backward(self) -> None:
        if self._callback() is None:
            self._reset()
            callback = partial(self._finish_backward)
            self._callback = weakref.ref(callback)
            queue_callback(callback)

    def _finish_backward(self) -> None:
        self._callback = lambda: None
        self._buckets.finish()

    def _reset(self) -> None:
        self._callback, self._turns = lambda: None, 0
        self._buckets.reset()

    def _unreduced_params(self) -> list[ParamRef]:
        ddp = active_ddp()
        if ddp is not None:
            self._check_group_size("DDP", ddp.process_group.size())
            return []
        params = []
        for ref in traversal.unique_refs(traversal.parameter_refs(self._model)):
            if ref._is_ep_sharded:  # Experts have replicas of their own.
                continue
            piece = ref.backend_and_piece(tp_local=True)[1] if ref.raw.requires_grad else None
            if piece is not None and hasattr(piece.tensor, "device_mesh"):
                self._check_group_size(f"The mesh of {ref.path}", piece.tensor.device_mesh.size())
            # As with dp alone, the scalars that FSDP2 refuses are left to optimizer().
            is_left_to_optimizer = self._dims.size("dp") > 1 and not ref.raw.dim()
            if piece is None and ref.raw.requires_grad and not is_left_to_optimizer:
                params.append(ref)
        return params

    def _check_group_size(self, what: str, ranks: int) -> None:
        if ranks != (expected := self._dims.size("dp", "cp")):
            raise ValueError(
                f"{what} spans {ranks} ranks, but gradients must be averaged over all "
                f"{expected} of dp and cp together. Give it all of them."
            )
