"""A model's own eager attention, computed in tiles and across the ranks.

transformers' "sdpa" has no soft cap and no sinks. This implementation takes them from the arguments
of the attention interface, once a sample has shown that the model's own function means the same.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import no_dispatch
from backendmap.parallel.context import tensor
from backendmap.parallel.context.attention import sdpa

NAME = "backendmap_eager"

Function = Callable[..., Any]
# Above the rounding of TF32, and far below the effect of a cap or a sink.
_TOLERANCE = 5e-3
_agrees: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def register() -> None:
    """Make ``NAME`` an attention implementation of transformers."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _eager_mask)


def find_eager_function(cls: Any) -> Function | None:
    """Return the function that an attention class gives the interface as its default."""
    forward = inspect.unwrap(cls.forward)
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    found = [forward.__globals__.get(name) for name in names if "eager" in name]
    is_known = "ALL_ATTENTION_FUNCTIONS" in names and len(found) == 1 and callable(found[0])
    return found[0] if is_known else None


def attend_in_tiles(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    is_causal: bool = False,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Collective if the queries are sharded: attend, with the interface's arguments and result."""
    out = sdpa.attention(
        *(query, key, value, mask, dropout, is_causal),
        scale=scaling,
        softcap=softcap,
        sinks=None if s_aux is None else s_aux.reshape(-1),
        bias=position_bias,
    )
    return out.transpose(1, 2).contiguous(), None


def _eager_mask(**kwargs: Any) -> Any:
    return ALL_MASK_ATTENTION_FUNCTIONS["eager"](**kwargs)


@dynamo_disable
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    eager = find_eager_function(type(module))
    if eager is None:
        raise NotImplementedError(
            f"Context parallelism cannot find the eager attention of {type(module).__name__}. "
            "Register that function with transformers' AttentionInterface, and select it."
        )
    is_additive = attention_mask is None or attention_mask.is_floating_point()
    is_usual = not args and query.dim() == 4
    if isinstance(query, tensor.SeqShardedTensor) and is_additive and is_usual:
        if module not in _agrees:
            _agrees[module] = _agrees_on_sample(eager, module, (query, key, value), kwargs)
        if _agrees[module]:
            kwargs.pop("is_causal", None)  # Eager attention goes by its mask alone.
            return attend_in_tiles(query, key, value, attention_mask, **kwargs)
    return eager(module, query, key, value, attention_mask, *args, **kwargs)


def _agrees_on_sample(
    eager: Function, module: nn.Module, qkv: tuple[Tensor, ...], kwargs: dict[str, Any]
) -> bool:
    """Whether both functions agree on 9 tokens, whose scores range from tiny to huge."""
    generator, device = torch.Generator("cpu").manual_seed(0), qkv[0].device

    def sample(heads: int, width: int) -> Tensor:
        shape = 1, heads, 9, width
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    shapes = [(each.shape[1], each.shape[3]) for each in qkv]
    # A selective activation checkpoint must see the same operators in both of its passes.
    with no_dispatch(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        q, k, v = (sample(*shape) for shape in shapes)
        q *= torch.logspace(-2, 3, 9, device=device).unsqueeze(1)
        mask = torch.full_like(sample(1, 9), torch.finfo(q.dtype).min).triu_(3)
        options: dict[str, Any] = kwargs | {"dropout": 0.0}
        options.pop("is_causal", None)
        if options.get("position_bias") is not None:
            options["position_bias"] = sample(shapes[0][0], 9)
        try:
            expected = eager(module, q, k, v, mask, **options)[0]
            found = attend_in_tiles(q, k, v, mask, **options)[0]
        except (RuntimeError, ValueError, IndexError):  # It takes more than the interface tells.
            return False
        if found.shape != expected.shape:
            return False
        errors = (found - expected).norm(dim=(2, 3)) / expected.norm(dim=(2, 3))
        return bool(errors.max() < _TOLERANCE)
