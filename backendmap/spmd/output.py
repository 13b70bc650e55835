"""The last autograd step of a kernel's result, in either view."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from backendmap._compat.dtensor import is_dtensor
from backendmap.spmd import spec
from backendmap.spmd.autograd import TargetSpec, redistribute_to


def finalize_output(
    result: torch.Tensor,
    watched: Collection[torch.Tensor],
    arguments: Sequence[torch.Tensor] = (),
    *,
    drop_grad: bool = False,
) -> torch.Tensor:
    """Return the result, or a copy of it if it has a gradient, so that it may change in place.

    Args:
        watched: tensors that reached the kernel as another kind of tensor on the same memory.
            autograd would miss a change to them before the backward pass; this makes it raise.
        arguments: the result is made to depend on these, so that a rank whose kernel skipped one,
            as for an empty shard, still joins the sum of its gradient.
        drop_grad: pass on no gradient. All replicas of a result but one do so, or that sum would
            count it once for each.
    """
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in (result, *arguments))):
        return result if is_dtensor(result) else result.view_as(result)
    versioned = [tensor.detach() for tensor in watched if not tensor.is_inference()]
    return _FinalizeOutput.apply(result, versioned, drop_grad, *arguments)


class _FinalizeOutput(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        result: torch.Tensor,
        watched: list[torch.Tensor],
        drop_grad: bool,
        *arguments: Any,
    ) -> torch.Tensor:
        ctx.save_for_backward(*watched)
        ctx.drop_grad, ctx.count = drop_grad, len(arguments)
        if not is_dtensor(result):
            return result.clone()
        # DTensor's own clone would reduce a partial tensor.
        sharding = spec.get_spec(result)
        assert sharding is not None
        return redistribute_to(
            result, sharding, TargetSpec(sharding.placement, result.device_mesh, may_alias=False)
        )

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _ = ctx.saved_tensors  # Raises if one was changed in place.
        if ctx.drop_grad:
            # Zeros that stay in the graph, so that a second backward pass is alike on all ranks.
            gradient = gradient.masked_fill(gradient.new_ones((), dtype=torch.bool), 0)
        return gradient, None, None, *[None] * ctx.count
