"""Refusing to resize a vocabulary under a LoRA, which transformers would drop or leave too small.

Pickled models name ``resize``; see ``_compat/pickles.py``.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from backendmap.adapters.layers import Bias, Lora, get_adapters
from backendmap.integrations.transformers.models import is_transformers_model
from backendmap.model import adapter_state, traversal

_METHOD = "resize_token_embeddings"


def update_resize_guards(model: nn.Module) -> None:
    """Guard each model of transformers whose embedding or head has a LoRA, and no other."""
    for _, module in traversal.named_modules(model):
        if not is_transformers_model(module):
            continue
        if _vocab_layers_with_lora(module):
            vars(module).setdefault(_METHOD, partial(resize, module))
        elif getattr(vars(module).get(_METHOD), "func", None) is resize:
            del vars(module)[_METHOD]


def _vocab_layers_with_lora(model: Any) -> list[nn.Module]:
    embeddings = []
    for get in (model.get_input_embeddings, model.get_output_embeddings):
        with suppress(AttributeError, NotImplementedError):  # It has no vocabulary.
            embeddings.append(get())
    layers = (
        traversal.unwrap(embedding) for embedding in embeddings if isinstance(embedding, nn.Module)
    )
    return [layer for layer in layers if any(a != Bias() for a in get_adapters(layer))]


def resize(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``resize_token_embeddings``, or raise if it would resize a layer that has a LoRA."""
    for layer in _vocab_layers_with_lora(model):
        rows = adapter_state.ensure_adapter_state(layer).shape[0]
        if _rows_after_resize(rows, *args, **kwargs) != rows:
            name = next(
                (name for name, own in traversal.named_modules(model) if own is layer), "A layer"
            )
            has_lora = any(isinstance(each, Lora) for each in get_adapters(layer))
            what = "a LoRA" if has_lora else "an adapter"
            raise ValueError(
                f"{name} has {what} for {rows} tokens, which would not follow. Resize the "
                "embeddings before add_lora(), or after merge() or remove()."
            )
    return getattr(type(model), _METHOD)(model, *args, **kwargs)


def _rows_after_resize(
    rows: int,
    /,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *_: object,
    **__: object,
) -> int:
    wanted = rows if new_num_tokens is None else new_num_tokens
    return wanted + -wanted % (pad_to_multiple_of or 1)
