"""The local shards and process groups of torch's DTensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from itertools import groupby, product
from math import prod
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from backendmap._compat.c10d import root_mesh, sibling_meshes
from backendmap._compat.dtensor import is_sharding, local_tensor, split_tensor
from backendmap.layout import ShardMetadata
from backendmap.plugin import Group, Piece

Shape = tuple[int, ...]
# The local offset, global offset and length of a range of one dimension.
_Interval = tuple[int, int, int]


def _mesh_dim_group(mesh: DeviceMesh, dim: int | str) -> Group:
    return Group.of(mesh.get_group(dim), mesh.device_type)


def local_shard(
    name: str,
    tensor: DTensor,
    mesh: DeviceMesh,
    shape_on: Callable[[int], Shape],
    get_placements: Callable[[], tuple[Any, ...]],
) -> Piece:
    """Return this rank's local shard of a DTensor.

    ``shape_on`` gives the DTensor's shape on a rank, which tensor parallelism may vary, and
    ``get_placements`` its placements on the ranks that hold any of it.
    """
    shape = tuple(tensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError(f"{name} lives on {mesh}, without this rank. Call this on its ranks only.")
    for placement in tensor.placements:
        if not (placement.is_replicate() or is_sharding(placement)):
            raise ValueError(
                f"{name} has the placement {placement}, so no rank holds its values. "
                "Redistribute it to Shard or Replicate."
            )

    local = local_tensor(tensor).detach()
    expected, local_boxes = _local_shape_and_boxes(
        tensor.placements, mesh.shape, shape, tuple(coordinate)
    )
    if tuple(local.shape) != expected and (local.numel() or all(expected)):
        raise ValueError(
            f"{name}: {tensor.placements} gives this rank {expected} of {shape}, but it holds "
            f"{tuple(local.shape)}. Shard it as torch.chunk does, or use distribute_tensor()."
        )
    views = [
        (box, local if box.shard_sizes == local.shape else local[at]) for at, box in local_boxes
    ]
    axes = [
        _mesh_dim_group(mesh, dim)
        for dim, p in enumerate(tensor.placements)
        if not p.is_replicate()
    ]
    boxes = partial(_boxes_by_rank, get_placements, mesh, shape_on)
    return Piece(tensor, shape, views, tuple(axes), boxes=boxes)


@lru_cache(maxsize=1024)
def _local_shape_and_boxes(
    placements: tuple[Any, ...], mesh_shape: Shape, shape: Shape, coordinate: tuple[int, ...]
) -> tuple[Shape, list[tuple[tuple[slice, ...], ShardMetadata]]]:
    """Return a rank's local shape, and (index into the local tensor, box) for each of its boxes."""
    ranges = _local_ranges(placements, mesh_shape, shape, coordinate, {})
    sizes = tuple(sum(length for _, _, length in along) for along in ranges)
    return sizes, [(ShardMetadata(at, box.shard_sizes).index, box) for at, box in _to_boxes(ranges)]


def _local_ranges(
    placements: tuple[Any, ...],
    mesh_shape: Shape,
    shape: Shape,
    coordinate: tuple[int, ...],
    splits: dict[tuple[int, ...], list[torch.Tensor]],
) -> list[list[_Interval]]:
    """Return, for each dimension, the ranges of it that the rank at ``coordinate`` holds.

    ``splits`` caches the chunks of each mesh dimension, for ranks with equal outer coordinates.
    """
    # Shard the indices as torch shards the values. That covers strided and nested placements.
    indices: dict[int, torch.Tensor] = {}
    for mesh_dim, placement in enumerate(placements):
        if placement.is_replicate():
            continue
        dim, count = placement.dim, mesh_shape[mesh_dim]
        along = [-1 if other == dim else 1 for other in range(len(shape))]
        outer = coordinate[:mesh_dim]
        if outer not in splits:
            if dim not in indices:
                indices[dim] = torch.arange(shape[dim], device="cpu").view(along)
            splits[outer] = split_tensor(placement, indices[dim], count)
        indices[dim] = splits[outer][coordinate[mesh_dim]]
    return [
        _to_intervals(indices[dim].flatten().tolist()) if dim in indices else [(0, 0, size)]
        for dim, size in enumerate(shape)
    ]


