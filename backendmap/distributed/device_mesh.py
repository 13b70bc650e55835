"""Creating and caching the process groups and the ``DeviceMesh`` of a mesh."""

from __future__ import annotations

import atexit
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from backendmap._compat.c10d import drop_mesh_groups, new_backend
from backendmap.distributed import state
from backendmap.distributed.accelerator import collectives_backend
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.process_group import Group, TorchGroup, is_fake_world
from backendmap.distributed.store import call_with_timeout, new_gloo_group
from backendmap.layout.errors import LayoutError, short_repr
from backendmap.layout.mesh import Mesh
from backendmap.layout.scope import as_mesh

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# Keyed by the world too, which a program may destroy and start again.
_groups: dict[tuple[Group, tuple[int, ...], str], TorchGroup] = {}
_torch_meshes: dict[tuple[Group, Mesh], DeviceMesh] = {}


@atexit.register
def _drop_groups() -> None:
    # After an error, NCCL would wait for the other ranks.
    for group in () if hasattr(sys, "last_value") else _groups.values():
        if group.device.type != "cpu":
            group.handle.shutdown()
    # Joins gloo's threads. One that frees a tensor while Python shuts down aborts the process.
    _groups.clear()
    for mesh in _torch_meshes.values():
        # torch's caches keep the mesh itself.
        drop_mesh_groups(mesh)
    _torch_meshes.clear()


def _require_world(ranks: tuple[int, ...]) -> Group:
    world = state.world()
    if world is None or max(ranks) >= world.size:
        raise LayoutError(
            f"The mesh has rank {max(ranks)}, but the world has {state.world_size()} ranks. "
            "Start enough with backendmap.launch(), or with torchrun and backendmap.init()."
        )
    return world


def check_ranks_exist(mesh: Mesh) -> None:
    """Raise unless all of the mesh's ranks exist."""
    if mesh.device_ids != (0,):
        _require_world(mesh.device_ids)


def get_group(ranks: tuple[int, ...], device: torch.device) -> TorchGroup:
    """Collective over ``ranks``, ascending, the first time: return a group of them.

    torch's ``new_group`` needs all ranks of the world and the default group, which not every
    backend starts. This needs neither.
    """
    world = _require_world(ranks)
    if isinstance(world, TorchGroup) and (len(ranks), device) == (world.size, world.device):
        return world
    return _get_own_group(ranks, device, device.type)


def async_cpu_group() -> TorchGroup:
    """Collective the first time: return a CPU group of all ranks, for a background thread."""
    return _get_own_group(tuple(range(state.world_size())), torch.device("cpu"), "async")


def control_group(fallback: Group, ranks: tuple[int, ...]) -> Group:
    """Collective over ``ranks``, the first time: return a CPU group for comparing their calls.

    Each exchange on it starts with ``compare_calls``, whose message has one size. So ranks that
    come to different calls never mismatch a collective, which may abort them, and wait for no GPU.

    Args:
        fallback: a group of those ranks, for a framework that backendmap did not start.
    """
    if len(ranks) == 1 or not state.has_shared_store():
        return fallback
    return _get_own_group(ranks, torch.device("cpu"), "control")


def world_control_group() -> Group:
    """Collective the first time: return the `control_group` of all ranks."""
    world = _require_world((0,))
    return control_group(world, tuple(range(world.size)))


def _get_own_group(ranks: tuple[int, ...], device: torch.device, purpose: str) -> TorchGroup:
    """Collective over ``ranks``, the first time: return the group that they keep for a purpose."""
    world = _require_world(ranks)
    if (key := (world, ranks, purpose)) not in _groups:
        _groups[key] = TorchGroup(_new_process_group(ranks, world.rank, device), device)
    return _groups[key]


def _new_process_group(ranks: tuple[int, ...], rank: int, device: torch.device) -> Any:
    if is_fake_world():
        return dist.new_group(ranks)
    backend = collectives_backend(device.type)
    if device.type != "cpu" and backend is None:
        raise LayoutError(
            "Expected a tensor on the CPU or on an accelerator that torch.distributed has a "
            f"backend for, found one on {device}. Move it to backendmap.device()."
        )
    shared = state.shared_store()
    name = f"backendmap/{device.type}/{len(ranks)}/{hash(ranks)}"
    # The store may outlive a world, and with it the addresses of an earlier such group.
    generation = call_with_timeout(shared.timeout, shared.add, f"{name}/{rank}", 1)
    name = f"{name}/group{generation}"
    store, group_rank = dist.PrefixStore(name, shared), ranks.index(rank)
    if backend is None:
        return new_gloo_group(store, group_rank, len(ranks), shared.timeout)
    return call_with_timeout(
        shared.timeout, new_backend, backend, name, store, group_rank, ranks, shared.timeout
    )


