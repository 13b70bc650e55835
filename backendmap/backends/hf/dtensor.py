"""The boxes and groups of torch's DTensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from itertools import product
from math import prod
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from backendmap.distributed.process_group import Group, TorchGroup
from backendmap.layout.boxes import ShardMetadata, contiguous_ranges, slices
from backendmap.model.piece import Piece

Shape = tuple[int, ...]
_Interval = tuple[int, int, int]


def mesh_dim_group(mesh: DeviceMesh, dim: int | str) -> Group:
    device = torch.device(mesh.device_type)
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    return TorchGroup(mesh.get_group(dim), device)


def local_shard(name: str, tensor: DTensor, shape_on: Callable[[int], Shape]) -> Piece:
    """``shape_on`` gives the DTensor's shape on a rank, which tensor parallelism may vary."""
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError(f"{name} lives on {mesh}, without this rank. Call this on its ranks only.")
    for placement in tensor.placements:
        if not (placement.is_replicate() or hasattr(placement, "_split_tensor")):
            raise ValueError(
                f"{name} has the placement {placement}, so no rank holds its values. "
                "Redistribute it to Shard or Replicate."
            )

    local = tensor._local_tensor.detach()
    expected, held = _held(tensor.placements, mesh.shape, shape, tuple(coordinate))
    if tuple(local.shape) != expected and (local.numel() or all(expected)):
        raise ValueError(
            f"{name}: {tensor.placements} gives this rank {expected} of {shape}, but it holds "
            f"{tuple(local.shape)}. Split it as torch.chunk does, or use distribute_tensor()."
        )
    parts = [(box, local if box.shard_sizes == local.shape else local[at]) for at, box in held]
    axes = [
        mesh_dim_group(mesh, dim) for dim, p in enumerate(tensor.placements) if not p.is_replicate()
    ]
    return Piece(tensor, shape, parts, tuple(axes), boxes=partial(_boxes_by_rank, tensor, shape_on))


@lru_cache(maxsize=1024)
def _held(
    placements: tuple[Any, ...], counts: Shape, shape: Shape, coordinate: tuple[int, ...]
) -> tuple[Shape, list[tuple[tuple[slice, ...], ShardMetadata]]]:
    """Return a rank's local shape, and each of its boxes after its place in the local tensor."""
    stretches = _stretches(placements, counts, shape, coordinate, {})
    sizes = tuple(sum(length for _, _, length in along) for along in stretches)
    return sizes, [(slices(at, box.shard_sizes), box) for at, box in _boxes(stretches)]


def _stretches(
    placements: tuple[Any, ...],
    counts: Shape,
    shape: Shape,
    coordinate: tuple[int, ...],
    splits: dict[tuple[int, ...], list[torch.Tensor]],
) -> list[list[_Interval]]:
    """Return, for each dimension, the stretches of it that the rank at ``coordinate`` holds.

    ``splits`` keeps the chunks along each axis, for other ranks that share the outer coordinates.
    """
    # Split the indices as torch splits the values. That covers strided and nested placements.
    indices: dict[int, torch.Tensor] = {}
    for mesh_dim, placement in enumerate(placements):
        if placement.is_replicate():
            continue
        dim, count = placement.dim, counts[mesh_dim]
        along = [-1 if other == dim else 1 for other in range(len(shape))]
        outer = coordinate[:mesh_dim]
        if outer not in splits:
            if dim not in indices:
                indices[dim] = torch.arange(shape[dim], device="cpu").view(along)
            splits[outer], _ = placement._split_tensor(indices[dim], count, with_padding=False)
        indices[dim] = splits[outer][coordinate[mesh_dim]]
    return [
        contiguous_ranges(indices[dim].flatten().tolist()) if dim in indices else [(0, 0, size)]
        for dim, size in enumerate(shape)
    ]


def _boxes(stretches: list[list[_Interval]]) -> Iterator[tuple[tuple[int, ...], ShardMetadata]]:
    """Yield each box, after its offsets within the local tensor."""
    for box in product(*stretches):
        held, offsets, sizes = (tuple(stretch[field] for stretch in box) for field in range(3))
        yield held, ShardMetadata(offsets, sizes)


def _boxes_by_rank(
    tensor: DTensor, shape_on: Callable[[int], Shape]
) -> dict[int, list[ShardMetadata]]:
    mesh = tensor.device_mesh

    @cache
    def held(shape: Shape) -> list[list[ShardMetadata]]:
        splits: dict[tuple[int, ...], list[torch.Tensor]] = {}
        return [
            [box for _, box in _boxes(_stretches(tensor.placements, mesh.shape, shape, at, splits))]
            for at in product(*map(range, mesh.shape))
        ]

    # A mesh that was sliced from a larger one has twins on the other ranks.
    twins = mesh._layout.remap_to_tensor(mesh._rank_map).reshape(-1, mesh.size()).tolist()
    return {
        rank: boxes
        for ranks in twins
        for rank, boxes in zip(ranks, held(shape_on(ranks[0])), strict=True)
    }


def replica_groups(
    name: str, tensor: DTensor, world_size: int, *, managed: bool
) -> tuple[Group, ...]:
    """Return the groups over which the parameter is repeated, and which nothing else averages.

    ``managed`` says that FSDP2 averages over the parameter's own mesh.
    """
    mesh = tensor.device_mesh
    repeated = [] if managed else [d for d, p in enumerate(tensor.placements) if p.is_replicate()]
    groups = [mesh_dim_group(mesh, dim) for dim in repeated]
    if mesh.size() < world_size:
        root, own = mesh._get_root_mesh(), mesh.mesh_dim_names or ()
        others = [mesh_dim_group(root, dim) for dim in root.mesh_dim_names or () if dim not in own]
        reach = mesh.size() * prod(group.size for group in others)
        if reach != world_size:
            raise ValueError(
                f"{name} lives on {mesh.size()} of {world_size} ranks, and which of the others "
                "hold its copies is unknown. Slice its mesh, by name, from one mesh of all ranks."
            )
        groups += others
    return tuple(group for group in groups if group.size > 1)
