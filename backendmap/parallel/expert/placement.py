"""Keeping only this rank's experts, under ``ep``. Nothing here communicates.

Every rank keeps every parameter's name. Of an expert that lives elsewhere it has an empty tensor.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn

from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.partition import DimPartition
from backendmap.model import expert_shards, traversal
from backendmap.model.adapter_state import adapter_parameter_names
from backendmap.model.storage import ParamRef
from backendmap.parallel.balanced_split import balanced_split
from backendmap.parallel.expert.layer import ExpertLayer


def check_placement(model: nn.Module, layers: Sequence[ExpertLayer]) -> None:
    """Raise if `place_experts` could not give each of the experts' tensors one home."""
    modules = dict(traversal.named_modules(model, aliases=True))
    holders = Counter(id(ref.raw) for ref in traversal.tensor_refs(model))
    placed: set[int] = set()
    for layer in layers:
        members = (
            ref for name in layer.members for ref in _member_tensors(modules[layer.name], name)
        )
        for ref in (*_fused_tensors(modules[layer.name], layer), *members):
            if not ref.piece().shape:
                cause = "is a scalar, with no dimension to leave empty on the other ranks"
            elif holders[id(ref.raw)] > 1 or id(ref.raw) in placed:
                cause = "is shared with another expert or layer"
            else:
                placed.add(id(ref.raw))
                continue
            raise NotImplementedError(
                f"{layer.path(ref.path)} {cause}, so ep cannot give it to one rank. Give each "
                "expert ordinary tensors of its own, or leave out ep."
            )


def place_experts(module: nn.Module, layer: ExpertLayer, dims: ParallelDims) -> None:
    """Keep in the layer's module only this rank's share of the experts, with their adapters."""
    shares = balanced_split(range(layer.count), dims.size("ep"))
    by_expert = DimPartition(layer.count, tuple((each,) if each else () for each in shares), "ep")
    with torch.inference_mode(False):
        for ref in _fused_tensors(module, layer):
            expert_shards.keep_local(ref, by_expert, dims)
        for index, name in enumerate(layer.members):
            expert_shards.mark_member(module.get_submodule(name))
            homes = tuple((range(1),) if index in share else () for share in shares)
            for ref in _member_tensors(module, name):
                expert_shards.keep_local(ref, DimPartition(1, homes, "ep"), dims)
    expert_shards.mark_expert_layer(module)


def _fused_tensors(module: nn.Module, layer: ExpertLayer) -> list[ParamRef]:
    refs = traversal.tensor_refs(module) if layer.tensors else []
    fused = [ref for ref in refs if ref.path in layer.tensors]
    adapters = {(r.layer, n) for r in fused for n in adapter_parameter_names(r.layer, of=r.name)}
    return fused + [ref for ref in refs if (ref.layer, ref.name) in adapters]


def _member_tensors(module: nn.Module, name: str) -> list[ParamRef]:
    refs = traversal.tensor_refs(module.get_submodule(name))
    # A scalar buffer, such as a constant or a norm's count of batches, stays on all ranks.
    kept = (ref for ref in refs if ref.is_parameter or ref.raw.dim())
    return [ParamRef(traversal.join_name(name, ref.path), ref.layer, ref.name) for ref in kept]
