"""The names of PEFT's files, and the keys of their tensors. PEFT itself is never imported."""

from __future__ import annotations

from collections.abc import Container, Mapping

import torch
from torch import nn

from backendmap.adapters.layers import FACTORS, LORA_BIAS, MAGNITUDE, get_adapters, get_loras
from backendmap.adapters.replacements import TOKENS, TrainableTokens
from backendmap.model import traversal

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
PREFIX = "base_model.model."
_INNER, _TOKEN_WRAPPER = "base_layer", "token_adapter"
_FACTORS = {
    "lora_A.weight": ("lora_A", False),
    "lora_B.weight": ("lora_B", False),
    "lora_embedding_A": ("lora_A", True),
    "lora_embedding_B": ("lora_B", True),
}
_VECTORS = {
    MAGNITUDE: MAGNITUDE,
    f"{MAGNITUDE}.weight": MAGNITUDE,
    "lora_B.bias": LORA_BIAS,
    f"{_TOKEN_WRAPPER}.{TOKENS}": TOKENS,
}


def lora_key(path: str, name: str, is_embedding: bool) -> str:
    """Return PEFT's key for the parameter ``name`` of the LoRA at ``path``."""
    if name in FACTORS:
        suffix = next(end for end, factor in _FACTORS.items() if factor == (name, is_embedding))
    else:
        suffix = next(end for end, vector in _VECTORS.items() if vector == name)
    return PREFIX + traversal.join_name(path, suffix)


def tokens_key(path: str) -> str:
    """Return PEFT's key for the trained tokens of the layer at ``path``."""
    return lora_key(path, TOKENS, is_embedding=False)


def inner_path(path: str, layer: nn.Module, adapter_name: str) -> str:
    """Return where PEFT has a layer itself, inside the wrappers at ``path``."""
    path = nest(path, len(get_loras(layer, adapter_name)))
    if any(isinstance(each, TrainableTokens) for each in get_adapters(layer, adapter_name)):
        return traversal.join_name(path, f"{_TOKEN_WRAPPER}.{_INNER}")
    return path


def nest(path: str, depth: int) -> str:
    """Return the name of what lies inside ``depth`` of PEFT's wrappers at ``path``."""
    return ".".join(filter(None, (path, *[_INNER] * depth)))


def unnest(path: str, known: Container[str]) -> tuple[str, int]:
    """Return a module's name without PEFT's wrappers, and the ``depth`` that `nest` takes."""
    if path in known:
        return path, 0
    steps = path.split(".")
    depth = next(
        (index for index, step in enumerate(reversed(steps)) if step != _INNER), len(steps)
    )
    return ".".join(step for step in steps if step != _INNER), depth


def wrapper_path(path: str, named: Mapping[str, nn.Module], adapter_name: str) -> str:
    """Return where PEFT has a module's outermost wrapper. Each LoRA above it adds a level."""
    logical = stored = ""
    for step in filter(None, path.split(".")):
        stored = traversal.join_name(inner_path(stored, named[logical], adapter_name), step)
        logical = traversal.join_name(logical, step)
    return stored


def flatten_factor(name: str, factor: torch.Tensor) -> torch.Tensor:
    """Return the factors of all experts as PEFT's one matrix: A by expert, and B by rank."""
    if factor.dim() < 3:
        return factor
    return factor.flatten(0, 1) if name == "lora_A" else factor.permute(1, 2, 0).flatten(1)


def unflatten_factor(name: str, matrix: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Undo `flatten_factor`, given the shape of the parameter that is adapted."""
    if len(shape) == 2:
        return matrix
    if name == "lora_A":
        return matrix.unflatten(0, (shape[0], -1))
    return matrix.unflatten(1, (-1, shape[0])).permute(2, 0, 1)


def parse_key(key: str) -> tuple[str, str, bool | None]:
    """Return a key's layer, the tensor's name in it, and whether it is an embedding's factor.

    The last is None for a tensor that is not a LoRA factor.
    """
    dotted = "." + key.removeprefix(PREFIX)
    for suffix, (name, is_embedding) in _FACTORS.items():
        if dotted.endswith(f".{suffix}"):
            return dotted[1 : -len(suffix) - 1], name, is_embedding
    for suffix, name in _VECTORS.items():
        if dotted.endswith(f".{suffix}"):
            return dotted[1 : -len(suffix) - 1], name, None
    path, _, name = dotted.rpartition(".")
    return path.removesuffix(f".{_INNER}").removesuffix(f".{_TOKEN_WRAPPER}")[1:], name, None
