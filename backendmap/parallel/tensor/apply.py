"""Carrying out a scheme on this rank. Nothing here communicates, and nothing is checked."""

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
from backendmap.parallel.tensor import styles
from backendmap.parallel.tensor.bound_plan import BoundTPPlan
from backendmap.parallel.tensor.head_partition import even_partition, get_segments
from backendmap.parallel.tensor.model_info import ModelInfo
from backendmap.parallel.tensor.tp_region import TPRegion

Select = Callable[[torch.Tensor, int, DimPartition, int], torch.Tensor]


def layer_partitions(
    scheme: BoundTPPlan, inventory: ModelInfo, ranks: int
) -> dict[str, tuple[int, DimPartition]]:
    """Return for each sharded layer the dimension of its logical weight, and the partition."""
    found = {}
    for name, style in scheme.alone.items():
        size = inventory.layers[name].shape[style.shard_dim]
        found[name] = style.shard_dim, even_partition(size, ranks)
    for block in scheme.blocks:
        deal = block.deal(ranks)
        for name, shares in zip(block.columns, block.spec.columns.values(), strict=True):
            found[name] = 0, deal.cut(get_segments(shares, inventory.layers[name].shape[0]))
        found[block.row] = 1, deal.cut(get_segments("heads", block.width))
    return found


def tensor_partitions(
    scheme: BoundTPPlan, inventory: ModelInfo, ranks: int
) -> Iterator[tuple[str, int, DimPartition]]:
    """Yield the name of each tensor that is cut, with the dimension as it is stored."""
    for name, (dim, cut) in layer_partitions(scheme, inventory, ranks).items():
        yield (
            traversal.join_name(name, "weight"),
            1 - dim if inventory.layers[name].transposed else dim,
            cut,
        )
        if dim == 0 and (bias := traversal.join_name(name, "bias")) in inventory.shapes:
            yield bias, 0, cut
    for block in scheme.blocks:
        for relative, (dim, shares) in block.spec.tensors.items():
            name = block.path(relative)
            yield (
                name,
                dim,
                block.deal(ranks).cut(get_segments(shares, inventory.shapes[name][dim])),
            )


def _own_copy(whole: torch.Tensor, dim: int, cut: DimPartition, position: int) -> torch.Tensor:
    return cut.select(whole, dim, position).clone(memory_format=torch.contiguous_format)


def shard_parameters(
    modules: Mapping[str, nn.Module],
    scheme: BoundTPPlan,
    inventory: ModelInfo,
    dims: ParallelDims,
    select: Select = _own_copy,
) -> None:
    """Replace each split tensor with this rank's part, under every name that it has."""
    done, group = set(), dims.group("tp")
    for name, dim, cut in tensor_partitions(scheme, inventory, group.size):
        if name in done:
            continue
        done.update(inventory.ties[name])
        holder, _, own = name.rpartition(".")
        if isinstance(loose := vars(modules[holder]).get(own), torch.Tensor):
            module_state.patch_attr(modules[holder], own, select(loose, dim, cut, group.rank))
            continue
        paths = (path.rpartition(".") for path in inventory.ties[name])
        refs = [ParamRef(name, modules[module], own) for module, _, own in paths]
        whole = refs[0].raw
        part = select(whole.detach(), dim, cut, group.rank)
        if refs[0].is_parameter:
            part = nn.Parameter(part, whole.requires_grad)
        for ref in refs:
            ref.replace(part)
            state = module_state.ensure_state(ref.layer)
            state.dims, state.partitions[ref.name] = dims, (dim, cut)


def apply_tp(
    model: nn.Module, scheme: BoundTPPlan, inventory: ModelInfo, dims: ParallelDims
) -> None:
    """Shard the model's tensors, and replace each sharded layer's ``forward`` with its style."""
    modules, group = dict(traversal.named_modules(model)), dims.group("tp")
    with torch.inference_mode(False):
        shard_parameters(modules, scheme, inventory, dims)
    partitions = layer_partitions(scheme, inventory, group.size)

    def apply_style(style: type[styles.ParallelStyle], name: str, *block: Any) -> None:
        layer, transposed = modules[name], inventory.layers[name].transposed
        sharded = styles.ShardedLayer(name, layer, partitions[name][1], dims, transposed, *block)
        module_state.patch_attr(layer, "forward", style(sharded))

    for name, style in scheme.alone.items():
        apply_style(style, name)
    fork = RNGTracker(group.rank)
    for block in scheme.blocks:
        region = TPRegion(block, modules[block.owner], dims, fork)
        for name in block.spec.columns:
            apply_style(styles.ColwiseParallel, block.path(name), region, name in block.spec.inner)
        apply_style(styles.RowwiseParallel, block.row, region)
        for relative, segments in block.spec.gathered.items():
            name, cut = block.path(relative), block.deal(group.size).cut(tuple(segments))
            norm = styles.ReplicatedNorm(styles.ShardedLayer(name, modules[name], cut, dims))
            module_state.patch_attr(modules[name], "forward", norm)
