"""A set of ranks, and the few collectives that backendmap needs from any framework."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist

Reduction = Literal["sum", "prod", "max", "min"]

_REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}

_LINGER_SECONDS = 5e-3


class Group(ABC):
    """Ranks that communicate. Collectives work in place, on contiguous tensors on ``device``.

    Two objects for the same ranks and communicator are equal, and hash alike.
    """

    device: torch.device

    @staticmethod
    def of(process_group: Any) -> Group:
        """Return the group for a process group of torch.distributed."""
        if "nccl" in str(dist.get_backend(process_group)):
            return TorchGroup(process_group, torch.device("cuda", torch.cuda.current_device()))
        return TorchGroup(process_group, torch.device("cpu"))

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def all_reduce(self, tensor: torch.Tensor, op: Reduction = "sum") -> None: ...

    @abstractmethod
    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None: ...


@dataclass(frozen=True)
class TorchGroup(Group):
    """A process group of torch.distributed. It need not be registered with the default one."""

    handle: Any
    device: torch.device

    @property
    def rank(self) -> int:
        return self.handle.rank()

    @property
    def size(self) -> int:
        return self.handle.size()

    def all_reduce(self, tensor: torch.Tensor, op: Reduction = "sum") -> None:
        self.handle.allreduce([tensor], _REDUCTIONS[op]).wait()

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        self.handle.broadcast(tensor, root).wait()

    def all_gather(self, whole: torch.Tensor, part: torch.Tensor) -> None:
        self.handle._allgather_base(whole, part).wait()

    def broadcast_each(self, parts: Sequence[torch.Tensor]) -> None:
        """Fill each part from the rank of that number, all at once."""
        started = [self.handle.broadcast(p, root) for root, p in enumerate(parts) if p.numel()]
        for work in started:
            work.wait()

    def reduce_scatter(self, part: torch.Tensor, whole: torch.Tensor) -> None:
        self.handle._reduce_scatter_base(part, whole).wait()

    def all_to_all(
        self, received: torch.Tensor, sent: torch.Tensor, taken: list[int], given: list[int]
    ) -> None:
        """``taken`` and ``given`` count the elements from and for each rank."""
        work = self.handle.alltoall_base(received, sent, taken, given)
        if not received.is_cuda:
            _linger(work)
        work.wait()

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self.handle.send([tensor], peer, 0).wait()

    def receive(self, tensor: torch.Tensor, peer: int) -> None:
        self.handle.recv([tensor], peer, 0).wait()


def _linger(work: Any) -> None:
    """Stay awake for a moment. On gloo, waking an idle core takes longer than a small exchange."""
    deadline = time.perf_counter() + _LINGER_SECONDS
    while not work.is_completed() and time.perf_counter() < deadline:
        os.sched_yield()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the bytes of ``tensor`` in row-major order: a view, if it is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def copy_from_first(tensor: torch.Tensor, group: Group) -> None:
    """Collective: overwrite ``tensor``, of any dtype, strides and device, with rank 0's."""
    if group.size > 1 and tensor.numel():
        # A copy, so that a graph which saved the tensor on rank 0 stays valid.
        sent = tensor.detach().to(group.device, memory_format=torch.contiguous_format, copy=True)
        group.broadcast(as_bytes(sent))
        tensor.data.copy_(sent)
