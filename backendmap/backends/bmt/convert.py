"""Putting a plain model on BMTrain.

``BMTrainModelWrapper`` is not used: it unties tied weights, and its Blocks drop keyword
arguments and run a layer twice.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import bmtrain as bmt
import torch
from torch import nn

from backendmap._compat.autograd import get_grad_hooks
from backendmap.backends.bmt import communicator, param_hooks, torch_layers
from backendmap.backends.bmt.block import BLOCK, LayerBlock
from backendmap.backends.bmt.class_rebase import rebase_class
from backendmap.backends.bmt.guards import GuardedModuleMixin
from backendmap.backends.bmt.isinstance_scan import find_isinstance_target
from backendmap.plugin import (
    broadcast_,
    find_repeated_layers,
    get_if_imported,
    named_wrapper_chains,
    parameter_refs,
    tensor_refs,
)

PLAIN_CLASS = "_backendmap_plain_class"

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class BMTModuleMixin(GuardedModuleMixin, bmt.DistributedModule):
    """Mixed into the class of each module that ``adopt`` puts on BMTrain."""

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        # A part of a Block may be called without it, by the model's other methods or by a user.
        block = vars(self).get(BLOCK)
        if block is None or block._ready:
            return super()._call_impl(*args, **kwargs)
        return block.run(super()._call_impl, args, kwargs)


def is_distributable(parameter: torch.Tensor) -> bool:
    """Whether BMTrain can split it. Any other parameter stays whole on every rank."""
    return parameter.dtype in DTYPES and parameter.numel() > 0


def check_convertible(model: nn.Module) -> None:
    communicator.require_started()
    for name, (*_, layer) in named_wrapper_chains(model):
        where = name or "The model"
        if isinstance(layer, torch.jit.ScriptModule):
            raise TypeError(f"{where} is TorchScript. Convert the eager module.")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (
            layer.sparse or layer.max_norm is not None
        ):
            raise ValueError(
                f"{where} is an embedding with sparse gradients or max_norm, which BMTrain's "
                "gathered weights cannot honour. Turn that off."
            )
    for ref in tensor_refs(model):
        ref.check_not_meta()
        if ref.backend_and_piece(tp_local=True)[1] is not None:
            continue
        ordinary = type(ref.raw) is nn.Parameter and ref.raw.layout == torch.strided
        if ref.is_parameter and not ordinary:
            raise TypeError(
                f"{ref.path} is a {type(ref.raw).__name__} with layout {ref.raw.layout}, and "
                "BMTrain holds only ordinary parameters. Replace it with one."
            )
        if ordinary and any(get_grad_hooks(ref.raw)):
            raise ValueError(
                f"{ref.path} has a gradient hook, which cannot follow it onto BMTrain, where each "
                "rank has a flat stretch of it. Remove the hook."
            )


def distribute_parameter(parameter: torch.Tensor, *, cut: bool = False) -> nn.Parameter:
    """Return this rank's stretch of a parameter, which must be the same on all ranks.

    One that ``parallelize`` has cut is the same, and is split, only across the replicas.
    """
    values = parameter.detach().contiguous()
    split = bmt.DistributedParameter(values, parameter.requires_grad, tp_mode=cut)
    param_hooks.get_gather_hook(split)
    return split


def from_native(model: nn.Module, *, blocks: bool) -> nn.Module:
    """Collective: distribute rank 0's values of whatever in ``model`` is still plain."""
    world = communicator.get_communicator("comm")
    # The originals are kept as keys, so that no id is reused while this runs.
    replacements: dict[torch.Tensor, Any] = {}
    for ref in tensor_refs(model):
        raw = ref.raw
        if isinstance(raw, bmt.DistributedParameter):
            continue
        if raw not in replacements:
            value = raw.detach().to(world.device, copy=True).requires_grad_(raw.requires_grad)
            cut = ref.is_tp_sharded
            broadcast_(value, communicator.get_communicator("tp_zero_comm") if cut else world)
            if ref.is_parameter and is_distributable(raw):
                value = distribute_parameter(value, cut=cut)
            elif ref.is_parameter:
                value = nn.Parameter(value, raw.requires_grad)
            replacements[raw] = value
        ref.replace(replacements[raw])
    del replacements
    communicator.load_stream_wait_compute()

    fresh = [chain[-1] for _, chain in named_wrapper_chains(model) if not _is_native(chain[-1])]
    for layer in fresh:
        layer.__class__ = _adopted_class(type(layer))  # type: ignore[arg-type]
    if blocks:
        for container, key in list(find_repeated_layers(model, _suits_a_block)):
            container._modules[key] = LayerBlock(container._modules[key])
        communicator.load_stream_wait_compute()
    return model


