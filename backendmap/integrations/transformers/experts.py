"""The kernels of the modules that transformers marks with ``use_experts_implementation``."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from backendmap.model import module_state
from backendmap.parallel.expert.local import expert_of_rows
from backendmap.parallel.tensor.attr_patch import ConfigProxy

_FLAGS = ("has_gate", "has_bias", "is_transposed", "config")
# The grouped kernels need strides of whole 16 bytes, in a type of 2 bytes too.
_ALIGNMENT = 8


def run_sorted_experts(
    module: Any, rows: torch.Tensor, counts: Sequence[int]
) -> torch.Tensor | None:
    """Return each sorted row's output, without the sorting and weighting of ``forward``."""
    if not _has_kernels(module):
        return None
    has_norm = getattr(module, "has_post_expert_norm", False)
    experts = expert_of_rows(counts, rows.device) if module.has_bias or has_norm else None

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        weight = getattr(module, name)
        x = _grouped_product(module, x, weight if module.is_transposed else weight.mT, counts)
        return x + getattr(module, f"{name}_bias")[experts].to(x.dtype) if module.has_bias else x

    if module.has_gate:
        features = module._apply_gate(project(rows, "gate_up_proj"))
    else:
        features = module.act_fn(project(rows, "up_proj"))
    output = project(features, "down_proj")
    return module._apply_post_expert_norm(output, experts) if has_norm else output


def _grouped_product(
    module: Any, rows: torch.Tensor, weight: torch.Tensor, counts: Sequence[int]
) -> torch.Tensor:
    # For other types, an accelerator's kernel waits to read the offsets, and then loops.
    is_native = weight.dtype == torch.bfloat16 or (rows.is_cpu and weight.dtype == torch.float32)
    is_eager = module.config._experts_implementation in (None, "eager")
    if is_eager or not is_native or any(size % _ALIGNMENT for size in weight.shape[1:]):
        rows = rows if torch.is_autocast_enabled(rows.device.type) else rows.to(weight.dtype)
        pairs = zip(rows.split(list(counts)), weight.unbind(), strict=True)
        return torch.cat([part @ matrix for part, matrix in pairs])
    from transformers.integrations.moe import _grouped_mm

    offsets = torch.tensor(list(accumulate(counts)), dtype=torch.int32, device="cpu")
    return _grouped_mm(rows, weight, offs=offsets.to(rows.device, non_blocking=True))


def fit_expert_kernels(module: Any, features: int) -> None:
    """Make the module loop over its experts, if the grouped kernels refuse its shard's width."""
    if _has_kernels(module) and features % _ALIGNMENT:
        config = ConfigProxy(module.config, {"_experts_implementation": "eager"})
        module_state.patch_attr(module, "config", config)


def _has_kernels(module: Any) -> bool:
    return all(flag in vars(module) for flag in _FLAGS)
