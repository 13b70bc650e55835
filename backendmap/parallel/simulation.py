"""Several ranks in one process: a thread for each, of which one runs at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch

from backendmap.runtime.group import Group

ResultT = TypeVar("ResultT")


class _Table:
    def __init__(self, size: int) -> None:
        self.turn = threading.Lock()
        self.terms: list[Any] = [None] * size
        self.total: Any = None
        self.barrier = threading.Barrier(size, self._add)

    def _add(self) -> None:
        if any(term is None for term in self.terms) and any(t is not None for t in self.terms):
            raise RuntimeError("Some ranks finished while others waited in a collective.")
        if self.terms[0] is not None:
            self.total = sum(self.terms[1:], self.terms[0].clone())


@dataclass(frozen=True)
class _Member(Group):
    table: _Table
    position: int

    @property
    def rank(self) -> int:
        return self.position

    @property
    def size(self) -> int:
        return len(self.table.terms)

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> None:
        assert op == "sum"
        self.meet(tensor)
        tensor.copy_(self.table.total)

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> NoReturn:
        raise AssertionError("A split layer does not broadcast.")

    def meet(self, term: torch.Tensor | None) -> None:
        table, stream = self.table, torch.get_rng_state()
        table.terms[self.position] = None if term is None else term.detach()
        table.turn.release()
        try:
            table.barrier.wait()
        finally:
            table.turn.acquire()
            torch.set_rng_state(stream)


def on_ranks(size: int, job: Callable[[Group], ResultT]) -> list[ResultT]:
    """Run ``job`` as each rank, from the caller's random state. Raise the first error."""
    table, stream = _Table(size), torch.get_rng_state()
    errors: list[BaseException] = []

    def run(position: int) -> Any:
        member = _Member(table, position)
        # On a GPU, autograd has one thread for all, in which the first rank would wait forever.
        with table.turn, torch.autograd.set_multithreading_enabled(False):
            try:
                torch.set_rng_state(stream)
                result = job(member)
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
