"""Putting a plain model on BMTrain.

``BMTrainModelWrapper`` is not used: it unties tied weights, and its Blocks drop keyword
arguments and run a layer twice.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import bmtrain as bmt
import torch
from torch import nn

from backendmap.backends.bmt import gathering, group
from backendmap.backends.bmt.block import BLOCK, LayerBlock
from backendmap.backends.bmt.guards import Guarded
from backendmap.distributed.group import copy_from_first
from backendmap.model import cuts, transfer, tree, units

PLAIN_CLASS = "_backendmap_plain_class"

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Adopted(Guarded, bmt.DistributedModule):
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


def check(model: nn.Module) -> None:
    group.require_started()
    for name, layer in tree.modules(model):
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
    for slot in tree.tensors(model):
        transfer.check_has_values(slot, slot.piece())
        if slot.kept_here()[1] is not None:
            continue
        ordinary = type(slot.raw) is nn.Parameter and slot.raw.layout == torch.strided
        if slot.is_parameter and not ordinary:
            raise TypeError(
                f"{slot.path} is a {type(slot.raw).__name__} with layout {slot.raw.layout}, and "
                "BMTrain holds only ordinary parameters. Replace it with one."
            )
        if ordinary and (slot.raw._backward_hooks or slot.raw._post_accumulate_grad_hooks):
            raise ValueError(
                f"{slot.path} has a gradient hook, which cannot follow it onto BMTrain, where each "
                "rank has a flat stretch of it. Remove the hook."
            )


def distributed(parameter: torch.Tensor, *, cut: bool = False) -> nn.Parameter:
    """Return this rank's stretch of a parameter, which must be the same on all ranks.

    One that ``parallelize`` has cut is the same, and is split, only across the replicas.
    """
    values = parameter.detach().contiguous()
    split = bmt.DistributedParameter(values, parameter.requires_grad, tp_mode=cut)
    gathering.watch(split)
    return split


def adopt(model: nn.Module, *, blocks: bool) -> nn.Module:
    """Collective: distribute rank 0's values of whatever in ``model`` is still plain."""
    world = group.named("comm")
    # The originals are kept as keys, so that no id is reused while this runs.
    replacements: dict[torch.Tensor, Any] = {}
    for slot in tree.tensors(model):
        raw = slot.raw
        if isinstance(raw, bmt.DistributedParameter):
            continue
        if raw not in replacements:
            value = raw.detach().to(world.device, copy=True).requires_grad_(raw.requires_grad)
            cut = cuts.is_cut(slot.layer, slot.name)
            copy_from_first(value, group.named("tp_zero_comm") if cut else world)
            if slot.is_parameter and is_distributable(raw):
                value = distributed(value, cut=cut)
            elif slot.is_parameter:
                value = nn.Parameter(value, raw.requires_grad)
            replacements[raw] = value
        slot.replace(replacements[raw])
    del replacements
    group.publish()

    fresh = [layer for _, layer in tree.modules(model) if not _is_native(layer)]
    for layer in fresh:
        layer.__class__ = _adopted_class(type(layer))  # type: ignore[arg-type]
    if blocks:
        for container, key in list(units.repeated(model, _suits_a_block)):
            container._modules[key] = LayerBlock(container._modules[key])
        group.publish()
    return model


def _is_native(layer: nn.Module) -> bool:
    return isinstance(layer, bmt.DistributedModule | bmt.TransformerBlockList)


@cache
def _adopted_class(cls: type) -> type:
    # The same name: transformers keys tables by it, and writes it into config.json.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, PLAIN_CLASS: cls}
    bases = (Adopted,) if cls is nn.Module else (cls, Adopted)
    return type(cls.__name__, bases, names)


def _suits_a_block(layer: nn.Module) -> bool:
    raws = (slot.raw for slot in tree.parameters(layer))
    return all(
        isinstance(module, Adopted) and not isinstance(module, bmt.Block)
        for module in layer.modules()
    ) and all(isinstance(raw, bmt.DistributedParameter) and not raw._in_block for raw in raws)
