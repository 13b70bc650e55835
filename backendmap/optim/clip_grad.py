"""Clipping by the norm of the whole logical gradient."""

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

    Call it between ``backward()`` and the ``step()`` of an optimizer from ``optimizer()``.
    Returns the norm before clipping, which is the same on every rank.
    """
    limit, order = float(max_norm), float(norm_type)
    if not (limit >= 0 and order > 0):
        raise ValueError(
            f"Expected max_norm >= 0 and norm_type > 0, found {max_norm} and {norm_type}."
        )
    weights = grad_sync.sync_gradients(model, traversal.get_runtimes(model))
    device = state.device()
    zero = torch.zeros((), dtype=torch.float64, device=device)

    # Every rank lists every split, even one of which it holds no gradient: all must reduce.
    norms: dict[tuple[Group, ...], list[torch.Tensor]] = {(): [zero]}
    for weight in weights:
        piece = weight.ref.piece()
        parts = norms.setdefault(piece.axes, [zero])
        parts += [_norm(part, order).to(device) for part in _counted(weight.parameter, piece)]
    totals = [_across(axes, torch.stack(parts), order) for axes, parts in norms.items()]
    total = torch.linalg.vector_norm(torch.stack(totals), order)

    factor = (limit / (total + 1e-6)).clamp(max=1.0)
    for weight in weights:
        if weight.parameter.grad is not None:
            grad_sync.scale_gradient(weight.parameter, factor)
    double = any(weight.parameter.dtype == torch.float64 for weight in weights)
    return total if double else total.float()


def _counted(parameter: torch.Tensor, piece: Piece) -> list[torch.Tensor]:
    """Return this rank's gradient, without the boxes that another rank answers for."""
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
    # A long float32 sum drifts, by an amount that depends on how the tensor is split. Short
    # rows keep the result the same on every backend, without a float64 copy.
    flat = values.reshape(-1)
    body = flat.numel() // 1024 * 1024
    rows = [part for part in (flat[:body].view(-1, 1024), flat[body:][None]) if part.numel()]
    partial = [torch.linalg.vector_norm(part, order, dim=1, dtype=dtype) for part in rows]
    return torch.linalg.vector_norm(torch.cat(partial).double(), order)


def _across(axes: tuple[Group, ...], norms: torch.Tensor, order: float) -> torch.Tensor:
    """Collective: return the norm of all ranks' ``norms``. Copies off the axes count once."""
    total = torch.linalg.vector_norm(norms, order)
    for group in axes:
        # A sum into separate places, because a maximum over ranks may drop a NaN.
        each = torch.zeros(group.size, dtype=total.dtype, device=group.device)
        each[group.rank] = total
        group.all_reduce(each)
        total = torch.linalg.vector_norm(each, order).to(norms.device)
    return total
