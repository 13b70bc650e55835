"""The quantised weights of a Hugging Face folder: float8 is dequantised, and the rest refused."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from backendmap.checkpoint.io.lazy_tensor import LazyTensor, Shape
from backendmap.checkpoint.io.reader import RESTORE, FileReader
from backendmap.checkpoint.state import Checkpoint
from backendmap.core.errors import CheckpointError
from backendmap.core.paths import AnyPath
from backendmap.layout.boxes import Box

FIELD = "quantization_config"
FLOAT8_METHODS = ("fp8", "mxfp8")
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)

_CONFIG = "config.json"
_DEFAULT_BLOCK = (128, 128)
_BAND_ELEMENTS = 1 << 20
_ACTIVATION_SCALES = ("activation_scale", "input_scale", "qscale_act")
_WEIGHT_KEY = re.compile(r"weight|_proj$|_blocks$|^_data$")
_SCALE_KEY = re.compile("scale|absmax|SCB")
# For files without a config: the keys by which a method is known.
_METHODS_BY_KEY = {
    r"\bqweight$": "gptq or awq",
    r"\b(absmax|SCB)$": "bitsandbytes",
    r"\bweight_packed$": "compressed-tensors",
    r"_proj_blocks$": "mxfp4",
    r"\bweight\._data$": "quanto",
    r"\b_weight_qdata$": "torchao",
}


@dataclass(eq=False)
class ScaledTensor(LazyTensor):
    """A float8 weight times the scale of each block, computed in float32.

    Attributes:
        grid: the number of blocks along each dimension. The last block may be short.
        block: the sizes of a block.
        absorbed: the stored tensors, by key, that have no meaning beside the product.
    """

    codes: LazyTensor
    scales: LazyTensor
    grid: Shape
    block: Shape
    absorbed: dict[str, LazyTensor]

    def __post_init__(self) -> None:
        self.dtype, self.shape = torch.float32, self.codes.shape

    def _blocks(self, box: Box) -> Box:
        """Return the part of the grid that a box meets."""
        first = tuple(at // n for at, n in zip(box.offsets, self.block, strict=True))
        stops = (-(-(at + size) // n) for at, size, n in zip(*box, self.block, strict=True))
        return Box(first, tuple(stop - at for at, stop in zip(first, stops, strict=True)))

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        yield from self.codes.spans(box)
        is_grid = self.scales.shape == self.grid
        yield from self.scales.spans(self._blocks(box) if is_grid else Box.full(self.scales.shape))

    def _read_scales(self, box: Box) -> torch.Tensor:
        """Return the scales of a box, in a shape that broadcasts to it."""
        blocks = self._blocks(box)
        if self.scales.shape == self.grid:
            stored = self.scales.read(blocks)
        else:
            stored = blocks.select(self.scales.read().view(self.grid))
        # Bytes are exponents: safetensors had no e8m0 when such folders were first written.
        scales = (stored.float() - 127).exp2() if stored.dtype == torch.uint8 else stored.float()
        for dim, (at, size, n) in enumerate(zip(*box, self.block, strict=True)):
            if blocks.sizes[dim] > 1:
                numbers = torch.arange(at, at + size, device="cpu") // n - blocks.offsets[dim]
                scales = scales.index_select(dim, numbers)
        return scales

    def fill(self, box: Box, target: torch.Tensor) -> None:
        if prod(box.sizes) > _BAND_ELEMENTS:
            dim = next(dim for dim, size in enumerate(box.sizes) if size > 1)
            step = max(_BAND_ELEMENTS // prod(box.sizes[dim + 1 :]), 1)
            offsets = list(box.offsets)
            for band in target.split(step, dim):
                self.fill(Box(tuple(offsets), tuple(band.shape)), band)
                offsets[dim] += step
        elif all(box.sizes):
            target.copy_(self.codes.read(box).float() * self._read_scales(box))


@dataclass(eq=False)
class EncodedTensor(LazyTensor):
    """The codes of a quantised weight, which raise when they are read as its values."""

    codes: LazyTensor
    reason: str

    def __post_init__(self) -> None:
        self.dtype, self.shape = self.codes.dtype, self.codes.shape

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        return self.codes.spans(box)

    def fill(self, box: Box, target: torch.Tensor) -> None:
        raise CheckpointError(self.reason)


def check_readable(tensors: Iterable[LazyTensor]) -> None:
    """Raise if a tensor is quantised in a way that cannot be undone here."""
    for tensor in tensors:
        if isinstance(tensor, EncodedTensor):
            raise CheckpointError(tensor.reason)


def find_settings(config: Mapping[str, Any]) -> Any:
    """Return the quantization config in a model's config, or in that of its text model."""
    holders = (config, *(value for value in config.values() if isinstance(value, dict)))
    return next(filter(None, (holder.get(FIELD) for holder in holders)), None)


