"""What the Trainer and Fabric both ask of a strategy: its processes, and their collectives."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _all_gather_ddp_if_available, _sync_ddp
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning_utilities.core.rank_zero import rank_zero_only as shared_rank_zero_only

from backendmap.core import discovery
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed import state
from backendmap.distributed.consensus import all_reduce_max
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.integrations.lightning.modules import Parallelization
from backendmap.parallel.loss.logits import gather_logits


class ReplicaStrategy:
    """Goes before one of Lightning's ``ParallelStrategy`` classes.

    ``world_size`` and ``global_rank`` count processes. Reductions and gathers count replicas.
    """

    _parallel: Parallelization
    _dp_group: Any = None
    _timeout: float
    cluster_environment: Any
    parallel_devices: Any
    accelerator: Any
    num_nodes = 1

    def _place_rank(self, launcher_class: type) -> None:
        """Tell Lightning this process's rank, and give it a launcher if no other rank runs yet."""
        cluster, count = self.cluster_environment, len(self.parallel_devices)
        is_started = state.world() is not None or {"RANK", "WORLD_SIZE"} <= os.environ.keys()
        if state.world() is not None:
            rank, size = state.rank(), state.world_size()
        elif is_started:
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        else:
            rank, size = cluster.node_rank() * count + cluster.local_rank(), self.num_nodes * count
        if count * self.num_nodes not in (1, size):
            raise ValueError(
                f"devices={count} and num_nodes={self.num_nodes} do not match the {size} processes "
                "that run already. Change them, or let Lightning start its processes before "
                "anything calls backendmap.init() or from_pretrained()."
            )
        cluster.set_global_rank(rank)
        cluster.set_world_size(size)
        rank_zero_only.rank = shared_rank_zero_only.rank = cluster.global_rank()
        if not (is_started or cluster.creates_processes_externally):
            self._launcher = launcher_class(cluster, count, self.num_nodes)

    @property
    def root_device(self) -> torch.device:
        device_type = self.parallel_devices[0].type
        if device_type == "cpu":
            return torch.device("cpu")
        if state.world() is None:
            return torch.device(device_type, self.cluster_environment.local_rank())
        return state.device()

    def _start_backend(self) -> None:
        """Collective: join the other ranks, unless backendmap or the user has done so."""
        cluster, device_type = self.cluster_environment, self.parallel_devices[0].type
        indices = [device.index for device in self.parallel_devices]
        if device_type != "cpu" and indices != list(range(len(indices))):
            raise ValueError(
                f"BackendMapStrategy cannot take devices={indices}: each rank uses the device of "
                "its local rank. Pass their number, and choose them with CUDA_VISIBLE_DEVICES."
            )
        if state.world() is None and (cluster.world_size() > 1 or device_type != "cpu"):
            if cluster.world_size() > 1:
                os.environ.update(
                    RANK=str(cluster.global_rank()),
                    LOCAL_RANK=str(cluster.local_rank()),
                    WORLD_SIZE=str(cluster.world_size()),
                    MASTER_ADDR=cluster.main_address,
                    MASTER_PORT=str(cluster.main_port),
                )
            state.init(NATIVE_BACKEND, device_type, timeout=self._timeout)
        if discovery.active_backend != NATIVE_BACKEND:
            raise NotImplementedError(
                f"Lightning needs torch.distributed, and these ranks run the backend "
                f"{discovery.active_backend!r}. Start them with {NATIVE_BACKEND!r}."
            )
        if state.device().type != device_type:
            raise ValueError(
                f"Lightning's accelerator is {device_type!r}, but these ranks were started on "
                f"{state.device().type!r}. Pass accelerator={state.device().type!r}."
            )
        self.accelerator.setup_device(self.root_device)

    @property
    def parallel_dims(self) -> ParallelDims:
        """The sizes of the strategy's parallelism, and this rank's index, once the ranks run."""
        if state.world_size() != self.cluster_environment.world_size():
            raise RuntimeError("The ranks have not started yet. Ask in setup(), or after launch().")
        return self._parallel.get_dims()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        dims = self.parallel_dims
        return {"num_replicas": dims.size("dp"), "rank": dims.rank("dp")}

    def _resolve_group(self, group: Any) -> Any:
        """Collective the first time: take the group of all ranks for one rank of each replica."""
        if not dist.is_initialized() or group not in (None, dist.group.WORLD):
            return group
        if self._dp_group is None:
            self._dp_group = self.parallel_dims.process_group("dp")
        return self._dp_group

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not (isinstance(tensor, torch.Tensor) and dist.is_initialized()):
            return tensor
        if reduce_op in ("mean", "avg") and not tensor.is_floating_point():
            # Lightning would round the mean of the replicas' numbers of rows.
            tensor = tensor.to(torch.get_default_dtype())
        return _sync_ddp(
            gather_logits(tensor), self._resolve_group(group), reduce_op or dist.ReduceOp.SUM
        )

    reduce = all_reduce

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        tensor, group = gather_logits(tensor), self._resolve_group(group)
        return _all_gather_ddp_if_available(tensor, group, sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        some, not_all = all_reduce_max(list(state.world_groups()), [int(decision), not decision])
        return not not_all if all else bool(some)

    def barrier(self, name: str | None = None) -> None:
        all_reduce_max(list(state.world_groups()), [0])

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        holder = [obj]
        if state.world_groups():
            dist.broadcast_object_list(holder, src)
        return holder[0]