def torch_mesh(mesh: Any) -> DeviceMesh:
    """Collective over all ranks, the first time for each mesh: return torch's DeviceMesh for it.

    Ranks outside the mesh must call it too. A sub-mesh is sliced from the mesh that it came from.

    Args:
        mesh: a `Mesh`, a ``DeviceMesh``, or a reference to a mesh in a `mesh_scope`.

    Returns:
        The ``DeviceMesh``, which is cached.

    Raises:
        RuntimeError: ``torch.distributed`` is not initialised.
        LayoutError: the mesh has no axes, has a rank that does not exist, or its ranks do not
            ascend along each axis.
        ValueError: the ranks passed different meshes.
    """
    from torch.distributed.device_mesh import DeviceMesh

    mesh = as_mesh(mesh)
    if mesh._torch is not None:
        return mesh._torch
    if not dist.is_initialized():
        raise RuntimeError(
            "torch's DeviceMesh and DTensor need torch.distributed, which is not started. Call "
            'backendmap.init("hf"). On other backends, use local tensors and the local view.'
        )
    if not mesh.ndim:
        raise LayoutError("torch has no mesh without axes. Use device_mesh((1,)).")
    if mesh._origin is not None:
        return _slice_root_mesh(mesh, *mesh._origin)
    world = _require_world(mesh.device_ids)
    if (world, mesh) not in _torch_meshes:
        hint = "Pass one mesh on all ranks; for a mesh of each rank's own, use its submesh()."
        with collective_check([world], "torch_mesh()", hint) as check:
            check.must_match = mesh
            check_ascending(mesh)
        ids = torch.tensor(mesh.device_ids, device="cpu").view(mesh.shape)
        timeout = state.shared_store().timeout
        device_mesh = call_with_timeout(
            timeout, DeviceMesh, world.device.type, ids, mesh_dim_names=mesh.names
        )
        for group in (
            device_mesh.get_all_groups() if world.rank in mesh and not is_fake_world() else ()
        ):
            # A new group would wait for half an hour, whatever the world's timeout is.
            group.set_timeout(timeout)
        _torch_meshes[world, mesh] = device_mesh
    return _torch_meshes[world, mesh]


def torch_mesh_among_members(mesh: Mesh) -> DeviceMesh:
    """Collective: like ``torch_mesh``, for a call that only the mesh's own ranks make."""
    root = mesh if mesh._origin is None else _with_axis_names(mesh._origin[0])
    world = state.world()
    exists = root._torch is not None or (world, root) in _torch_meshes
    if isinstance(world, TorchGroup) and root.size < world.size and not exists:
        raise LayoutError(
            f"{root} has only {root.size} of {world.size} ranks, and torch needs them all to make "
            "its groups. First call torch_mesh(mesh) on every rank, with this same mesh; or "
            "take it as a submesh() of a mesh of all ranks."
        )
    return torch_mesh(mesh)


@lru_cache(maxsize=256)
def check_ascending(mesh: Mesh) -> None:
    """Raise if torch's DTensor would mix up the shards: it gathers in the order of the ranks."""
    ids = torch.tensor(mesh.device_ids, device="cpu").view(mesh.shape)
    if any((ids.diff(dim=axis) < 0).any() for axis in range(mesh.ndim)):
        raise LayoutError(
            f"torch's DTensor needs ranks that ascend along each axis, but {mesh} has "
            f"{short_repr(mesh.device_ids)}. Sort them, or use local tensors and the local view."
        )


def _with_axis_names(mesh: Mesh) -> Mesh:
    """Return the mesh with names for its axes, because torch slices a mesh only by name."""
    names = [f"dim_{axis}" for axis in range(mesh.ndim)]
    return mesh if mesh.names else Mesh(mesh.shape, mesh.device_ids, names)


def _slice_root_mesh(mesh: Mesh, root: Mesh, axes: tuple[int, ...]) -> DeviceMesh:
    root_mesh = torch_mesh(_with_axis_names(root))
    mesh.coordinate(state.rank())
    assert root_mesh.mesh_dim_names is not None
    return root_mesh[tuple(root_mesh.mesh_dim_names[axis] for axis in axes)]
