"""Builders that quantise torch's linears. The weights are frozen."""

from typing import Any, Literal

import bitsandbytes as bnb
import torch
from torch import nn

import backendmap as bm
from backendmap.plugin import Group, Runtime
from backendmap.registry import LinearBuilder, LinearConfig, ModuleConfig
from backendmap_bitsandbytes.storage import move_int8_state, quantize_rows, undo_cpu_packing


def _writable(layer: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
    # Autograd forbids an in-place operation, such as a ReLU, on the view that these layers return.
    return output.clone() if output.requires_grad else output


class Linear8bitLt(bnb.nn.Linear8bitLt):
    """The layer of bitsandbytes, whose scales also follow a move of the model around it."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        move_int8_state(self)
        return self


class QuantizedBuilder(LinearBuilder):
    """Base of the quantising builders, which rejects layers that cannot be quantised."""

    @classmethod
    def objection(cls, config: LinearConfig) -> str | None:
        if config.device == "meta" or not config.in_features * config.out_features:
            return "has no values to quantise"
        usable = config.dtype in (None, "float16", "bfloat16", "float32")
        return None if usable else f"cannot quantise {config.dtype}"


class FourBit(QuantizedBuilder):
    """Builds a ``Linear4bit``."""

    class Options(ModuleConfig):
        quant_type: Literal["nf4", "fp4"] = "nf4"
        blocksize: Literal[32, 64, 128, 256, 512, 1024, 2048, 4096] = 64
        compress_statistics: bool = False

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: Options) -> nn.Module:
        layer = bnb.nn.Linear4bit(*plain.weight.shape[::-1], device="meta")
        weight = bnb.nn.Params4bit(plain.weight.data, **options.model_dump())
        layer.weight, layer.bias = weight.to(plain.weight.device), plain.bias
        layer.quant_state = layer.weight.quant_state
        # The AVX512-BF16 kernel refuses most shapes, and permanently rounds the scales to bfloat16.
        layer.support_avx512bf16_for_cpu = False
        layer.register_forward_hook(_writable)
        return layer


class EightBit(QuantizedBuilder):
    """Builds a ``Linear8bitLt``."""

    class Options(ModuleConfig):
        threshold: float = 0.0

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: Options) -> nn.Module:
        fixed = {"has_fp16_weights": False}
        sizes = plain.weight.shape[::-1]
        layer = Linear8bitLt(*sizes, threshold=options.threshold, device="meta", **fixed)
        rows, scales = quantize_rows(plain.weight.data.contiguous())
        layer.weight = bnb.nn.Int8Params(rows, requires_grad=False, CB=rows, SCB=scales, **fixed)
        layer.bias, layer.dtype = plain.bias, plain.weight.dtype
        layer.register_forward_hook(_writable)
        return layer


class QuantizedRuntime(Runtime):
    """Converts models between torch's linears and those of bitsandbytes."""

    interchangeable = (
        *(bnb.nn.Linear4bit, bnb.nn.LinearFP4, bnb.nn.LinearNF4),
        *(bnb.nn.Linear8bitLt, Linear8bitLt),
    )

    def adopt(self, model: nn.Module, **options: Any) -> nn.Module:
        # Layers that were quantised elsewhere move to the rank's device too.
        for layer in model.modules() if bm.device().type != "cpu" else ():
            undo_cpu_packing(layer)
        model = super().adopt(model, **options)
        for layer in model.modules():
            move_int8_state(layer)
        return model

    def prepare(self, model: nn.Module) -> dict[int, tuple[Group, ...]]:
        # After one call in eval mode, the AVX512-BF16 kernel would pass no gradient back.
        for layer in model.modules():
            if getattr(layer, "support_avx512bf16_for_cpu", False):
                vars(layer)["support_avx512bf16_for_cpu"] = False
                undo_cpu_packing(layer)
        return super().prepare(model)
