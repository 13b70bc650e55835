"""``nn.TransformerEncoder`` with sharded layers, which cannot take its path on nested tensors.

In inference that path leaves zeros at the padded positions, and a model may pool over them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from backendmap.model import module_state, traversal


def patch_encoders(model: nn.Module) -> None:
    """Keep each encoder with tensor-parallel shards on dense tensors, with the same results."""
    for _, module in traversal.named_modules(model):
        is_nested = isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor
        if is_nested and any(ref.is_tp_sharded for ref in traversal.parameter_refs(module)):
            module_state.patch_attr(module, "use_nested_tensor", False)
            # A subclass's forward pass may do anything around torch's.
            if type(module).forward is nn.TransformerEncoder.forward:
                module_state.wrap_method(module, "forward", partial(_forward, module))


def _forward(
    encoder: Any,
    forward: Callable[..., Tensor],
    /,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    arguments = src, mask, src_key_padding_mask, is_causal
    if src_key_padding_mask is None or mask is not None or not _would_nest(encoder, src):
        return forward(*arguments)
    with module_state.replaced_attrs(encoder, {"norm": None}):
        output = forward(*arguments)
    is_padding = src_key_padding_mask.bool()
    if encoder.mask_check:
        is_padding = is_padding & (is_padding[:, 1:] >= is_padding[:, :-1]).all()
    output = output.masked_fill(is_padding[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)


def _would_nest(encoder: Any, src: Tensor) -> bool:
    first = encoder.layers[0]
    if first.training or src.dim() != 3 or torch.compiler.is_compiling():
        return False
    if torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return False
    needs_grad = src.requires_grad or any(each.requires_grad for each in first.parameters())
    return not (needs_grad and torch.is_grad_enabled())
