"""Between the bytes of a quantised weight and its values."""

import copy
from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes import functional
from torch import nn

from backendmap.plugin import Piece, Storage


class QuantizedStorage(Storage):
    def piece(self, layer: nn.Module, name: str, tensor: Any) -> Piece | None:
        ours = isinstance(tensor, bnb.nn.Params4bit | bnb.nn.Int8Params)
        linear = isinstance(layer, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)
        if (linear and name == "weight" and not ours) or (ours and hasattr(tensor, "ds_id")):
            raise NotImplementedError(
                f"The weight of this {type(layer).__name__} was sharded or replaced after it was "
                "quantised, which is not supported. Use the model from before that."
            )
        if getattr(tensor, "quant_state", None) is not None:
            return _four_bits(layer, tensor)
        if ours and tensor.dtype == torch.int8:
            return _eight_bits(layer, tensor)
        return Piece.whole(tensor, tensor.data) if ours else None

    def written(self, layer: nn.Module, name: str, whole: torch.Tensor) -> None:
        if isinstance(layer, bnb.nn.Linear8bitLt) and layer.weight.dtype != torch.int8:
            layer.state.reset_grads()  # It keeps a quantised copy of a float weight.


def _four_bits(layer: Any, weight: Any) -> Piece:
    state = weight.quant_state
    # In eval mode, some CPUs have the layer rearrange its bytes and scales for a faster kernel.
    repacked = getattr(state, "packing_format_for_cpu", False)

    def decode() -> torch.Tensor:
        data, plain = weight.data, copy.copy(state)
        if repacked:
            plain.original_nested, plain.absmax = False, state.absmax.T.flatten().float()
            data, plain = functional._convert_weight_packed_for_cpu_inverse(data, plain)
        # Of a single row, it would return the transpose.
        return functional.dequantize_4bit(data.view(torch.uint8).view(-1, 1), plain)

    def encode(values: torch.Tensor) -> None:
        kept = {"quant_type": state.quant_type, "quant_storage": weight.quant_storage}
        weight.data, fresh = functional.quantize_4bit(
            values,
            blocksize=state.blocksize,
            compress_statistics=weight.compress_statistics,
            **kept,
        )
        state.__dict__ = vars(fresh)  # The layer refers to this object too.

    dtype = state.original_dtype if repacked else state.dtype
    return Piece.quantized(weight, state.shape, dtype, state.quant_type, decode, encode)


def _eight_bits(layer: Any, weight: Any) -> Piece:
    # The first forward pass moves the rows and scales from the weight to the layer's state.
    holder = weight if weight.SCB is not None else layer.state

    def encode(values: torch.Tensor) -> None:
        holder.CB, holder.SCB = quantize_rows(values)
        weight.data = holder.CB

    def decode() -> torch.Tensor:
        return functional.int8_vectorwise_dequant(weight.data, holder.SCB)

    # bitsandbytes forgets the dtype that it quantised from.
    dtype = getattr(layer, "dtype", getattr(layer._parameters.get("bias"), "dtype", None))
    return Piece.quantized(weight, weight.shape, dtype, "int8", decode, encode)


def quantize_rows(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # The kernel takes float16, so bring each row near 1 by a power of two.
    unit = 2.0 ** values.abs().amax(1).float().frexp().exponent.clamp(-120, 120)
    rows, scales, _ = functional.int8_vectorwise_quant((values / unit[:, None]).half())
    return rows, scales * unit
