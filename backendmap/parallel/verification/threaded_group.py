"""Simulated ranks in one process: a thread for each, of which one runs at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from backendmap.distributed.parallel_dims import EXPERT_DP, ParallelDims
from backendmap.distributed.process_group import Group

ResultT = TypeVar("ResultT")


class _AbandonedError(RuntimeError):
    """The ranks that a collective waits for will never join it."""


class _Rendezvous:
    """Where the threads meet for their collectives. A rank runs while it holds ``turn``."""

    def __init__(self, size: int) -> None:
        self.turn = threading.Condition(threading.Lock())
        self.running = size
        self._pending: dict[tuple[int, ...], dict[int, Any]] = {}

    def all_gather_object(
        self, members: tuple[int, ...], global_rank: int, value: Any
    ) -> list[Any]:
        """Collective: return each member's value. Other ranks run while this one waits."""
        values, rng_state = self._pending.setdefault(members, {}), torch.get_rng_state()
        values[global_rank] = value
        if len(values) == len(members):
            del self._pending[members]
            self.running += len(members)
        self.pause()
        self.turn.wait_for(lambda: len(values) == len(members) or self.running <= 0)
        torch.set_rng_state(rng_state)
        if len(values) < len(members) or self.running < 0:
            raise _AbandonedError("Some ranks finished while others waited in a collective.")
        return [values[member] for member in members]

    def pause(self) -> None:
        """Count the calling rank as no longer running, and wake the others."""
        self.running -= 1
        self.turn.notify_all()


@dataclass(frozen=True)
class ThreadedGroup(Group):
    """A group whose ranks are threads. ``members`` are their global ranks."""

    rendezvous: _Rendezvous
    global_rank: int
    members: tuple[int, ...]

    device = torch.device("cpu")

    @property
    def rank(self) -> int:
        return self.members.index(self.global_rank)

    @property
    def size(self) -> int:
        return len(self.members)

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> None:
        tensors = self.all_gather_object(tensor.detach().clone())
        assert op in ("sum", "max")
        tensor.copy_(sum(tensors[1:], tensors[0]) if op == "sum" else torch.stack(tensors).amax(0))

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        tensor.copy_(self.all_gather_object(tensor.clone())[root])

    def _start_all_to_all(
        self, received: torch.Tensor, sent: torch.Tensor, taken: list[int], given: list[int]
    ) -> Callable[[], None]:
        values = self.all_gather_object(sent.detach().clone().split(given))
        for buffer, chunks in zip(received.split(taken), values, strict=True):
            buffer.copy_(chunks[self.rank])
        return lambda: None

    def all_gather_object(self, value: Any) -> list[Any]:
        return self.rendezvous.all_gather_object(self.members, self.global_rank, value)


def run_on_threads(
    sizes: Mapping[str, int], job: Callable[[ParallelDims], ResultT]
) -> list[ResultT]:
    """Run ``job`` as each rank, from the caller's RNG state. Raise the first error."""
    size = sizes["dp"] * sizes["cp"] * sizes["tp"]
    rendezvous, rng_state = _Rendezvous(size), torch.get_rng_state()
    errors: list[BaseException] = []

    def run(global_rank: int) -> Any:
        dims = ParallelDims("", sizes, global_rank, ThreadedGroup.device)
        used = ("tp",), ("cp",), ("dp", "cp"), ("cp", "tp"), ("dp",), ("ep",), (EXPERT_DP,), ()
        dims._add_groups(
            {axes: ThreadedGroup(rendezvous, global_rank, dims.ranks(*axes)) for axes in used}
        )
        # On a GPU, autograd has one thread for all, in which the first rank would wait forever.
        with rendezvous.turn, torch.autograd.set_multithreading_enabled(False):
            try:
                torch.set_rng_state(rng_state)
                return job(dims)
            except BaseException as error:
                errors.append(error)
            finally:
                rendezvous.pause()

    with ThreadPoolExecutor(size) as pool:
        try:
            results = list(pool.map(run, range(size)))
        finally:
            with rendezvous.turn:  # After an interrupt, no rank goes past its next collective.
                rendezvous.running = -size
                rendezvous.turn.notify_all()
    if errors:
        raise min(errors, key=lambda error: isinstance(error, _AbandonedError))
    return results
