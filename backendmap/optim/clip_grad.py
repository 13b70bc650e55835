"""Clipping by the norm of the full logical gradient."""

from __future__ import annotations

import torch
from torch import nn

from backendmap.distributed import state
from backendmap.distributed.process_group import Group
from backendmap.model import traversal
from backendmap.model.piece import Piece, same_views
from backendmap.model.storage import to_local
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
    device = state.device()
    zero = torch.zeros((), dtype=torch.float64, device=device)

    # Every rank lists every set of axes, even where it holds no gradient: all must reduce.
    norms: dict[tuple[Group, ...], list[torch.Tensor]] = {(): [zero]}
    for param in params:
        piece = param.ref.piece()
        local_norms = norms.setdefault(piece.axes, [zero])
        local_norms += [
            _norm(gradient, order).to(device) for gradient in _owned_grads(param.parameter, piece)
        ]
    totals = [
        _all_reduce_norm(axes, torch.stack(local_norms), order)
        for axes, local_norms in norms.items()
    ]
    total = torch.linalg.vector_norm(torch.stack(totals), order)

    factor = (limit / (total + 1e-6)).clamp(max=1.0)
    for param in params:
        if param.parameter.grad is not None:
            grad_sync.scale_gradient(param.parameter, factor)
    double = any(param.parameter.dtype == torch.float64 for param in params)
    return total if double else total.float()


def _owned_grads(parameter: torch.Tensor, piece: Piece) -> list[torch.Tensor]:
    """Return this rank's gradient, without the replicated boxes that another rank owns."""
    if parameter.grad is None:
        return []
    gradient = to_local(parameter, parameter.grad)
    if not piece._copies:
        return [gradient]
    return same_views((view for _, view in piece.parts), to_local(parameter, parameter), gradient)


def _norm(gradient: torch.Tensor, order: float) -> torch.Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    if not values.numel():
        return torch.zeros((), dtype=torch.float64)
    dtype = torch.promote_types(values.dtype, torch.float32)
    # A long float32 sum drifts, by an amount that depends on how the tensor is sharded. Short
    # rows keep the result the same on every backend, without a float64 copy.
    flat = values.reshape(-1)
    body = flat.numel() // 1024 * 1024
    blocks = [block for block in (flat[:body].view(-1, 1024), flat[body:][None]) if block.numel()]
    row_norms = [torch.linalg.vector_norm(block, order, dim=1, dtype=dtype) for block in blocks]
    return torch.linalg.vector_norm(torch.cat(row_norms).double(), order)


def _all_reduce_norm(axes: tuple[Group, ...], norms: torch.Tensor, order: float) -> torch.Tensor:
    """Collective: return the norm of ``norms`` over the axes. Replicas off the axes count once."""
    total = torch.linalg.vector_norm(norms, order)
    for group in axes:
        # An all-gather by summing, because a maximum over ranks may drop a NaN.
        by_rank = torch.zeros(group.size, dtype=total.dtype, device=group.device)
        by_rank[group.rank] = total
        group.all_reduce(by_rank)
        total = torch.linalg.vector_norm(by_rank, order).to(norms.device)
    return total
