"""Dequantises the weights of bitsandbytes for reading, and quantises them for writing."""

import copy
from functools import partial
from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes import functional
from torch import nn

from backendmap.plugin import Piece, Storage


class QuantizedStorage(Storage):
    """Describes ``Params4bit`` and ``Int8Params`` by their logical shape and values."""

    def piece(self, layer: nn.Module, name: str, tensor: Any) -> Piece | None:
        is_bnb_param = isinstance(tensor, bnb.nn.Params4bit | bnb.nn.Int8Params)
        is_bnb_linear = isinstance(layer, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)
        if (is_bnb_linear and name == "weight" and not is_bnb_param) or (
            is_bnb_param and hasattr(tensor, "ds_id")
        ):
            raise NotImplementedError(
                f"The weight of this {type(layer).__name__} was sharded or replaced after it was "
                "quantised, which is not supported. Use the model from before that."
            )
        if getattr(tensor, "quant_state", None) is not None:
            return _describe_4bit(tensor)
        if is_bnb_param and tensor.dtype == torch.int8:
            return _describe_8bit(layer, tensor)
        return Piece.whole(tensor, tensor.data) if is_bnb_param else None

    def written(self, layer: nn.Module, name: str, whole: torch.Tensor) -> None:
        if isinstance(layer, bnb.nn.Linear8bitLt) and layer.weight.dtype != torch.int8:
            layer.state.reset_grads()  # The layer caches a quantised copy of a float weight.


def _describe_4bit(weight: Any) -> Piece:
    state = weight.quant_state
    dtype = state.original_dtype if _is_repacked(weight) else state.dtype
    codec = partial(_decode_4bit, weight), partial(_encode_4bit, weight)
    return Piece.quantized(weight, state.shape, dtype, state.quant_type, *codec)


def _is_repacked(weight: Any) -> bool:
    """In eval mode, some CPUs have the layer rearrange its bytes and scales for a faster kernel."""
    return getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False)


def _decode_4bit(weight: Any) -> torch.Tensor:
    data, state = weight.data, copy.copy(weight.quant_state)
    if _is_repacked(weight):
        state.original_nested, state.absmax = False, state.absmax.T.flatten().float()
        data, state = functional._convert_weight_packed_for_cpu_inverse(data, state)
    # Given the bytes as a single row, dequantize_4bit would return the transpose.
    return functional.dequantize_4bit(data.view(torch.uint8).view(-1, 1), state)


def _encode_4bit(weight: Any, values: torch.Tensor) -> None:
    state = weight.quant_state
    weight.data, fresh = functional.quantize_4bit(
        values,
        blocksize=state.blocksize,
        compress_statistics=weight.compress_statistics,
        quant_type=state.quant_type,
        quant_storage=weight.quant_storage,
    )
    state.__dict__ = vars(fresh)  # The layer refers to this object too.


def undo_cpu_packing(layer: nn.Module) -> None:
    """Give a 4-bit weight the usual layout back. No other device reads the CPU kernel's."""
    if _is_repacked(weight := layer._parameters.get("weight")):
        _encode_4bit(weight, _decode_4bit(weight))


def move_int8_state(layer: Any) -> None:
    """Put an 8-bit layer's rows and scales where its weight is. A move takes only the weight."""
    weight, state = layer._parameters.get("weight"), vars(layer).get("state")
    for holder in (weight, state) if isinstance(weight, bnb.nn.Int8Params) else ():
        if getattr(holder, "SCB", None) is not None:
            # A float weight's rows are a quantised copy. Any other's are the weight itself.
            holder.CB = holder.CB.to(weight.device) if weight.is_floating_point() else weight.data
            holder.SCB = holder.SCB.to(weight.device)


def _describe_8bit(layer: Any, weight: Any) -> Piece:
    # The first forward pass moves the rows and scales from the weight to the layer's state.
    holder = weight if weight.SCB is not None else layer.state

    def encode(values: torch.Tensor) -> None:
        holder.CB, holder.SCB = quantize_rows(values)
        weight.data = holder.CB

    def decode() -> torch.Tensor:
        return functional.int8_vectorwise_dequant(weight.data, holder.SCB.to(weight.device))

    # bitsandbytes forgets the dtype that it quantised from.
    dtype = getattr(layer, "dtype", getattr(layer._parameters.get("bias"), "dtype", None))
    return Piece.quantized(weight, weight.shape, dtype, "int8", decode, encode)


def quantize_rows(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the int8 rows of a matrix, and the scale of each row."""
    # The kernel takes float16, so bring each row near 1 by a power of two.
    unit = 2.0 ** values.abs().amax(1).float().frexp().exponent.clamp(-120, 120)
    rows, scales, _ = functional.int8_vectorwise_quant((values / unit[:, None]).half())
    return rows, scales * unit
