"""The two private operators of ``GradScaler``, which run on the device without a wait."""

from __future__ import annotations

import torch

from backendmap._compat.features import disable_missing


def check_finite(tensors: list[torch.Tensor], found_inf: torch.Tensor) -> None:
    """Set ``found_inf`` to 1 if a tensor has an infinity or a NaN. All are of one dtype."""
    # Through ``.data``, so that the multiplication by 1 does not count as a change.
    aliases = [tensor.data for tensor in tensors]
    torch._amp_foreach_non_finite_check_and_unscale_(aliases, found_inf, torch.ones_like(found_inf))


def update_scale(
    scale: torch.Tensor,
    growth_tracker: torch.Tensor,
    found_inf: torch.Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> None:
    """Apply ``backoff`` on an overflow, or ``growth`` after ``interval`` calls without one."""
    torch._amp_update_scale_(scale, growth_tracker, found_inf, growth, backoff, interval)


disable_missing(globals())
