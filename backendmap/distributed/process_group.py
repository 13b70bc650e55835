"""A set of ranks, and the few collectives that backendmap needs from any framework."""

from __future__ import annotations

import os
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
import torch.distributed as dist

from backendmap._compat.c10d import start_all_gather, start_reduce_scatter

Reduction = Literal["sum", "prod", "max", "min"]

_REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}

_FEW_BYTES, _FEW_RANKS = 16 << 10, 8
_LINGER_SECONDS = 5e-3
_LOST = re.compile("by peer|timed out|timeout|broken pipe|remote process", re.IGNORECASE)


class Group(ABC):
    """Ranks that communicate. Collectives work in place, on contiguous tensors on ``device``.

    Two objects for the same ranks and communicator are equal, and hash alike.
    """

    device: torch.device

    @staticmethod
    def of(process_group: Any, device: torch.device | str | None = None) -> Group:
        """Return the group for a process group of ``torch.distributed``.

        Args:
            process_group: a ``torch.distributed.ProcessGroup``.
            device: where its tensors lie. The default is the current GPU for NCCL, else the CPU.
        """
        if device is None:
            device = "cuda" if "nccl" in str(dist.get_backend(process_group)) else "cpu"
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return TorchGroup(process_group, device)

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def all_reduce(self, tensor: torch.Tensor, op: Reduction = "sum") -> None:
        """Collective: combine the ranks' tensors, and leave the result in each."""

    @abstractmethod
    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        """Collective: overwrite each rank's tensor with that of ``root``, a rank of this group."""

    def _start_all_to_all(
        self, received: torch.Tensor, sent: torch.Tensor, taken: list[int], given: list[int]
    ) -> Callable[[], None]:
        """Return what waits for it. ``taken`` and ``given`` count each rank's elements."""
        raise NotImplementedError

    def __deepcopy__(self, memo: Any) -> Group:
        return self


@dataclass(frozen=True)
class SingleRankGroup(Group):
    """A group of this rank alone. Its collectives leave their tensor as it is."""

    device: torch.device

    @property
    def rank(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return 1

    def all_reduce(self, tensor: torch.Tensor, op: Reduction = "sum") -> None:
        return None

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        return None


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
        if (
            op == "max"
            and tensor.is_cpu
            and 0 < tensor.nbytes <= _FEW_BYTES
            and self.size <= _FEW_RANKS
        ):
            # gloo takes several rounds over it, and this takes one.
            each, counts = tensor.new_empty(self.size, *tensor.shape), [tensor.numel()] * self.size
            self._start_all_to_all(each, tensor.expand_as(each), counts, counts)()
            torch.amax(each, 0, out=tensor)
            return
        _finish(self.handle.allreduce([tensor], _REDUCTIONS[op]))

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        _finish(self.handle.broadcast(tensor, root))

    def all_gather(self, whole: torch.Tensor, part: torch.Tensor) -> None:
        _finish(start_all_gather(self.handle, whole, part))

    def broadcast_each(self, parts: Sequence[torch.Tensor]) -> None:
        """Fill each part from the rank of that number, all at once."""
        started = [self.handle.broadcast(p, root) for root, p in enumerate(parts) if p.numel()]
        for work in started:
            _finish(work)

    def reduce_scatter(self, part: torch.Tensor, whole: torch.Tensor) -> None:
        _finish(start_reduce_scatter(self.handle, part, whole))

    def _start_all_to_all(
        self, received: torch.Tensor, sent: torch.Tensor, taken: list[int], given: list[int]
    ) -> Callable[[], None]:
        # As bytes, because the engines know only some dtypes.
        counts = ([sent.element_size() * count for count in each] for each in (taken, given))
        work = self.handle.alltoall_base(as_bytes(received), as_bytes(sent), *counts)
        return partial(_finish, work, linger=not received.is_cuda and _has_own_core())

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        _finish(self.handle.send([tensor], peer, 0))

    def receive(self, tensor: torch.Tensor, peer: int) -> None:
        _finish(self.handle.recv([tensor], peer, 0))


@cache
def _has_own_core() -> bool:
    """Without one, a rank that lingers keeps the rank that it waits for from running."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= cpu_count()


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _finish(work: Any, *, linger: bool = False) -> None:
    # On gloo, waking an idle core takes longer than a small exchange.
    deadline = time.perf_counter() + _LINGER_SECONDS
    while linger and not work.is_completed() and time.perf_counter() < deadline:
        os.sched_yield()
    try:
        work.wait()
    except RuntimeError as error:
        if not _LOST.search(str(error)):
            raise
        raise type(error)(
            "This rank lost contact with another, which has died, failed, or not made the same "
            "call within the timeout of init(). Look at the other ranks' output and nodes, then "
            f"start all ranks again. The cause, from torch: {error}"
        ) from None


def flatten(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements of ``tensor`` in row-major order: a view, if it is contiguous."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return flatten(tensor.detach()).view(torch.uint8)


def broadcast_(tensor: torch.Tensor, group: Group) -> None:
    """Collective: overwrite ``tensor``, of any dtype, strides and device, with rank 0's."""
    if group.size > 1 and tensor.numel():
        # A copy, so that a graph which saved the tensor on rank 0 stays valid.
        sent = tensor.detach().to(group.device, memory_format=torch.contiguous_format, copy=True)
        group.broadcast(as_bytes(sent))
        tensor.data.copy_(sent)
