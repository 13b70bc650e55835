"""torch's fused attention kernels. Only these private ones return the log-sum-exp."""

from __future__ import annotations

from typing import Any

import torch

from backendmap._compat.features import disable_missing

_aten = torch.ops.aten


def flash_cpu(*args: Any, **kwargs: Any) -> Any:
    return _aten._scaled_dot_product_flash_attention_for_cpu(*args, **kwargs)


def flash_cpu_backward(*args: Any, **kwargs: Any) -> Any:
    return _aten._scaled_dot_product_flash_attention_for_cpu_backward(*args, **kwargs)


def flash(*args: Any, **kwargs: Any) -> Any:
    return _aten._scaled_dot_product_flash_attention(*args, **kwargs)


def flash_backward(*args: Any, **kwargs: Any) -> Any:
    return _aten._scaled_dot_product_flash_attention_backward(*args, **kwargs)


def efficient(*args: Any, **kwargs: Any) -> Any:
    return _aten._scaled_dot_product_efficient_attention(*args, **kwargs)


def efficient_backward(*args: Any, **kwargs: Any) -> Any:
    return _aten._scaled_dot_product_efficient_attention_backward(*args, **kwargs)


def overrideable(*args: Any, **kwargs: Any) -> Any:
    return _aten._scaled_dot_product_fused_attention_overrideable(*args, **kwargs)


def overrideable_backward(*args: Any, **kwargs: Any) -> Any:
    return _aten._scaled_dot_product_fused_attention_overrideable_backward(*args, **kwargs)


disable_missing(globals())
