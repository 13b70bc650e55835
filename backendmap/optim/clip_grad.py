"""Clipping by the norm of the full logical gradient."""

from __future__ import annotations

import torch
from torch import nn

from backendmap.distributed.process_group import Group
from backendmap.model import traversal
from backendmap.model.sharded_grad import all_reduce_norms, local_norm, owned_views
from backendmap.optim import grad_sync


def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """Collective: clip the gradients as ``torch.nn.utils.clip_grad_norm_`` does in one process.

    Call it between ``backward()`` and the ``step()`` of an optimizer from `optimizer`.

    Args:
        model: the model itself, not its ``parameters()``.
        max_norm: the largest norm to allow, over all gradients together.
        norm_type: the order of the norm; ``float("inf")`` for the largest magnitude.

    Returns:
        The norm before clipping, the same on every rank; float32 unless a parameter is float64.

    Raises:
        ValueError: ``max_norm`` is negative, or ``norm_type`` is not positive.
        TypeError: ``model`` is not a module.

    Examples:
        ```python
        import torch
        import backendmap as bm

        model = torch.nn.Linear(2, 1, bias=False)
        model(torch.tensor([3.0, 4.0])).backward()
        assert bm.clip_grad_norm_(model, max_norm=1.0) == 5
        assert torch.allclose(model.weight.grad, torch.tensor([[0.6, 0.8]]))
        ```
    """
    limit, order = float(max_norm), float(norm_type)
    if not (limit >= 0 and order > 0):
        raise ValueError(
            f"Expected max_norm >= 0 and norm_type > 0, found {max_norm} and {norm_type}."
        )
    params = grad_sync.sync_gradients(model, traversal.get_runtimes(model))

    # Every rank lists every set of axes, even where it holds no gradient: all must reduce.
    owned: dict[tuple[Group, ...], list[torch.Tensor]] = {(): []}
    for param in params:
        piece, gradient = param.ref.piece(), param.parameter.grad
        views = owned.setdefault(piece.axes, [])
        views += [] if gradient is None else owned_views(gradient, piece)
    totals = [
        all_reduce_norms(local_norm(views, order), axes, order) for axes, views in owned.items()
    ]
    total = torch.linalg.vector_norm(torch.stack(totals), order)

    factor = (limit / (total + 1e-6)).clamp(max=1.0)
    for param in params:
        if param.parameter.grad is not None:
            grad_sync.scale_gradient(param.parameter, factor)
    double = any(param.parameter.dtype == torch.float64 for param in params)
    return total if double else total.float()
