"""Private names of ``torch.distributed``: process groups, meshes and DDP."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from backendmap._compat.features import disable_missing


def start_all_gather(group: Any, output: torch.Tensor, shard: torch.Tensor) -> Any:
    """Collective: start an all-gather on a group that need not be registered; return the work."""
    return group._allgather_base(output, shard)


def start_reduce_scatter(group: Any, shard: torch.Tensor, full: torch.Tensor) -> Any:
    """Collective: start a reduce-scatter, like ``start_all_gather``; return the work."""
    return group._reduce_scatter_base(shard, full)


def new_backend(
    backend: str, name: str, store: Any, rank: int, ranks: tuple[int, ...], timeout: timedelta
) -> Any:
    """Collective over ``ranks``: return an accelerator's group, as ``new_group`` would make it.

    Unlike that, it needs no default group, and torch.distributed does not know of the result.
    """
    plugin = dist.Backend._plugins.get(backend.upper())
    if plugin is None:
        cls = getattr(dist, f"ProcessGroup{backend.upper()}")
        options = cls.Options()
        options._timeout, options.group_name = timeout, name
        options.global_ranks_in_group = list(ranks)
        return cls(store, rank, len(ranks), options)
    if not plugin.extended_api:
        return plugin.creator_fn(store, rank, len(ranks), timeout)
    options = torch._C._distributed_c10d._DistributedBackendOptions()
    options.store, options.group_rank, options.group_size = store, rank, len(ranks)
    options.timeout, options.group_id, options.global_ranks_in_group = timeout, name, list(ranks)
    return plugin.creator_fn(options, None)


def drop_mesh_groups(mesh: Any) -> None:
    """Make a ``DeviceMesh`` forget its process groups, so that they can be freed."""
    mesh._pg_registry.clear()


def root_mesh(mesh: Any) -> Any:
    """Return the ``DeviceMesh`` that a mesh was sliced from, or else the mesh itself."""
    return mesh._get_root_mesh()


def sibling_meshes(mesh: Any) -> list[list[int]]:
    """Return the ranks of a sliced mesh, and of the same slice on the root's other ranks."""
    return mesh._layout.remap_to_tensor(mesh._rank_map).reshape(-1, mesh.size()).tolist()


def active_ddp() -> DistributedDataParallel | None:
    """Return the DDP whose forward pass is running, if any."""
    return DistributedDataParallel._get_active_ddp_module()


def ddp_parameters(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    """Return the wrapped module's parameters, without those that DDP was told to ignore."""
    return list(ddp._module_parameters)


def ddp_reduced_count(ddp: DistributedDataParallel) -> int | None:
    """Return how many parameters DDP reduces: those that were trainable when it was made."""
    return ddp._get_ddp_logging_data().get("num_parameter_tensors")


def ddp_delayed_parameters(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    """Return the parameters whose all-reduce DDP was told to delay."""
    return list(ddp._delay_all_reduce_params)


disable_missing(globals())
