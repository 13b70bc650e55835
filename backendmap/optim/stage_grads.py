"""A pipeline's gradients between its steps, when all ranks clip, step and save the same ones."""

from __future__ import annotations

import torch
from torch import nn

from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.distributed.consensus import all_reduce_max
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import pp_shards, traversal
from backendmap.optim.grad_buckets import mark_averaged
from backendmap.optim.precision import find_scaler

_NONE, _DENSE, _SPARSE = range(3)


def finish_stage_grads(model: nn.Module, dims: ParallelDims) -> None:
    """Collective: give another stage's parameter an empty gradient, if it has a gradient there.

    So a stage with nothing to train takes part in torch's clipping, and its loss scale keeps step.
    """
    with traversal.cached_traversal(model), no_torch_function_subclass():
        refs = traversal.unique_refs(traversal.parameter_refs(model))
        is_absent = [pp_shards.is_absent(ref) for ref in refs]
        own = [
            _NONE if absent or (grad := ref.raw.grad) is None else _DENSE + grad.is_sparse
            for ref, absent in zip(refs, is_absent, strict=True)
        ]
        kinds = all_reduce_max([dims._control_group("pp")], own)
        for ref, absent, kind in zip(refs, is_absent, kinds, strict=True):
            if absent and kind == _NONE:
                ref.raw.grad = None
            elif absent:
                empty = torch.zeros_like(ref.raw)
                ref.raw.grad = empty.to_sparse(1) if kind == _SPARSE else empty
                mark_averaged(ref.raw)
        if (scaler := find_scaler(model)) is not None:
            scaler.start_backward(reaches_inputs=False)
