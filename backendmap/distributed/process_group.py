"""Process groups, with the few collectives that backendmap needs from any framework."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
import torch.distributed as dist

from backendmap._compat.c10d import start_all_gather, start_reduce_scatter
from backendmap.distributed.accelerator import served_device_type, with_index

Reduction = Literal["sum", "prod", "max", "min"]

_REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}

_SMALL_BYTES, _SMALL_GROUP = 16 << 10, 8
_SPIN_SECONDS = 5e-3
_LOST_PEER = re.compile(
    "by peer|timed out|timeout|broken pipe|remote process|likely closed|refused", re.IGNORECASE
)
# The store and NCCL raise a DistError. gloo raises a plain RuntimeError, as a model might.
_FROM_GLOO = re.compile("gloo|pair closure", re.IGNORECASE)
LOST_CONTACT = (
    "This rank lost contact with another, which has died, frozen, failed, or not made the same "
    "call within the timeout of init(). Look at the other ranks' output and nodes, then start all "
    "ranks again."
)


class Group(ABC):
    """A process group. Collectives work in place, on contiguous tensors on ``device``.

    Two objects for the same ranks and communicator are equal, and hash alike.

    Attributes:
        device: the device of the tensors that the collectives take.
    """

    device: torch.device

    @staticmethod
    def of(process_group: Any, device: torch.device | str | None = None) -> Group:
        """Wrap a process group of ``torch.distributed``.

        Args:
            process_group: a ``torch.distributed.ProcessGroup``.
            device: the device of its tensors. By default the current device of the accelerator
                that the group serves, as NCCL serves CUDA; else the CPU.

        Returns:
            A `Group` whose collectives run on ``process_group``.
        """
        if device is None:
            device = served_device_type(process_group)
        return TorchGroup(process_group, with_index(device))

    @property
    @abstractmethod
    def rank(self) -> int:
        """This process's rank within the group."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of ranks in the group."""

    @abstractmethod
    def all_reduce(self, tensor: torch.Tensor, op: Reduction = "sum") -> None:
        """Collective: reduce the ranks' tensors, and leave the result in each.

        Args:
            tensor: this rank's input, which is overwritten.
            op: "sum", "prod", "max" or "min".
        """

    @abstractmethod
    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        """Collective: overwrite each rank's tensor with that of ``root``.

        Args:
            tensor: the source on ``root``, and the destination on the other ranks.
            root: the group rank that sends.
        """

    def all_to_all(
        self,
        received: torch.Tensor,
        sent: torch.Tensor,
        recv_counts: list[int],
        send_counts: list[int],
    ) -> None:
        """Collective: send each rank its own consecutive part of a flat tensor.

        The default broadcasts every part to all ranks. Override it if the framework can send.

        Args:
            received: is filled with the ranks' parts for this one, in rank order.
            sent: this rank's parts for all ranks, in rank order.
            recv_counts: the number of elements from each group rank.
            send_counts: the number of elements for each group rank.
        """
        table = torch.zeros(self.size, self.size, dtype=torch.int64, device="cpu")
        table[self.rank] = torch.tensor(send_counts, device="cpu")
        self.all_reduce(table := table.to(self.device))
        for root, counts in enumerate(table.tolist()):
            for peer, count in enumerate(counts):
                part = sent.split(send_counts)[peer] if root == self.rank else sent.new_empty(count)
                if count and peer != root:
                    self.broadcast(as_bytes(part), root)
                if peer == self.rank:
                    received.split(recv_counts)[root].copy_(part)

    def _max_of_integers(self, values: list[int]) -> list[int]:
        """Collective: return the largest value that any rank has at each position."""
        tensor = torch.tensor(values, dtype=torch.int64, device=self.device)
        self.all_reduce(tensor, "max")
        return tensor.tolist()

    def _start_all_reduce(self, tensor: torch.Tensor) -> Callable[[], None]:
        """Collective: start a sum, and return a function that waits for it."""
        self.all_reduce(tensor)
        return lambda: None

    def _all_gather_flat(self, shard: torch.Tensor, counts: list[int]) -> torch.Tensor:
        """Collective: return the ranks' flat tensors, of these lengths, joined."""
        full = shard.new_empty(sum(counts))
        chunks = full.split(counts)
        chunks[self.rank].copy_(shard)
        self._broadcast_each(list(map(as_bytes, chunks)))
        return full

    def _broadcast_each(self, chunks: Sequence[torch.Tensor]) -> None:
        """Collective: broadcast ``chunks[i]`` from group rank ``i``."""
        for root, chunk in enumerate(chunks):
            if len(chunk):
                self.broadcast(chunk, root)

    def _reduce_scatter_flat(self, full: torch.Tensor, counts: list[int]) -> torch.Tensor:
        """Collective: return this rank's part of the sum of flat tensors."""
        self.all_reduce(total := full.clone())
        return total.split(counts)[self.rank].clone()

    def _start_all_to_all(
        self,
        received: torch.Tensor,
        sent: torch.Tensor,
        recv_counts: list[int],
        send_counts: list[int],
    ) -> Callable[[], None]:
        """Collective: start an `all_to_all`, and return a function that waits for it."""
        self.all_to_all(received, sent, recv_counts, send_counts)
        return lambda: None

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
            and 0 < tensor.nbytes <= _SMALL_BYTES
            and self.size <= _SMALL_GROUP
        ):
            # gloo's all-reduce takes several rounds, and an all-to-all takes one.
            gathered, counts = (
                tensor.new_empty(self.size, *tensor.shape),
                [tensor.numel()] * self.size,
            )
            self._start_all_to_all(gathered, tensor.expand_as(gathered), counts, counts)()
            torch.amax(gathered, 0, out=tensor)
            return
        _wait(self.handle.allreduce([tensor], _all_reduce_options(op)))

    def _max_of_integers(self, values: list[int]) -> list[int]:
        size, is_small = self.size, 0 < 8 * len(values) <= _SMALL_BYTES
        if self.device.type != "cpu" or not is_small or size > _SMALL_GROUP or is_fake_world():
            return super()._max_of_integers(values)
        # As in `all_reduce`, whose further operations on tensors take longer than the message.
        sent = torch.tensor([values] * size, dtype=torch.int64, device=self.device)
        received = torch.empty_like(sent)
        _wait(self.handle.alltoall_base(received, sent, [], []), spin=_has_own_core())
        return list(map(max, zip(*received.tolist(), strict=True)))

    def _start_all_reduce(self, tensor: torch.Tensor) -> Callable[[], None]:
        return partial(_wait, self.handle.allreduce([tensor], dist.ReduceOp.SUM))

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        _wait(self.handle.broadcast(tensor, root))

    def all_gather(self, full: torch.Tensor, shard: torch.Tensor) -> None:
        """Collective: fill ``full`` with the ranks' equal shards, in rank order."""
        _wait(start_all_gather(self.handle, full, shard))

    def _broadcast_each(self, chunks: Sequence[torch.Tensor]) -> None:
        started = [self.handle.broadcast(p, root) for root, p in enumerate(chunks) if p.numel()]
        for work in started:
            _wait(work)

    def reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor) -> None:
        """Collective: sum ``full`` over the ranks, and put this rank's shard in ``shard``."""
        _wait(start_reduce_scatter(self.handle, shard, full))

    def all_to_all(
        self,
        received: torch.Tensor,
        sent: torch.Tensor,
        recv_counts: list[int],
        send_counts: list[int],
    ) -> None:
        self._start_all_to_all(received, sent, recv_counts, send_counts)()

    def _start_all_to_all(
        self,
        received: torch.Tensor,
        sent: torch.Tensor,
        recv_counts: list[int],
        send_counts: list[int],
    ) -> Callable[[], None]:
        # As bytes, because NCCL and gloo support only some dtypes.
        counts = (
            [sent.element_size() * count for count in each] for each in (recv_counts, send_counts)
        )
        work = self.handle.alltoall_base(as_bytes(received), as_bytes(sent), *counts)
        if is_fake_world():
            # The other ranks agree with this one. An older torch leaves the result unwritten.
            echo = flatten(sent) if recv_counts == send_counts else received.new_zeros(())
            flatten(received.detach()).copy_(echo.detach())
            return lambda: None
        return partial(_wait, work, spin=received.is_cpu and _has_own_core())

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        with explain_lost_contact():
            self.handle.send([tensor], peer, 0).wait()

    def receive(self, tensor: torch.Tensor, peer: int) -> None:
        with explain_lost_contact():
            self.handle.recv([tensor], peer, 0).wait()


