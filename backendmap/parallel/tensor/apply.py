"""Applying a bound plan on this rank. Nothing here communicates, and nothing is checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.partition import DimPartition
from backendmap.distributed.rng import RNGTracker
from backendmap.model import module_state, traversal
from backendmap.model.storage import ParamRef
from backendmap.parallel.expert.tensor_parallel import (
    ExpertRegion,
    MemberColwiseParallel,
    MemberRowwiseParallel,
)
from backendmap.parallel.multihead.attention import ParallelAttention, attention_partitions
from backendmap.parallel.multihead.encoder import patch_encoders
from backendmap.parallel.tensor import styles
from backendmap.parallel.tensor.bound_plan import BoundTPPlan
from backendmap.parallel.tensor.head_partition import even_partition
from backendmap.parallel.tensor.model_info import ModelInfo
from backendmap.parallel.tensor.tp_region import TPRegion

Select = Callable[[torch.Tensor, int, DimPartition, int], torch.Tensor]

_BLOCK_STYLES = styles.ColwiseParallel, styles.RowwiseParallel
_MEMBER_STYLES = MemberColwiseParallel, MemberRowwiseParallel


def layer_partitions(
    bound_plan: BoundTPPlan, model_info: ModelInfo, ranks: int
) -> dict[str, tuple[int, DimPartition]]:
    """Return for each sharded layer the dimension of its logical weight, and the partition."""
    found = {}
    for name, style in bound_plan.standalone.items():
        size = model_info.layers[name].shape[style.shard_dim]
        found[name] = style.shard_dim, even_partition(size, ranks)
    for block in bound_plan.blocks:
        heads = block.partition_heads(ranks)
        for name, shard_by in zip(block.columns, block.spec.columns.values(), strict=True):
            found[name] = 0, heads.partition_by(shard_by, model_info.layers[name].shape[0])
        found[block.row] = 1, heads.partition_by("heads", block.width)
    return found


def tensor_partitions(
    bound_plan: BoundTPPlan, model_info: ModelInfo, ranks: int
) -> Iterator[tuple[str, int, DimPartition]]:
    """Yield each sharded tensor's name, its sharded dimension as stored, and the partition."""
    for name, (dim, partition) in layer_partitions(bound_plan, model_info, ranks).items():
        stored_dim = 1 - dim if model_info.layers[name].transposed else dim
        yield traversal.join_name(name, "weight"), stored_dim, partition
        if dim == 0 and (bias := traversal.join_name(name, "bias")) in model_info.shapes:
            yield bias, 0, partition
    for block in bound_plan.blocks:
        heads = block.partition_heads(ranks)
        for relative, (dim, shard_by) in block.spec.tensors.items():
            name = block.path(relative)
            yield name, dim, heads.partition_by(shard_by, model_info.shapes[name][dim])
    for experts in bound_plan.expert_blocks:
        if (layout := experts.layout) is not None:
            for relative in layout.tensors:
                name, parts = experts.path(relative), layout.split(ranks)
                yield name, *layout.partition(relative, model_info.shapes[name], parts)
    for name in bound_plan.attention:
        for relative, dim, partition in attention_partitions(model_info.modules[name], ranks):
            yield traversal.join_name(name, relative), dim, partition


def _copy_shard(
    full: torch.Tensor, dim: int, partition: DimPartition, group_rank: int
) -> torch.Tensor:
    return partition.select(full, dim, group_rank).clone(memory_format=torch.contiguous_format)


def shard_parameters(
    modules: Mapping[str, nn.Module],
    bound_plan: BoundTPPlan,
    model_info: ModelInfo,
    dims: ParallelDims,
    select: Select = _copy_shard,
) -> None:
    """Replace each tensor that the plan shards with its local shard, under all of its names."""
    done, group = set(), dims.group("tp")
    for name, dim, partition in tensor_partitions(bound_plan, model_info, group.size):
        if name in done:
            continue
        done.update(model_info.ties[name])
        parent, _, leaf = name.rpartition(".")
        if isinstance(attribute := vars(modules[parent]).get(leaf), torch.Tensor):
            module_state.patch_attr(
                modules[parent], leaf, select(attribute, dim, partition, group.rank)
            )
            continue
        paths = (path.rpartition(".") for path in model_info.ties[name])
        refs = [ParamRef(name, modules[module], leaf) for module, _, leaf in paths]
        full = refs[0].raw
        shard = select(full.detach(), dim, partition, group.rank)
        if refs[0].is_parameter:
            shard = nn.Parameter(shard, full.requires_grad)
        for ref in refs:
            ref.replace(shard)
            state = module_state.ensure_state(ref.layer)
            state.dims, state.partitions[ref.name] = dims, (dim, partition)


def apply_tp(
    model: nn.Module, bound_plan: BoundTPPlan, model_info: ModelInfo, dims: ParallelDims
) -> None:
    """Shard the model's tensors, and replace each sharded layer's ``forward`` with its style."""
    modules, group = dict(traversal.named_modules(model)), dims.group("tp")
    with torch.inference_mode(False):
        shard_parameters(modules, bound_plan, model_info, dims)
    partitions = layer_partitions(bound_plan, model_info, group.size)

    def apply_style(style: type[styles.ParallelStyle], name: str, *block: Any) -> None:
        partition, transposed = partitions[name][1], model_info.layers[name].transposed
        style._apply(styles.ShardedLayer(name, modules[name], partition, dims, transposed, *block))

    for name, style in bound_plan.standalone.items():
        apply_style(style, name)
    rng_tracker = RNGTracker(group.rank)
    members: dict[str, ExpertRegion] = {}
    for experts in bound_plan.expert_blocks:
        expert_region = ExpertRegion(experts, modules[experts.owner], dims, rng_tracker)
        members |= dict.fromkeys(map(experts.path, experts.rows), expert_region)
    for block in bound_plan.blocks:
        region = TPRegion(block, modules[block.owner], dims, rng_tracker)
        column, row = _MEMBER_STYLES if block.row in members else _BLOCK_STYLES
        for name in block.spec.columns:
            apply_style(column, block.path(name), region, name in block.spec.inner)
        apply_style(row, block.row, region)
        for name in block.layers if block.row in members else ():
            vars(modules[name])["forward"].experts = members[block.row]
        for relative, segments in block.spec.gathered.items():
            name = block.path(relative)
            partition = block.partition_heads(group.size).partition_dim(tuple(segments))
            styles.ReplicatedNorm._apply(styles.ShardedLayer(name, modules[name], partition, dims))
    for name in bound_plan.attention:
        ParallelAttention(name, modules[name], dims, rng_tracker)
    patch_encoders(model)
