"""Several ranks in one process: a thread for each, of which one runs at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch

from backendmap.runtime.grid import Grid
from backendmap.runtime.group import Group

ResultT = TypeVar("ResultT")


class _Table:
    def __init__(self, size: int) -> None:
        self.turn = threading.Lock()
        self.offers: list[Any] = [None] * size
        self.met: list[Any] = []
        self.barrier = threading.Barrier(size, self._close)

    def _close(self) -> None:
        self.met = list(self.offers)
        if len({offer is None for offer in self.met}) > 1:
            raise RuntimeError("Some ranks finished while others waited in a collective.")


@dataclass(frozen=True)
class _Member(Group):
    """All ranks call a collective at once, each on its own group."""

    table: _Table
    position: int
    members: range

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
        table, stream = self.table, torch.get_rng_state()
        table.offers[self.position] = offer
        table.turn.release()
        try:
            table.barrier.wait()
        finally:
            table.turn.acquire()
            torch.set_rng_state(stream)
        return [table.met[member] for member in self.members]


def on_ranks(tp: int, cp: int, job: Callable[[Grid], ResultT]) -> list[ResultT]:
    """Run ``job`` as each rank, from the caller's random state. Raise the first error."""
    size = tp * cp
    table, stream = _Table(size), torch.get_rng_state()
    errors: list[BaseException] = []

    def run(position: int) -> Any:
        first = position - position % tp
        rows = range(first, first + tp), range(position % tp, size, tp), range(size)
        along, across, member = (_Member(table, position, members) for members in rows)
        # On a GPU, autograd has one thread for all, in which the first rank would wait forever.
        with table.turn, torch.autograd.set_multithreading_enabled(False):
            try:
                torch.set_rng_state(stream)
                result = job(Grid("", along, across, across, member))
                member.meet(None)
            except BaseException as error:
                errors.append(error)
                table.barrier.abort()
                return None
        return result

    with ThreadPoolExecutor(size) as pool:
        try:
            results = list(pool.map(run, range(size)))
        finally:
            table.barrier.abort()
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    return results