def as_fields(settings: Any) -> dict[str, Any]:
    """Return a quantization config, an object of transformers or a file's JSON, as a dict."""
    return settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})


def method_name(settings: Any) -> str:
    """Return a quantization config's method, in a form that is safe to print."""
    fields = as_fields(settings)
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return "bitsandbytes"
    method = fields.get("quant_method") or fields.get("quant_algo") or "an unnamed method"
    return repr(str(getattr(method, "value", method))[:40])[1:-1]


def dequantize(
    path: AnyPath, stored: dict[str, LazyTensor], settings: Any
) -> dict[str, LazyTensor]:
    """Return each float8 weight joined with its scales, and other quantised ones unreadable."""
    method = method_name(settings) if settings else None
    weights = dict(stored)
    if method is None or method in FLOAT8_METHODS:
        for key in stored:
            if scale_key := _find_scales(key, stored, is_declared=method is not None):
                weights[key] = scaled = _join(path, key, scale_key, stored, as_fields(settings))
                for absorbed in scaled.absorbed:
                    weights.pop(absorbed, None)
    # One shard of a folder may have a weight whose scales are in the next.
    if method is None and any(isinstance(tensor, ScaledTensor) for tensor in weights.values()):
        method = FLOAT8_METHODS[0]
    scaled_layers = {_layer(key) for key in weights if _SCALE_KEY.search(_leaf(key))}
    encoded = [key for key, t in weights.items() if _is_encoded(key, t, method, scaled_layers)]
    if encoded:
        reason = _explain(path, encoded[0], weights, method)
        weights |= {key: EncodedTensor(weights[key], reason) for key in encoded}
    return weights


def dequantize_checkpoint(checkpoint: Checkpoint[LazyTensor]) -> None:
    """Apply `dequantize` to a folder's weights, and make its config describe the result."""
    config = checkpoint.documents.get(_CONFIG, {})
    checkpoint.weights = dequantize(checkpoint.path, checkpoint.weights, find_settings(config))
    if count := sum(isinstance(tensor, ScaledTensor) for tensor in checkpoint.weights.values()):
        checkpoint.remarks.append(
            f"{count} float8 weights are read times their scales, as float32."
        )
        for holder in (config, *config.values()):
            if isinstance(holder, dict):
                holder.pop(FIELD, None)


def for_model(
    weights: dict[str, LazyTensor], dtypes: Mapping[str, torch.dtype]
) -> dict[str, LazyTensor]:
    """Return the tensors as they are stored, if a model with these ``dtypes`` holds them so."""
    quantised = {k: t for k, t in weights.items() if isinstance(t, ScaledTensor | EncodedTensor)}
    if not quantised:
        return weights
    stored = weights | {key: tensor.codes for key, tensor in quantised.items()}
    for tensor in quantised.values():
        stored |= tensor.absorbed if isinstance(tensor, ScaledTensor) else {}
    layers = set(map(_layer, quantised))
    needed = {_leaf(key) for key in stored if _layer(key) in layers}
    codes = {(_leaf(key), tensor.dtype) for key, tensor in stored.items() if key in quantised}
    held = {(_leaf(name), dtype) for name, dtype in dtypes.items()}
    return stored if codes <= held and needed <= set(map(_leaf, dtypes)) else weights


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _layer(key: str) -> str:
    """Return a key's layer, with the last dot. Some methods nest their tensors under the weight."""
    return key.removesuffix(_leaf(key)).removesuffix("weight.")