def is_fake_world() -> bool:
    """Whether this is a dry run of one rank, on torch's fake process group. No other exists."""
    return dist.is_initialized() and dist.get_backend() == "fake"


@cache
def _all_reduce_options(op: Reduction) -> dist.AllreduceOptions:
    """Given a bare ``ReduceOp``, torch takes longer to pick an overload than to make the call."""
    options = dist.AllreduceOptions()
    options.reduceOp = _REDUCTIONS[op]  # type: ignore[assignment]
    return options


@cache
def _has_own_core() -> bool:
    """Whether each rank has a core. If not, a spin-wait starves the rank that it waits for."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= cpu_count()


def cpu_count() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _wait(work: Any, *, spin: bool = False) -> None:
    # On gloo, waking an idle core takes longer than a small collective.
    deadline = time.perf_counter() + _SPIN_SECONDS if spin else 0
    while spin and not work.is_completed() and time.perf_counter() < deadline:
        os.sched_yield()
    try:
        work.wait()
    except RuntimeError:
        with explain_lost_contact():
            raise


@contextmanager
def explain_lost_contact() -> Iterator[None]:
    """Explain an error by which gloo, NCCL or the store reports a lost rank.

    Other errors pass as they are, so this may be nested, and may enclose a model's code.
    """
    try:
        yield
    except RuntimeError as error:
        if LOST_CONTACT in str(error) or not is_lost_contact(error):
            raise
        raise type(error)(f"{LOST_CONTACT} The cause, from torch: {error}") from None


def is_lost_contact(error: Exception) -> bool:
    """Whether an error is one by which gloo, NCCL or the store reports a lost rank."""
    text = str(error)
    from_transport = isinstance(error, dist.DistError) or _FROM_GLOO.search(text)
    return LOST_CONTACT in text or bool(from_transport and _LOST_PEER.search(text))


def flatten(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements of ``tensor`` in row-major order: a view, if it is contiguous."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's elements as flat ``uint8``: a view, if the tensor is contiguous."""
    return flatten(tensor.detach()).view(torch.uint8)


def to_bytes(tensor: torch.Tensor) -> bytes:
    """Return the contents of a tensor."""
    data = as_bytes(tensor).cpu()
    # torch has no buffer protocol, and numpy is not a dependency.
    return ctypes.string_at(data.data_ptr(), data.numel())


def broadcast_(tensor: torch.Tensor, group: Group) -> None:
    """Collective: overwrite ``tensor``, of any dtype, strides and device, with rank 0's.

    Args:
        tensor: the tensor to overwrite. Autograd does not see the change.
        group: the ranks that take part. Its first rank sends.
    """
    if group.size > 1 and tensor.numel():
        # A copy, so that a graph which saved the tensor on rank 0 stays valid.
        sent = tensor.detach().to(group.device, memory_format=torch.contiguous_format, copy=True)
        group.broadcast(as_bytes(sent))
        tensor.data.copy_(sent)
