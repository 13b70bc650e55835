"""BMTrain's NCCL communicators as `Group` objects, and the ordering of its CUDA streams."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import bmtrain as bmt
import torch
from bmtrain import nccl

from backendmap.backends.bmt import cpu_emulation
from backendmap.plugin import Group


@dataclass(frozen=True)
class Communicator(Group):
    """A `Group` whose collectives run on one of BMTrain's NCCL communicators."""

    comm: Any
    device: torch.device

    @property
    def rank(self) -> int:
        return nccl.commRank(self.comm)

    @property
    def size(self) -> int:
        return nccl.commCount(self.comm)

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> None:
        storage = _as_storage(tensor)
        nccl.allReduce(storage, storage, op, self.comm)

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        storage = _as_storage(tensor)
        nccl.broadcast(storage, storage, root, self.comm)

    def all_to_all(
        self,
        received: torch.Tensor,
        sent: torch.Tensor,
        recv_counts: list[int],
        send_counts: list[int],
    ) -> None:
        incoming, outgoing, rank = received.split(recv_counts), sent.split(send_counts), self.rank
        incoming[rank].copy_(outgoing[rank])
        calls = []
        for peer in range(self.size):
            ends = [(nccl.send, outgoing[peer]), (nccl.recv, incoming[peer])]
            # On CPUs a send waits for its receive, so each pair needs one order.
            for call, chunk in ends if rank < peer else reversed(ends):
                if peer != rank and len(chunk):
                    calls.append((call, _as_storage(chunk.view(torch.uint8)), peer))
        nccl.groupStart()
        for call, storage, peer in calls:
            call(storage, peer, self.comm)
        nccl.groupEnd()

    def _all_gather_flat(self, shard: torch.Tensor, counts: list[int]) -> torch.Tensor:
        if not min(counts) == max(counts) > 0:
            return super()._all_gather_flat(shard, counts)
        full = shard.new_empty(sum(counts))
        nccl.allGather(_as_storage(shard), _as_storage(full), self.comm)
        return full

    def _reduce_scatter_flat(self, full: torch.Tensor, counts: list[int]) -> torch.Tensor:
        if not min(counts) == max(counts) > 0:
            return super()._reduce_scatter_flat(full, counts)
        shard = full.new_empty(counts[0])
        nccl.reduceScatter(_as_storage(full), _as_storage(shard), "sum", self.comm)
        return shard


def _as_storage(tensor: torch.Tensor) -> torch.TypedStorage:
    """Return exactly the tensor's elements as a storage, which is what BMTrain's NCCL takes."""
    compute_wait_load_stream()
    start = int(tensor.storage_offset()) * tensor.element_size()
    window = tensor.untyped_storage()[start : start + tensor.nbytes]
    return torch.TypedStorage(wrap_storage=window, dtype=tensor.dtype, _internal=True)


def device() -> torch.device:
    """Return the device that BMTrain computes on."""
    return (
        torch.device("cpu")
        if cpu_emulation.is_enabled()
        else torch.device("cuda", bmt.config["local_rank"])
    )


def get_communicator(key: str) -> Communicator:
    """Return one of the communicators in BMTrain's config, such as "comm" or "tp_comm"."""
    return Communicator(bmt.config[key], device())


def require_started() -> None:
    if not bmt.config["initialized"]:
        raise RuntimeError(
            'BMTrain is not started. Call backendmap.init("bmt") first, with device="cpu" if '
            "there is no GPU, or run under backendmap.launch()."
        )


def _current_stream() -> Any:
    return cpu_emulation.cuda().current_stream()


def compute_wait_load_stream() -> None:
    """Make the current stream wait for the gathers and reductions on BMTrain's load stream."""
    _current_stream().wait_stream(bmt.config["load_stream"])


def load_stream_wait_compute() -> None:
    """Make BMTrain's load stream wait for the current one, so that gathers see earlier writes."""
    bmt.config["load_stream"].wait_stream(_current_stream())


@contextmanager
def between_streams() -> Iterator[None]:
    """Order a block after the earlier work of BMTrain's two streams, and before their later work.

    In a backward pass, either may be the current one: autograd takes that of the forward pass.
    """
    current, streams = _current_stream(), (bmt.config["load_stream"], bmt.config["calc_stream"])
    for stream in streams:
        current.wait_stream(stream)
    yield
    for stream in streams:
        stream.wait_stream(current)
