"""The run of a pipeline that ``verify`` compares. torch's schedules need real processes."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from backendmap.distributed import state
from backendmap.model import full_tensor, signature, traversal
from backendmap.model.storage import ParamRef
from backendmap.parallel import clone
from backendmap.parallel.api import parallelize
from backendmap.parallel.context import tensor as cp_tensor
from backendmap.parallel.microbatches import forward_backward
from backendmap.parallel.verification.run import random_loss


def run_stages(model: nn.Module, inputs: dict[str, Any], options: dict[str, Any]) -> Any:
    """Collective: return the outputs and the full gradients on rank 0, and None on the others."""
    model = parallelize(model, example_inputs=inputs, **options)
    with torch.no_grad():
        outputs = _full_outputs(model(**clone.clone_inputs(inputs)))
    forward_backward(model, inputs, loss_fn=_loss, num_items=lambda _: 1)
    refs = traversal.unique_refs(traversal.parameter_refs(model))
    gradients = {ref.path: _full_gradient(ref) for ref in refs}
    return None if state.rank() else (outputs, gradients)


def _full_outputs(output: Any) -> list[torch.Tensor]:
    return list(map(cp_tensor.full_tensor, signature.output_values(output)))


def _loss(output: Any, _: object) -> torch.Tensor:
    loss = random_loss(_full_outputs(output))
    return torch.zeros((), requires_grad=True) if loss is None else loss


def _full_gradient(ref: ParamRef) -> torch.Tensor | None:
    piece = ref.piece()
    if (gradient := piece.tensor.grad) is None:
        return None
    return full_tensor.gather_full_tensor(full_tensor.piece_like(piece, gradient.to_dense()))
