"""Cross-rank checks that local tensors are shards or replicas of one global tensor."""

from __future__ import annotations

import json
from typing import Any, NoReturn

import torch

from backendmap.distributed import device_mesh, state
from backendmap.distributed.collectives import all_gather_bytes
from backendmap.distributed.consensus import tensor_checksum
from backendmap.distributed.process_group import TorchGroup
from backendmap.layout.chunking import get_dim_map
from backendmap.layout.dtensor import dtype_name
from backendmap.layout.errors import LayoutError
from backendmap.layout.mesh import Mesh
from backendmap.layout.placement import REPLICATED, Placement, placement_of_grad
from backendmap.layout.sharding_spec import ShardingSpec
from backendmap.spmd import config, spec

ShardSummary = dict[str, Any]


def mesh_group(mesh: Mesh) -> TorchGroup:
    return device_mesh.get_group(tuple(sorted(mesh.device_ids)), state.device())


def check_shards(where: str, tensor: torch.Tensor, sharding: ShardingSpec) -> None:
    """Collective over the mesh. Raise on all its ranks unless the tensor has this layout."""
    infer_global_shape(where, tensor, sharding.mesh, sharding.placement, sharding.shape)


def infer_global_shape(
    where: str,
    tensor: torch.Tensor,
    mesh: Mesh,
    placement: Placement,
    shape: tuple[int, ...] | None,
) -> tuple[int, ...]:
    """Collective. Check as ``check_shards`` does, and return the global shape, given or not."""
    local = spec.to_local(tensor)
    replicated_axes = [
        axis for axis, entry in enumerate(placement) if entry == REPLICATED and mesh.shape[axis] > 1
    ]
    own = {
        "the dtype": dtype_name(local.dtype),
        "the number of dimensions": tensor.ndim,
        "the placement": f'"{placement}"',
        "the global shape": shape and str(shape),
        "held": tuple(local.shape),
        "checksum": tensor_checksum(local)[-1] if replicated_axes and not local.is_meta else None,
    }
    text = json.dumps(own).encode()
    texts = all_gather_bytes(text, mesh_group(mesh)) if mesh.size > 1 else [text]
    summaries = dict(zip(sorted(mesh.device_ids), map(json.loads, texts), strict=True))

    first = min(summaries)
    for topic in ("the dtype", "the number of dimensions", "the placement", "the global shape"):
        for rank, summary in summaries.items():
            if summary[topic] != summaries[first][topic]:
                _raise_mismatch(where, topic, {r: summaries[r][topic] for r in (first, rank)})
    sharding = ShardingSpec(
        shape or _sum_local_shapes(summaries, mesh, placement, tensor.ndim), mesh, placement
    )
    for rank, summary in summaries.items():
        held, expected = tuple(summary["held"]), sharding.local_shape(rank)
        if held != expected and (all(held) or all(expected)):
            raise LayoutError(
                f"{where}: the ranks disagree on the shape. Rank {first} holds "
                f"{tuple(summaries[first]['held'])} and rank {rank} holds {held}, where {sharding} "
                f"gives it {expected} of {sharding.shape}. Split the tensor as torch.chunk does."
            )
    for rank, summary in summaries.items():
        for axis in replicated_axes:
            other = mesh.submesh(axis, rank).device_ids[0]
            if summary["checksum"] != summaries[other]["checksum"]:
                raise LayoutError(
                    f"{where}: {sharding} says that ranks {other} and {rank} have the same values, "
                    f"but they differ. Seed whatever makes them; or, if they are shards or "
                    f"partial sums, state S or P for axis {axis}."
                )
    return sharding.shape


def _raise_mismatch(where: str, topic: str, found: dict[int, object]) -> NoReturn:
    sides = " and ".join(f"rank {rank} has {value}" for rank, value in found.items())
    raise LayoutError(f"{where}: the ranks disagree on {topic}: {sides}. Make it the same on all.")


def _sum_local_shapes(
    summaries: dict[int, ShardSummary], mesh: Mesh, placement: Placement, ndim: int
) -> tuple[int, ...]:
    """Add up each dimension along the axes that shard it."""
    return tuple(
        sum(summaries[rank]["held"][dim] for rank in mesh.submesh(axes, min(summaries)).device_ids)
        for dim, axes in enumerate(get_dim_map(placement, mesh, ndim).axes)
    )


def mark_local(
    tensor: torch.Tensor, sharding: ShardingSpec, gradient: Placement | None = None
) -> torch.Tensor:
    """Mark a local result. At the collective level, also check the gradient that comes back."""
    if tensor.requires_grad and config.check_level() == config.COLLECTIVE:
        expected = sharding.to(gradient or placement_of_grad(sharding.placement))
        where = "The gradient of a local tensor (see grad_placement in redistribute)"
        tensor.register_hook(
            lambda found: found if found is None else check_shards(where, found, expected)
        )
    return spec.set_spec(tensor, sharding)