def _find_scales(key: str, stored: dict[str, LazyTensor], *, is_declared: bool) -> str | None:
    tensor, keys = stored[key], []
    if tensor.dtype in FLOAT8:
        keys = [f"{key}_scale_inv"]
        if _leaf(key) == "weight":
            keys += [f"{_layer(key)}qscale_weight", *[f"{_layer(key)}scale"] * is_declared]
        # Without a config, this key may as well be of a method that has more to it.
        keys += [f"{key}_scale"] * is_declared
    elif is_declared and tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
        keys = [f"{key}_scale_inv"]
    return next((key for key in keys if key in stored), None)


def _join(
    path: AnyPath, key: str, scale_key: str, stored: dict[str, LazyTensor], fields: dict[str, Any]
) -> ScaledTensor:
    codes, scales = stored[key], stored[scale_key]
    declared = fields.get("weight_block_size", _DEFAULT_BLOCK)
    if declared is not None and not (
        isinstance(declared, list | tuple)
        and len(declared) == 2
        and all(type(size) is int and size > 0 for size in declared)
    ):
        raise CheckpointError(
            f"The config of {path} has the weight_block_size {declared!r:.40}. It must be two "
            "positive integers, or null."
        )
    grid = _find_grid(codes.shape, scales.shape)
    preferred = (*[1] * len(codes.shape), *(declared or (1, 1)))[2:]
    block = grid and tuple(map(_block_size, codes.shape, grid, preferred))
    is_number = scales.dtype in (torch.uint8, torch.float8_e8m0fnu, *FLOAT8) or (
        scales.dtype.is_floating_point and scales.dtype.itemsize > 1
    )
    if not (grid and block and all(block) and is_number):
        raise CheckpointError(
            f"{path} has {key!r:.200} of shape {codes.shape}, and its scales, {scales.dtype} of "
            f"shape {scales.shape}, are not one number for each block of {declared}. Correct "
            "weight_block_size in the config, or copy the folder again."
        )
    others = [f"{key}_activation_scale", *(_layer(key) + leaf for leaf in _ACTIVATION_SCALES)]
    absorbed = {name: stored[name] for name in (scale_key, *others) if name in stored}
    return ScaledTensor(codes, scales, grid, block, absorbed)


def _find_grid(shape: Shape, scales: Shape) -> Shape | None:
    """Return the scales' shape with a dimension for each of the weight's, or None."""
    if prod(scales) == 1:
        return (1,) * len(shape)
    # Stacked experts may have one scale each.
    grid = (*scales, 1, 1) if len(scales) == len(shape) - 2 == 1 else scales
    return grid if len(grid) == len(shape) > 1 and grid[:-2] == shape[:-2] else None


def _block_size(length: int, count: int, preferred: int) -> int:
    """Return the size of ``count`` blocks that cover a length, or 0 if it is unknown."""
    if count == -(-length // preferred):
        return preferred
    # A layer may have other blocks than the config says, as transformers allows.
    return length // count if count and length % count == 0 else 0


def _is_encoded(key: str, tensor: LazyTensor, method: str | None, scaled_layers: set[str]) -> bool:
    dtype = tensor.dtype
    is_narrow = dtype != torch.bool and dtype.itemsize <= (1 if dtype.is_floating_point else 4)
    if method is not None and method not in FLOAT8_METHODS:
        # Codes may be kept in floats too.
        return is_narrow or (_leaf(key) == "weight" and _layer(key) in scaled_layers)
    is_weight = dtype in FLOAT8 or _WEIGHT_KEY.search(_leaf(key)) is not None
    return is_narrow and is_weight and (method is not None or _layer(key) in scaled_layers)


def _explain(path: AnyPath, key: str, weights: dict[str, LazyTensor], method: str | None) -> str:
    if method in FLOAT8_METHODS:
        if weights[key].dtype in FLOAT8:
            return f"{path} is in {method}, but lacks the scales of {key!r:.200}. {RESTORE}"
        method = f"{method} and fp4"
    known = (n for end, n in _METHODS_BY_KEY.items() if any(re.search(end, k) for k in weights))
    return (
        f"{path} is quantised with {method or next(known, 'a method that no config names')}: "
        f"{key!r:.200} holds {weights[key].dtype} codes. Only float8 with block scales is "
        "dequantised. Use the unquantised model, or load this one with transformers, dequantise "
        "it and save it again."
    )