def _to_boxes(ranges: list[list[_Interval]]) -> Iterator[tuple[tuple[int, ...], ShardMetadata]]:
    """Yield (offsets within the local tensor, box) for each box."""
    for box in product(*ranges):
        local_offsets, offsets, sizes = (
            tuple(interval[field] for interval in box) for field in range(3)
        )
        yield local_offsets, ShardMetadata(offsets, sizes)


def _boxes_by_rank(
    get_placements: Callable[[], tuple[Any, ...]],
    mesh: DeviceMesh,
    shape_on: Callable[[int], Shape],
) -> dict[int, list[ShardMetadata]]:
    placements = get_placements()

    @cache
    def boxes_for_shape(shape: Shape) -> list[list[ShardMetadata]]:
        splits: dict[tuple[int, ...], list[torch.Tensor]] = {}
        return [
            [box for _, box in _to_boxes(_local_ranges(placements, mesh.shape, shape, at, splits))]
            for at in product(*map(range, mesh.shape))
        ]

    # A mesh that was sliced from a larger one has siblings on the other ranks.
    siblings = sibling_meshes(mesh)
    return {
        rank: boxes
        for ranks in siblings
        for rank, boxes in zip(ranks, boxes_for_shape(shape_on(ranks[0])), strict=True)
    }


def replica_groups(
    name: str, tensor: DTensor, mesh: DeviceMesh, world_size: int, *, managed: bool
) -> tuple[Group, ...]:
    """Return the groups that replicate the parameter, and over which nothing else averages.

    ``managed`` says that FSDP2 averages over the parameter's own mesh.
    """
    replicated = [] if managed else [d for d, p in enumerate(tensor.placements) if p.is_replicate()]
    groups = [_mesh_dim_group(mesh, dim) for dim in replicated]
    if mesh.size() < world_size:
        root, own = root_mesh(mesh), mesh.mesh_dim_names or ()
        others = [_mesh_dim_group(root, dim) for dim in root.mesh_dim_names or () if dim not in own]
        covered = mesh.size() * prod(group.size for group in others)
        if covered != world_size:
            raise ValueError(
                f"{name} lives on {mesh.size()} of {world_size} ranks, and which of the others "
                "hold its replicas is unknown. Slice its mesh, by name, from one mesh of all ranks."
            )
        groups += others
    return tuple(group for group in groups if group.size > 1)


def tensor_parallel_size(name: str, tensor: DTensor, outer: int) -> int:
    """Return how many ranks shard a weight, past the ``outer`` mesh dimensions of FSDP2."""
    mesh, placements = tensor.device_mesh, tensor.placements
    dims = [d for d in range(outer, mesh.ndim) if is_sharding(placements[d]) and mesh.size(d) > 1]
    if not dims:
        return 1
    size = prod(map(mesh.size, dims))
    rows = torch.tensor(sibling_meshes(mesh)).view(-1, *mesh.shape)
    groups = rows.movedim([d + 1 for d in dims], list(range(-len(dims), 0))).reshape(-1, size)
    if (groups // size != groups[:, :1] // size).any():
        raise NotImplementedError(
            f"{name} is sharded over ranks that are not neighbours. Put the tensor-parallel "
            "dimension last in the mesh, or take the data-parallel rank from your own DeviceMesh."
        )
    return size


def _to_intervals(indices: list[int]) -> list[_Interval]:
    """Group a rank's global indices into contiguous ranges."""
    ranges = (
        list(pairs) for _, pairs in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    )
    return [(*pairs[0], len(pairs)) for pairs in ranges]
