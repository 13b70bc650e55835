"""Reads, writes and builds the weights ``Int8Tensor`` and ``Float8Tensor``. They are frozen."""

from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torchao.quantization import Float8Tensor, Int8Tensor, MappingType, PerBlock, PerRow, PerTensor

from backendmap.plugin import Group, Piece, Runtime, Storage, parameter_refs, track, undo
from backendmap.registry import LinearBuilder, LinearConfig, ModuleConfig

_SUPPORTED = (Int8Tensor, Float8Tensor)


class TorchAoStorage(Storage):
    """Describes int8 and float8 weights by their values, and refuses torchao's other tensors."""

    def piece(self, layer: nn.Module, name: str, tensor: Any) -> Piece | None:
        if type(tensor) not in _SUPPORTED:
            raise NotImplementedError(
                f"{type(layer).__name__}.{name} is torchao's {type(tensor).__name__}, which is not "
                "supported. Quantise it to an Int8Tensor or a Float8Tensor, or leave it as it was."
            )
        codec = partial(_decode, tensor), partial(_encode, tensor)
        label = str(tensor.qdata.dtype).removeprefix("torch.")
        return Piece.quantized(tensor, tensor.shape, tensor.dtype, label, *codec)


def _decode(weight: Any) -> torch.Tensor:
    # SmoothQuant multiplies the input by this, so it is a factor of the native layer's weight.
    factor = getattr(weight, "act_pre_scale", None)
    return weight.dequantize() if factor is None else weight.dequantize() * factor


@torch.no_grad()
def _encode(weight: Any, values: torch.Tensor) -> None:
    if torch.equal(values, _decode(weight).to(values.dtype)):
        return  # Quantising these again would shrink them, each time that a run resumes.
    blocks = PerBlock(tuple(weight.block_size or weight.shape))
    if isinstance(weight, Float8Tensor):
        fresh = _to_float8(values, blocks, float8_dtype=weight.qdata.dtype)
    else:
        values = values if weight.act_pre_scale is None else values / weight.act_pre_scale
        is_shifted = weight.zero_point is not None and weight.zero_point.any()
        mapping = MappingType.ASYMMETRIC if is_shifted else MappingType.SYMMETRIC
        fresh = Int8Tensor.from_hp(values, blocks, mapping, reduce_range=weight.reduce_range)
    for name in ("qdata", "scale", "zero_point"):
        if (stored := getattr(weight, name, None)) is not None:
            stored.copy_(getattr(fresh, name).view_as(stored))


def _to_float8(values: torch.Tensor, granularity: Any, **options: Any) -> Any:
    weight = Float8Tensor.from_hp(values, granularity=granularity, **options)
    # torchao divides a block of zeros by its scale, which is zero too.
    weight.qdata = weight.qdata.float().nan_to_num().to(weight.qdata.dtype)
    return weight


class Int8(LinearBuilder):
    """Builds a linear as ``Int8WeightOnlyConfig`` quantises it."""

    priority = 1
    quantize = staticmethod(Int8Tensor.from_hp)

    class Options(ModuleConfig):
        granularity: Literal["row", "tensor"] = "row"

    @classmethod
    def objection(cls, config: LinearConfig) -> str | None:
        if config.dtype not in (None, "float32", "bfloat16", "float16"):
            return f"cannot quantise {config.dtype}"
        is_empty = config.device == "meta" or 0 in (config.in_features, config.out_features)
        return "has no values to quantise" if is_empty else None

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: Options) -> nn.Module:
        granularity = PerRow() if options.granularity == "row" else PerTensor()
        weight = cls.quantize(plain.weight.detach().contiguous(), granularity)
        layer = nn.Linear(plain.in_features, plain.out_features, device="meta")
        layer.weight, layer.bias = nn.Parameter(weight, requires_grad=False), plain.bias
        return layer


class Float8(Int8):
    """Builds a linear as ``Float8WeightOnlyConfig`` quantises it."""

    priority = 0
    quantize = staticmethod(_to_float8)


class TorchAoRuntime(Runtime):
    """Converts a model's weights, and keeps training from going through a quantised input."""

    def release(self, module: nn.Module) -> None:
        super().release(module)
        undo(module, self.backend)
        if any(type(weight) in _SUPPORTED for weight in module.parameters(recurse=False)):
            vars(module).pop("extra_repr", None)  # quantize_ has put its own there.

    def finish_edit(self, model: nn.Module) -> None:
        for ref in parameter_refs(model):
            if getattr(ref.raw, "act_quant_kwargs", None) is not None:
                undo(ref.layer, self.backend)
                hook = ref.layer.register_forward_hook(partial(_guard_backward, ref.path))
                track(ref.layer, hook, owner=self.backend)

    def prepare(self, model: nn.Module) -> dict[int, tuple[Group, ...]]:
        self.finish_edit(model)
        return super().prepare(model)


def _guard_backward(path: str, layer: nn.Module, inputs: Any, output: torch.Tensor) -> Any:
    def refuse(grad: torch.Tensor) -> None:
        raise NotImplementedError(
            f"torchao quantises the input of {path}, and passes no gradient back through it. "
            "Quantise with a weight-only config, or freeze all that comes before this layer."
        )

    if not (inputs and inputs[0].requires_grad and torch.is_grad_enabled()):
        return output
    zero = inputs[0][..., :0].sum()
    zero.register_hook(refuse)
    return output + zero
