"""``nn.TransformerEncoder`` with sharded layers, which cannot take its path on nested tensors.

In inference that path leaves zeros at the padded positions, and a model may pool over them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from backendmap._compat import bytecode
from backendmap.model import module_state, traversal


def patch_encoders(model: nn.Module) -> None:
    """Keep each encoder with tensor-parallel shards on dense tensors, with the same results."""
    for _, module in traversal.named_modules(model):
        is_nested = isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor
        if is_nested and any(ref.is_tp_sharded for ref in traversal.parameter_refs(module)):
            module_state.patch_attr(module, "use_nested_tensor", False)
            if _runs_torchs_forward(type(module)):
                module_state.wrap_method(module, "forward", partial(_forward, module))


def _runs_torchs_forward(cls: type) -> bool:
    """Whether a class keeps or calls ``forward``. One that runs the layers itself nests nothing."""
    return any(
        method is nn.TransformerEncoder.forward or "forward" in code.co_names
        for method, code in bytecode.forward_code_objects(cls)
    )


def _forward(encoder: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    first, last = encoder.layers[0], encoder.layers[-1]
    if first.training or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    sources: list[Tensor] = []

    def zero_padding(_: nn.Module, __: Any, masks: dict[str, Any], output: Any) -> Any:
        padding = masks.get("src_key_padding_mask")
        if padding is None or masks.get("src_mask") is not None:
            return output
        if not (sources and _would_nest(first, sources[-1])):
            return output
        is_padding = padding.bool()
        if encoder.mask_check:
            is_padding = is_padding & (is_padding[:, 1:] >= is_padding[:, :-1]).all()
        return output.masked_fill(is_padding[..., None], 0)

    # On the layers, since a subclass may take other arguments, and do more around torch's code.
    with (
        first.register_forward_pre_hook(lambda _, inputs: sources.extend(inputs[:1])),
        last.register_forward_hook(zero_padding, with_kwargs=True),
    ):
        return forward(*args, **kwargs)


def _would_nest(first: nn.Module, src: Tensor) -> bool:
    if (
        src.dim() != 3
        or torch.is_autocast_enabled()
        or not torch.backends.mha.get_fastpath_enabled()
    ):
        return False
    needs_grad = src.requires_grad or any(each.requires_grad for each in first.parameters())
    return not (needs_grad and torch.is_grad_enabled())
