"""Making shape tensors on the CPU save for the backward pass what an accelerator's kernels save."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from backendmap._compat.dispatch import redispatch_function
from backendmap.model.param_dtypes import to_float32
from backendmap.parallel.context.attention import sdpa

# An accelerator's autocast computes these in float32, and the CPU's does not.
_IN_FLOAT32 = """
    __pow__ cumprod cumsum exp expm1 group_norm layer_norm log log1p log_softmax logsumexp norm pow
    reciprocal rsqrt softmax softplus sum
"""
_FLOAT32_NAMES = frozenset(_IN_FLOAT32.split())
_IS_CPU = Tensor.is_cpu.__get__  # type: ignore[attr-defined]


class AcceleratorKernels(TorchFunctionMode):
    """Gives autocast, dropout and attention the forms that they have on an accelerator.

    Args:
        attend: fused attention, of queries, keys, values and a mask; whether every kernel takes
            such a call; and whether it is causal.
        always_fuses: whether no call builds all scores, as on CUDA or under context parallelism.
    """

    def __init__(self, attend: Callable[..., Tensor], *, always_fuses: bool) -> None:
        super().__init__()
        self._attend, self._always_fuses = attend, always_fuses

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == _IS_CPU:  # Float32 experts have a grouped kernel on the CPU alone.
            return False
        if func is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func is functional.dropout and kwargs["training"] and not kwargs["inplace"]:
            return _dropout(args[0], kwargs["p"])
        if func is functional.multi_head_attention_forward:
            with self:
                return redispatch_function(func, types, args, kwargs)
        is_widened = getattr(func, "__name__", "") in _FLOAT32_NAMES and not kwargs.get("dtype")
        if is_widened and torch.is_autocast_enabled("cpu"):
            args = [to_float32(each) if isinstance(each, Tensor) else each for each in args]
        return func(*args, **kwargs)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: Any,
    ) -> Tensor:
        q, k, v = sdpa.autocast(query, key, value)
        mask = attn_mask
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype)
        is_simple = not dropout_p and q.shape[-1] == v.shape[-1]
        is_simple = is_simple and not (mask is not None and mask.requires_grad)
        with torch.autocast("cpu", enabled=False):
            if q.dim() == 4 and (is_simple or self._always_fuses):
                return self._attend(q, k, v, mask, is_simple, is_causal)
            return _math_attention(q, k, v, mask, dropout_p)


def _dropout(x: Tensor, rate: float) -> Tensor:
    return torch.native_dropout(x, rate, True)[0] if 0 < rate < 1 else x


def _math_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    """Return attention by the steps of torch's unfused kernel."""
    dtype = q.dtype
    q, k, v = map(to_float32, (q, k, v))
    if q.dim() > 3 and q.shape[-3] != k.shape[-3]:
        k, v = (each.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    scores = (q * 1.0) @ (k.mT * 1.0)
    scores = (scores if mask is None else scores.add_(mask)).softmax(-1)
    return (_dropout(scores, rate) @ v).to(dtype)
