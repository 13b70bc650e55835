"""Small inputs for a model of transformers, guessed from its config."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from backendmap.model import signature
from backendmap.model.integration import EXAMPLE_BATCH


def keyword_names(model: nn.Module) -> list[str]:
    """Return the names of the parameters of the model's ``forward``."""
    return [parameter.name for parameter in signature.forward_parameters(model)]


def example_inputs(model: Any, length: int) -> dict[str, Any] | None:
    """Return small inputs for the model's main task, if its config says enough."""
    config, main = model.config, model.main_input_name
    accepted = keyword_names(model)
    text = config.get_text_config(decoder=True)
    vocab_size = getattr(text, "vocab_size", None) or 4
    positions = torch.arange(EXAMPLE_BATCH * length).view(EXAMPLE_BATCH, length)
    ids = 3 + positions % max(vocab_size - 3, 1)
    inputs: dict[str, Any]
    if main == "input_ids" and main in accepted:
        inputs = {main: ids}
    elif main == "pixel_values":
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else tuple(size)
        inputs = {main: torch.randn(1, getattr(vision, "num_channels", 3), *sides)}
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * getattr(config, "max_source_positions", 32)
        inputs = {main: torch.randn(1, config.num_mel_bins, frames)}
    elif main == "input_values":
        inputs = {main: torch.randn(1, 8000)}
    else:
        return None
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = ids[: len(inputs[main]), :5]
    return inputs


def training_batch(model: Any, length: int) -> dict[str, Any]:
    """Return a few rows of inputs, with labels if the model predicts tokens."""
    if (inputs := example_inputs(model, length)) is None:
        raise ValueError(
            f"The inputs of {type(model).__name__} cannot be guessed. Pass a batch to "
            "backendmap.parallel.suggest() instead."
        )
    names = keyword_names(model)
    if "labels" in names and "input_ids" in inputs and model.get_output_embeddings() is not None:
        inputs["labels"] = inputs["input_ids"].clone()
    if "decoder_input_ids" in inputs and "input_ids" in inputs:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return inputs


def with_padding_mask(model: nn.Module, inputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the inputs with a padding mask, if they have none: attention takes another path."""
    ids = inputs.get("input_ids")
    accepts_mask = "attention_mask" in keyword_names(model)
    if accepts_mask and inputs.get("attention_mask") is None and ids is not None:
        mask = torch.ones(ids.shape, dtype=torch.long)
        mask[0, -1] = ids.shape[-1] < 3
        yield {**inputs, "attention_mask": mask}


def with_optional_inputs(model: Any, inputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the inputs with an optional one added, which may run further layers."""
    ids = inputs.get("input_ids")
    if not (isinstance(ids, torch.Tensor) and ids.dim() == 2):
        return
    config = model.config
    width = getattr(config, "cross_attention_hidden_size", None) or getattr(
        config, "hidden_size", 1
    )
    encoded = torch.randn(len(ids), 5, width)
    first = (torch.arange(ids.shape[1]) == 0).long().expand(ids.shape)
    extras = {"encoder_hidden_states": encoded, "global_attention_mask": first}
    extras |= {} if config.is_encoder_decoder else {"encoder_outputs": (encoded,)}  # type: ignore[dict-item]
    for name in keyword_names(model):
        if name in extras and inputs.get(name) is None:
            yield {**inputs, name: extras[name]}
