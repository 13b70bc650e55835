"""The boxes and groups of torch's DTensor."""

from __future__ import annotations

from itertools import product
from math import prod

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from backendmap.layers.storage import Piece
from backendmap.layout.boxes import ShardMetadata, runs
from backendmap.runtime.group import Group, TorchGroup


def axis(mesh: DeviceMesh, dim: int | str) -> Group:
    device = torch.device(mesh.device_type)
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    return TorchGroup(mesh.get_group(dim), device)


def piece(name: str, tensor: DTensor) -> Piece:
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError(f"{name} lives on {mesh}, without this rank. Call this on its ranks only.")

    # Split the indices as torch splits the values. That covers strided and nested placements.
    indices: dict[int, torch.Tensor] = {}
    axes = []
    for mesh_dim, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "_split_tensor"):
            raise ValueError(
                f"{name} has the placement {placement}, so no rank holds its values. "
                "Redistribute it to Shard or Replicate."
            )
        dim = placement.dim  # type: ignore[attr-defined]
        along = [-1 if other == dim else 1 for other in range(len(shape))]
        if dim not in indices:
            indices[dim] = torch.arange(shape[dim], device="cpu").view(along)
        chunks, _ = placement._split_tensor(indices[dim], mesh.size(mesh_dim), with_padding=False)
        indices[dim] = chunks[coordinate[mesh_dim]]
        axes.append(axis(mesh, mesh_dim))

    local = tensor._local_tensor.detach()
    expected = tuple(indices[d].numel() if d in indices else n for d, n in enumerate(shape))
    if tuple(local.shape) != expected and (local.numel() or all(expected)):
        raise ValueError(
            f"{name}: {tensor.placements} gives this rank {expected} of {shape}, but it holds "
            f"{tuple(local.shape)}. Split it as torch.chunk does, or use distribute_tensor()."
        )
    stretches = [
        runs(indices[dim].flatten().tolist()) if dim in indices else [(0, 0, size)]
        for dim, size in enumerate(shape)
    ]
    parts = []
    for box in product(*stretches):
        held, offsets, sizes = (tuple(stretch[field] for stretch in box) for field in range(3))
        parts.append((ShardMetadata(offsets, sizes), local[ShardMetadata(held, sizes).index]))
    return Piece(tensor, shape, parts, tuple(axes))


def copies(name: str, tensor: DTensor, world_size: int, *, managed: bool) -> tuple[Group, ...]:
    """Return the groups over which the parameter is repeated, and which nothing else averages.

    ``managed`` says that FSDP2 averages over the parameter's own mesh.
    """
    mesh = tensor.device_mesh
    repeated = [] if managed else [d for d, p in enumerate(tensor.placements) if p.is_replicate()]
    groups = [axis(mesh, dim) for dim in repeated]
    if mesh.size() < world_size:
        root, own = mesh._get_root_mesh(), mesh.mesh_dim_names or ()
        others = [axis(root, dim) for dim in root.mesh_dim_names or () if dim not in own]
        reach = mesh.size() * prod(group.size for group in others)
        if reach != world_size:
            raise ValueError(
                f"{name} lives on {mesh.size()} of {world_size} ranks, and which of the others "
                "hold its copies is unknown. Slice its mesh, by name, from one mesh of all ranks."
            )
        groups += others
    return tuple(group for group in groups if group.size > 1)
