"""Carrying out a scheme on this rank. Nothing here communicates, and nothing is checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.rng import RNGTracker
from backendmap.model import cuts, traversal
from backendmap.model.cuts import DimPartition
from backendmap.model.storage import ParamRef
from backendmap.parallel.tensor import forwards
from backendmap.parallel.tensor.bound_plan import BoundTPPlan
from backendmap.parallel.tensor.head_partition import even_partition, get_segments
from backendmap.parallel.tensor.model_info import ModelInfo
from backendmap.parallel.tensor.tp_region import TPRegion

Select = Callable[[torch.Tensor, int, DimPartition, int], torch.Tensor]


def layer_partitions(
    scheme: BoundTPPlan, inventory: ModelInfo, ranks: int
) -> dict[str, tuple[bool, DimPartition]]:
    """Return for each split layer whether its input features are cut, and the cut."""
    found = {}
    for name, style in scheme.alone.items():
        found[name] = (
            style == "row",
            even_partition(inventory.layers[name].shape[style == "row"], ranks),
        )
    for block in scheme.blocks:
        deal = block.deal(ranks)
        for name, shares in zip(block.columns, block.spec.columns.values(), strict=True):
            found[name] = False, deal.cut(get_segments(shares, inventory.layers[name].shape[0]))
        found[block.row] = True, deal.cut(get_segments("heads", block.width))
    return found


def tensor_partitions(
    scheme: BoundTPPlan, inventory: ModelInfo, ranks: int
) -> Iterator[tuple[str, int, DimPartition]]:
    """Yield the name of each tensor that is cut, with the dimension as it is stored."""
    for name, (is_row, cut) in layer_partitions(scheme, inventory, ranks).items():
        yield (
            traversal.join_name(name, "weight"),
            int(is_row != inventory.layers[name].transposed),
            cut,
        )
        if not is_row and (bias := traversal.join_name(name, "bias")) in inventory.shapes:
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
    grid: ParallelDims,
    select: Select = _own_copy,
) -> None:
    """Replace each split tensor with this rank's part, under every name that it has."""
    done = set()
    for name, dim, cut in tensor_partitions(scheme, inventory, grid.tp.size):
        if name in done:
            continue
        done.update(inventory.ties[name])
        holder, _, own = name.rpartition(".")
        if isinstance(loose := vars(modules[holder]).get(own), torch.Tensor):
            cuts.override(modules[holder], grid, own, select(loose, dim, cut, grid.tp.rank))
            continue
        paths = (path.rpartition(".") for path in inventory.ties[name])
        slots = [ParamRef(name, modules[module], own) for module, _, own in paths]
        whole = slots[0].raw
        part = select(whole.detach(), dim, cut, grid.tp.rank)
        if slots[0].is_parameter:
            part = nn.Parameter(part, whole.requires_grad)
        for slot in slots:
            slot.replace(part)
            cuts.mark(slot.layer, grid).cuts[slot.name] = dim, cut


def apply_tp(
    model: nn.Module, scheme: BoundTPPlan, inventory: ModelInfo, grid: ParallelDims
) -> None:
    modules = dict(traversal.named_modules(model))
    with torch.inference_mode(False):
        shard_parameters(modules, scheme, inventory, grid)
    of_layers = layer_partitions(scheme, inventory, grid.tp.size)

    def take_over(cls: type[forwards.Forward], name: str, *rest: Any) -> None:
        made = cls(
            name, modules[name], of_layers[name][1], grid, inventory.layers[name].transposed, *rest
        )
        cuts.override(modules[name], grid, "forward", made)

    for name, style in scheme.alone.items():
        take_over(_ALONE[style], name)
        padding = vars(modules[name]).get("padding_idx")
        if style == "embedding" and padding is not None:
            (rows,) = of_layers[name][1].held[grid.tp.rank]
            own = padding - rows.start if padding in rows else None
            cuts.override(modules[name], grid, "padding_idx", own)
    fork = RNGTracker(grid.tp.rank)
    for block in scheme.blocks:
        region = TPRegion(block, modules[block.owner], grid, fork)
        for name in block.spec.columns:
            take_over(forwards.Column, block.path(name), region, name in block.spec.inner)
        take_over(forwards.Row, block.row, region)
        for relative, segments in block.spec.gathered.items():
            name, cut = block.path(relative), block.deal(grid.tp.size).cut(tuple(segments))
            made = forwards.Gathered(name, modules[name], cut, grid)
            cuts.override(modules[name], grid, "forward", made)


_ALONE = {"embedding": forwards.Embedding, "head": forwards.Column, "row": forwards.Row}
