"""Several ranks in one process: a thread for each, of which one runs at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch

from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import Group

ResultT = TypeVar("ResultT")


class _AbandonedError(RuntimeError):
    """The ranks that one waits for will never come."""


class _Table:
    """A rank runs while it holds ``turn``."""

    def __init__(self, size: int) -> None:
        self.turn = threading.Condition(threading.Lock())
        self.running = size
        self._offers: dict[tuple[int, ...], dict[int, Any]] = {}

    def meet(self, members: tuple[int, ...], position: int, offer: Any) -> list[Any]:
        offers, stream = self._offers.setdefault(members, {}), torch.get_rng_state()
        offers[position] = offer
        if len(offers) == len(members):
            del self._offers[members]
            self.running += len(members)
        self.pause()
        self.turn.wait_for(lambda: len(offers) == len(members) or self.running <= 0)
        torch.set_rng_state(stream)
        if len(offers) < len(members) or self.running < 0:
            raise _AbandonedError("Some ranks finished while others waited in a collective.")
        return [offers[member] for member in members]

    def pause(self) -> None:
        self.running -= 1
        self.turn.notify_all()


@dataclass(frozen=True)
class ThreadedGroup(Group):
    table: _Table
    position: int
    members: tuple[int, ...]

    device = torch.device("cpu")

    @property
    def rank(self) -> int:
        return self.members.index(self.position)

    @property
    def size(self) -> int:
        return len(self.members)

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> None:
        terms = self.meet(tensor.detach().clone())
        assert op in ("sum", "max")
        tensor.copy_(sum(terms[1:], terms[0]) if op == "sum" else torch.stack(terms).amax(0))

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> NoReturn:
        raise AssertionError("A split layer does not broadcast.")

    def _start_all_to_all(
        self, received: torch.Tensor, sent: torch.Tensor, taken: list[int], given: list[int]
    ) -> Callable[[], None]:
        offers = self.meet(sent.detach().clone().split(given))
        for room, parts in zip(received.split(taken), offers, strict=True):
            room.copy_(parts[self.rank])
        return lambda: None

    def meet(self, offer: Any) -> list[Any]:
        return self.table.meet(self.members, self.position, offer)


def run_on_threads(tp: int, cp: int, job: Callable[[ParallelDims], ResultT]) -> list[ResultT]:
    """Run ``job`` as each rank, from the caller's random state. Raise the first error."""
    size = tp * cp
    table, stream = _Table(size), torch.get_rng_state()
    errors: list[BaseException] = []

    def run(position: int) -> Any:
        dims = ParallelDims("", {"cp": cp, "tp": tp}, position, ThreadedGroup.device)
        used = ("tp",), ("cp",), ("dp", "cp"), ("cp", "tp")
        dims._add_groups({axes: ThreadedGroup(table, position, dims.ranks(*axes)) for axes in used})
        # On a GPU, autograd has one thread for all, in which the first rank would wait forever.
        with table.turn, torch.autograd.set_multithreading_enabled(False):
            try:
                torch.set_rng_state(stream)
                return job(dims)
            except BaseException as error:
                errors.append(error)
            finally:
                table.pause()

    with ThreadPoolExecutor(size) as pool:
        try:
            results = list(pool.map(run, range(size)))
        finally:
            with table.turn:  # After an interrupt, no rank goes past its next collective.
                table.running = -size
                table.turn.notify_all()
    if errors:
        raise min(errors, key=lambda error: isinstance(error, _AbandonedError))
    return results