def _is_native(layer: nn.Module) -> bool:
    return isinstance(layer, bmt.DistributedModule | bmt.TransformerBlockList)


@cache
def _adopted_class(cls: type) -> type:
    # The same name: transformers keys tables by it, and writes it into config.json.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, PLAIN_CLASS: cls}
    bases = (BMTModuleMixin,) if cls is nn.Module else (cls, BMTModuleMixin)
    return type(cls.__name__, bases, names)


def _suits_a_block(layer: nn.Module) -> bool:
    raws = (ref.raw for ref in parameter_refs(layer))
    return all(
        isinstance(module, BMTModuleMixin) and not isinstance(module, bmt.Block)
        for module in layer.modules()
    ) and all(isinstance(raw, bmt.DistributedParameter) and not raw._in_block for raw in raws)


_GELU = "model_center.layer.feedforward.gelu_new"


def _plain_form(module: nn.Module) -> tuple[type, dict[str, Any]]:
    """Return the class that makes the module plain, and the attributes which that one needs."""
    cls = _unwrapped(type(module))
    native, replacement, attributes = _counterpart(cls, module)
    return rebase_class(cls, native, replacement), attributes


def check_restorable(name: str, module: nn.Module) -> None:
    _plain_form(module)
    tested = find_isinstance_target(_unwrapped(type(module)))
    if tested is not None:
        raise NotImplementedError(
            f"{name or 'The model'} asks isinstance(..., {tested.__name__}) in its forward pass, "
            "which would turn False on plain classes. Test an attribute or kind_of() instead."
        )


def to_native(module: nn.Module) -> None:
    cls, attributes = _plain_form(module)
    state = vars(module)
    state.pop(BLOCK, None)
    state.update(attributes)
    for name, value in state.items():
        if value is get_if_imported(_GELU):  # TorchScript, which does not pickle.
            state[name] = partial(nn.functional.gelu, approximate="tanh")
    if issubclass(cls, nn.Linear) and state.get("bias", ...) is None:
        module._parameters["bias"] = state.pop("bias")
    module.__class__ = cls


def _unwrapped(cls: type) -> type:
    """Return the class of which ``adopt`` or BMTrainModelWrapper made ``cls``."""
    if cls.__name__.startswith("bmtrain.Distributed"):
        return cls.__bases__[0]
    return vars(cls).get(PLAIN_CLASS, cls)


def _counterpart(cls: type, module: Any) -> tuple[type | None, type | None, dict[str, Any]]:
    """Return the native layer class in ``cls``, its plain stand-in, and what that one needs."""

    def among(*paths: str) -> Any:
        return next(
            (base for path in paths if (base := get_if_imported(path)) in cls.__mro__), None
        )

    if native := among("bmtrain.TransformerBlockList"):
        return native, torch_layers.LayerStack, {}
    if native := among("model_center.layer.Linear"):
        scaled = module.length_scale or cls is not native
        return native, torch_layers.ScaledLinear if scaled else nn.Linear, {}
    if native := among(
        "bmtrain.nn.Linear", "bmtrain.nn.ColumnParallelLinear", "bmtrain.nn.RowParallelLinear"
    ):
        return native, nn.Linear, {}
    if native := among("model_center.layer.LayerNorm"):
        centred = module._parameters.get("bias") is not None
        attributes = {"normalized_shape": (module.dim_norm,), "elementwise_affine": True}
        return native, nn.LayerNorm if centred else nn.RMSNorm, attributes
    if native := among("model_center.layer.Embedding", "bmtrain.nn.VPEmbedding"):
        weight = module._parameters["weight"]
        rows, width = getattr(weight, "_tp_original_shape", weight.shape)
        lookup = nn.Embedding(rows, width, vars(module).get("padding_idx"), device="meta")
        attributes = {name: getattr(lookup, name) for name in nn.Embedding.__constants__}
        attributes["length_scale"] = vars(module).get("length_scale", False)
        return native, torch_layers.ProjectingEmbedding, attributes
    return None, None, {}
