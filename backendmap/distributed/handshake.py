"""The small message that the hosts exchange before an all-to-all whose sizes depend on the data.

It carries those sizes, and shows whether all ranks have come to the same exchange. If they have
not, no data is sent and all ranks raise. A replica that is elsewhere in the model sends the message
when it joins the others, so to ``exec_order`` the exchanges are units that have no parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch

from backendmap._compat.autograd import in_backward
from backendmap.distributed import collectives, exec_order
from backendmap.distributed.consensus import CollectiveCall, compare_calls, hash_repr
from backendmap.distributed.exec_order import ShardedUnit
from backendmap.distributed.process_group import Group

_ABSENT = -1
_HINT = (
    "With ep > 1, each replica holds experts for the others. So all must run the same layers of "
    "experts in the same order, in the backward pass too, even with find_unused_parameters. Pass "
    "no tokens in place of skipping a layer, or leave out ep."
)


class Handshake:
    """Exchanges a few integers between the hosts of one model's ranks.

    Args:
        group: a CPU group of whole replicas, so that no rank waits for one that has raised.
        length: the largest number of values in a message.
    """

    def __init__(self, group: Group, length: int) -> None:
        self.group, self._length = group, length
        self._units: tuple[_Unit, ...] = ()
        self._count = 0

    def add_units(self, units: Sequence[ShardedUnit]) -> list[ShardedUnit]:
        """Return a model's units with this one's, placed so that any other request goes first."""
        self._units = forward, backward = _Unit(self), _Unit(self)
        return [backward, *units, forward]

    def request(self) -> None:
        """Collective over all ranks: return once they are about to exchange, or to join in."""
        if self._units:
            self._units[in_backward()].request_all_gather()

    def finishing_first(self, finish: Callable[[], None] | None) -> AbstractContextManager[None]:
        """Return a context in which ``finish`` is called before any unit communicates."""
        return exec_order.finishing_first(finish) if self._units else nullcontext()

    def exchange(
        self, name: str, must_match: object, messages: Sequence[Sequence[int]]
    ) -> list[list[int]]:
        """Collective: send each rank a message, and return each rank's, padded with zeros.

        Raises:
            RuntimeError: on all ranks, if those of the group differ in ``name`` or ``must_match``.
        """
        keys = [hash_repr(name), hash_repr(must_match)]
        received = self._send([[*keys, *message] for message in messages])
        for rank, message in enumerate(received):
            if message[0] != keys[0]:
                self.raise_on_all(
                    RuntimeError(f"Not all replicas have reached {name} together. {_HINT}")
                )
            if message[1] != keys[1]:
                self.raise_on_all(
                    RuntimeError(
                        f"The replicas differ in {name}, where this rank has {must_match} and "
                        f"rank {rank} of its group has not. Make the same calls on all of them."
                    )
                )
        self._count += 1
        return [message[2:] for message in received]

    def any(self, flag: bool) -> bool:
        """Collective, in a layer that all ranks have reached: return whether any has the flag."""
        return any(message[0] for message in self._send([[flag]] * self.group.size))

    def raise_on_all(self, error: Exception | None) -> NoReturn:
        """Collective over the group, in which some rank has an error: raise it on all ranks."""
        if self._units and self._units[0].model is not None:
            exec_order.join_others(self._units[0].model.group, error)
        compare_calls([self.group], CollectiveCall("a layer of experts"), "", error)
        raise AssertionError("No rank had an error.")

    def before_backward(
        self, name: str, results: Sequence[torch.Tensor], *others: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        """Return ``results``, whose backward pass begins by checking that all ranks have come.

        It then reaches ``others`` too, which may be needed only by other ranks.
        """
        check = partial(self._check_backward, name, self._count)
        return _Depend.apply(check, len(results), *results, *others)

    def _check_backward(self, name: str, count: int) -> None:
        self.request()
        where = f"the backward pass of {name}"
        self.exchange(where, f"the model's exchange {count}", [()] * self.group.size)

    def _send(self, messages: Sequence[Sequence[int]]) -> list[list[int]]:
        padded = [[*each, *[0] * (2 + self._length - len(each))] for each in messages]
        sent, ones = torch.tensor(padded, device="cpu"), [1] * self.group.size
        return collectives.all_to_all_rows(sent, ones, ones, self.group).tolist()


class _Unit(ShardedUnit):
    """The exchanges in one direction of a pass. A rank joins one by saying that it is absent."""

    collective = "all-to-all"

    def __init__(self, handshake: Handshake) -> None:
        super().__init__("a layer of experts", ())
        self._handshake = handshake

    def parameters(self) -> list[torch.Tensor]:
        return []

    def join_all_gather(self) -> None:
        self._handshake._send([[_ABSENT]] * self._handshake.group.size)

    def join_reduce(self, used: list[bool]) -> NoReturn:
        raise AssertionError("An exchange has no gradients to reduce.")


def depend_on(result: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """Return ``result``, whose backward pass also reaches ``others``, with no gradient."""
    return _Depend.apply(None, 1, result, *others)[0]


def with_grad(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor that requires a gradient, so that this rank joins a backward collective."""
    if tensor.requires_grad or not torch.is_grad_enabled():
        return tensor
    return depend_on(tensor, tensor.new_empty(0).requires_grad_())


class _Depend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, check: Callable[[], None] | None, count: int, *tensors: Any) -> Any:
        ctx.check, ctx.unused = check, len(tensors) - count
        ctx.set_materialize_grads(False)
        if check is not None:
            # An activation checkpoint is recomputed when its first saved tensor is needed, and up
            # to its last. With this one, both are the same on a rank that has got no token.
            ctx.save_for_backward(tensors[0].new_empty(0))
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx.check is not None:
            _ = ctx.saved_tensors
            ctx.check()
        return None, None, *gradients, *[None] * ctx.unused
