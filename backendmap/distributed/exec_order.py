"""Matching the collectives of sharded data parallelism, between replicas on different paths.

A replica gathers a unit's weights when it reaches that unit, and needs the other replicas to do
the same. So before each all-gather and reduce-scatter, and at the end of each pass, the ranks
compare what they are about to do. If that differs they raise, or else take the requests in turn,
and each *joins* those of the others, as under torch's ``Join``: with its shard, or with zeros.

A pass that starts as the last one did is expected to go on alike, and is compared only at its end.
A rank that leaves that order first joins the rest of it, so no collective is ever mismatched.
"""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress, takewhile
from typing import Any, NoReturn, Protocol

import torch
from torch import nn

from backendmap._compat.autograd import in_backward, queue_callback
from backendmap._compat.compile import dynamo_disable
from backendmap.core.messages import format_names
from backendmap.distributed.accelerator import started_device_index
from backendmap.distributed.consensus import (
    CollectiveCall,
    all_reduce_max,
    compare_calls,
    hash_repr,
)
from backendmap.distributed.late_checks import LateChecks
from backendmap.distributed.process_group import Group, as_bytes, is_lost_contact

_CALL = CollectiveCall("a sharded model")
_PATH_HINT = (
    "The replicas took different paths through the sharded model. Run the same modules on all of "
    "them, or pass find_unused_parameters=True to parallelize()."
)
_PASS_HINT = (
    "Each replica must make the same forward and backward passes, and one that fails must be "
    "repeated on all ranks."
)
_IS_SHARED = "_backendmap_is_shared"
_INDEX_BITS = 20
_NO_REQUEST = -(1 << 62)

# A unit's id, and for a reduction whether each of its parameters has a gradient.
Request = tuple[int, list[bool] | None]


class Participant(Protocol):
    """A model that has work to do around each backward pass that reaches it."""

    key: int
    group: Group
    units: Sequence[ShardedUnit]
    find_unused_parameters: bool

    def start_backward(self) -> None: ...

    def take_turn(self, turn: int) -> None: ...

    def finish_backward(self) -> None: ...

    def abandon_backward(self) -> None: ...


class ShardedUnit(ABC):
    """Parameters that a backend gathers together, and whose gradients it reduces together.

    The backend calls ``request_all_gather`` and ``request_reduce`` just before those collectives.

    Attributes:
        name: the name of the unit's module or parameter.
        refs: a ``ParamRef`` for each of its parameters.
        module: the module whose call gathers it, if its submodules need ``run`` to be called alone.
        model: the model that it is registered with, if it is.
        checks_edits: whether the unit compares its gathered weights with the shards in this pass.
        edits: on an accelerator, the result so far: a flag for each parameter, by its name.
        reduces_unused: whether a reduction always covers all parameters, so that the ranks need
            not have used the same ones.
        collective: what an error calls the collective of ``request_all_gather``.
    """

    checks_edits = reduces_unused = False
    collective = "all-gather"

    def __init__(self, name: str, refs: Sequence[Any], module: nn.Module | None = None) -> None:
        self.name, self.refs, self.module = name or "the model", refs, module
        self.model: Any = None
        self.edits: dict[str, torch.Tensor] = {}
        self._id = 0
        # The requests that followed each of this unit's that began a pass; None if they vary.
        self._orders: dict[str, list[Request] | None] = {}

    def register(self, model: Participant, index: int) -> None:
        """Give the unit its place in the order in which a forward pass usually reaches it."""
        self.model, self._id = model, (model.key << _INDEX_BITS) + index
        _units[self._id] = self

    def request_all_gather(self) -> None:
        """Collective: return once all ranks are about to gather this unit."""
        self._request(None)

    def request_reduce(self, used: Sequence[bool]) -> list[bool]:
        """Collective: return once all ranks are about to reduce this unit's gradients.

        Args:
            used: whether each parameter has a gradient here.

        Returns:
            Whether each has one on any rank.
        """
        return self._request(list(used))

    def _request(self, used: list[bool] | None) -> list[bool]:
        if self.model is None:
            return used or []
        if _passes.unfinished is not None:
            _passes.unfinished()
        if in_backward():
            join_backward(self.model)
        may_differ = bool(_passes.may_differ) or self.model.find_unused_parameters
        return _await_turn(self.model.group, self, used, may_differ)

    def check_not_edited(self, index: int, gathered: torch.Tensor, shard: torch.Tensor) -> None:
        """Have all ranks raise if this rank's part of a gathered parameter is not its shard."""
        path, pair = self.refs[index].path, (as_bytes(gathered), as_bytes(shard))
        if not shard.is_cpu:
            self.edits[path] = torch.ne(*pair).any() | self.edits.get(path, False)
        elif not torch.equal(*pair):
            _passes.error = _lost_edit(path)

    @abstractmethod
    def parameters(self) -> list[torch.Tensor]:
        """Return the stored parameter of each of ``refs``."""

    @abstractmethod
    def join_all_gather(self) -> None:
        """Collective: send this rank's shards, for a gather that only other ranks need."""

    @abstractmethod
    def join_reduce(self, used: list[bool]) -> None:
        """Collective: reduce zeros with other ranks' gradients, and accumulate the local shards."""

    def has_grads(self) -> list[bool]:
        """Return whether each parameter has a reduced gradient."""
        return [param.grad is not None for param in self.parameters()]

    def keep_grads(self, kept: list[bool]) -> None:
        """Drop the reduced gradients of the other parameters."""
        for param, is_kept in zip(self.parameters(), kept, strict=True):
            if not is_kept:
                param.grad = None

    def is_open(self) -> bool:
        """Whether the submodules of ``module`` can be called as they are."""
        return True

    def run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Collective: call a method with the unit's weights gathered."""
        return method(*args, **kwargs)

    def is_fresh(self) -> bool:
        """Whether the weights are still gathered from the last call, and are up to date."""
        return False

    def start_call(self) -> None:  # noqa: B027
        """Called before the model's outermost call."""

    def finish_call(self, *, failed: bool) -> None:  # noqa: B027
        """Called after the model's outermost call."""

    def abandon_backward(self) -> None:  # noqa: B027
        """Forget a backward pass that has raised. Must not communicate."""

    def drop_copies(self) -> None:  # noqa: B027
        """Free the gathered weights that have outlasted a call, as before an optimizer's step."""

    def framework_state(self) -> tuple[object, ...]:
        """Return the framework's objects that a deep copy of the model must not copy."""
        return ()

    def remove(self) -> None:
        """Stop comparing the ranks."""
        self.drop_copies()
        self.model = None


@dataclass
class _Passes:
    """This process's passes through sharded models.

    Attributes:
        count: how many have begun, which tells a rank that is in another pass than the others.
        may_differ: within a forward pass, whether the replicas' paths may differ; else None.
        participants: the models that the running backward pass has reached.
        callback: what ends that pass. Only autograd holds it, so it is freed if the pass raises.
        error: what this rank has found, for all ranks to raise at their next comparison.
        unfinished: what `finishing_first` was given.
    """

    count: int = 0
    may_differ: bool | None = None
    participants: dict[int, Participant] = field(default_factory=dict)
    callback: Callable[[], object] = lambda: None
    error: Exception | None = None
    unfinished: Callable[[], None] | None = None


@dataclass
class _Order:
    """The requests of the running pass.

    Attributes:
        position: which pass that is; None between passes.
        made: those made so far.
        expected: those that all ranks will make or join next, without comparing.
        is_shared: whether all ranks have made the same ones.
        may_differ: whether they have left the expected order in a way that is allowed.
        turns: in a backward pass, how many collectives each model has had, by its key.
    """

    position: int | None = None
    made: list[Request] = field(default_factory=list)
    expected: deque[Request] = field(default_factory=deque)
    is_shared: bool = True
    may_differ: bool = False
    turns: Counter[int] = field(default_factory=Counter)

    def take_turn(self, unit: ShardedUnit) -> None:
        """Collective: tell the model that all ranks are about to make a collective of this unit."""
        if (self.position or 0) % 2 and unit.model is not None:
            self.turns[unit.model.key] += 1
            unit.model.take_turn(self.turns[unit.model.key])

    def add(self, request: Request) -> None:
        """Note a request that was compared. The first tells what to expect."""
        if not self.made and self.is_shared and self.position is not None:
            self.expected.extend(self._recorded(request).get(self._key(request)) or ())
        self.made.append(request)

    def record(self) -> None:
        """At the end of the pass, remember its requests to the model that it began with."""
        if self.made and self.made[0][0] in _units:
            first, orders = self.made[0], self._recorded(self.made[0])
            rest = takewhile(lambda each: _is_same_model(each[0], first[0]), self.made[1:])
            is_regular = self.is_shared and orders.get(self._key(first), ()) is not None
            orders[self._key(first)] = list(rest) if is_regular else None

    def join_expected(self) -> list[tuple[ShardedUnit, list[bool]]]:
        """Collective: join the rest. Returns each unit with the gradients that it had before."""
        joined = []
        while self.expected:
            unit_id, used = self.expected.popleft()
            unit = _units[unit_id]
            joined.append((unit, unit.has_grads()))
            self.take_turn(unit)
            if used is None:
                unit.join_all_gather()
            else:
                unit.join_reduce(used)
        return joined

    def _recorded(self, request: Request) -> dict[str, list[Request] | None]:
        return _units[request[0]]._orders

    def _key(self, request: Request) -> str:
        return repr(((self.position or 0) % 2, request[1]))


_passes, _order = _Passes(), _Order()
_units: weakref.WeakValueDictionary[int, ShardedUnit] = weakref.WeakValueDictionary()


def in_pass() -> bool:
    """Whether this runs inside a forward pass through a sharded model, or in a backward pass."""
    return _passes.may_differ is not None or in_backward()


@contextmanager
def forward_pass(group: Group, *, may_differ: bool) -> Iterator[None]:
    """Collective: enclose the outermost call of a sharded model, which all ranks leave together."""
    outer = _passes.may_differ
    if outer is None:
        abandon_failed_backward()
        _passes.count += 1
    _passes.may_differ = may_differ or bool(outer)
    try:
        yield
        # An outer call that allows different paths may not have made this one on all ranks.
        if not outer:
            _await_turn(group, None, None, may_differ)
    finally:
        _passes.may_differ = outer


def fail_pass(error: Exception) -> None:
    """Raise an error: in a sharded model's forward pass, on all ranks when they next compare."""
    if _passes.may_differ is None:
        raise error
    _passes.error = error


def join_others(group: Group, error: Exception | None = None) -> None:
    """Collective: join the other ranks' collectives until none has any left, or raise on all."""
    _passes.error = error or _passes.error
    _await_turn(group, None, None, may_differ=True)


def share_error(group: Group, error: Exception | None) -> bool:
    """Collective: give up a pass, and have the ranks that are still in one raise this error.

    Without an error, meet those that do so. Returns whether any rank has one.
    """
    if error is not None and _order.expected:
        _finish_failed_order(_units[_order.expected[0][0]])
    try:
        compare_calls([group], _CALL, _PASS_HINT, error)
    except Exception as raised:
        if is_lost_contact(raised):
            raise
        return True
    return False


def is_shared_error(error: Exception | None) -> bool:
    """Whether all ranks of a sharded model have raised this error together."""
    return hasattr(error, _IS_SHARED)


def forget_passes() -> None:
    """Start counting anew, on all ranks, after some have made passes that others have not."""
    global _order
    abandon_failed_backward()
    _passes.count, _passes.error, _order = 0, None, _Order()


@contextmanager
def uncounted_passes() -> Iterator[None]:
    """Enclose passes whose number differs between pipeline stages, so all ranks count alike."""
    count = _passes.count
    try:
        yield
    finally:
        _passes.count = count


@contextmanager
def finishing_first(finish: Callable[[], None] | None) -> Iterator[None]:
    """Call ``finish`` before each request, to end collectives whose number varies by rank."""
    outer, _passes.unfinished = _passes.unfinished, finish
    try:
        yield
    finally:
        _passes.unfinished = outer


def drop_copies() -> None:
    """Free the gathered weights of all sharded models, which an optimizer's step makes stale."""
    for unit in list(_units.values()):
        unit.drop_copies()


def check_edits(units: Sequence[ShardedUnit], late: LateChecks, *, wait: bool) -> None:
    """Send the units' ``edits`` to the host, and fail the pass for those that have arrived."""
    flags = {path: unit.edits.pop(path) for unit in units for path in list(unit.edits)}
    if paths := list(flags):
        late.add(
            torch.stack(list(flags.values())),
            lambda found: next(map(_lost_edit, compress(paths, found)), None),
        )
    if (error := late.find_error(wait=wait)) is not None:
        fail_pass(error)


def _lost_edit(path: str) -> RuntimeError:
    return RuntimeError(
        f"The forward pass has changed {path} in place, but that is a gathered copy, so the change "
        "is lost. Change it after the optimizer's step, or compute with a changed copy."
    )


def join_backward(model: Participant) -> None:
    """Note that the running backward pass has reached a model."""
    if _passes.participants and _passes.callback() is None:
        was_sharded = any(each.units for each in _passes.participants.values())
        abandon_failed_backward()
        if was_sharded:
            model.abandon_backward()
            raise RuntimeError(
                "An earlier backward pass through this model has raised, and this one would "
                "continue it. Call zero_grad(), and run the forward pass again."
            )
    if id(model) in _passes.participants:
        return
    if not _passes.participants:
        callback = _EndOfBackward()
        _passes.callback = weakref.ref(callback, _abandon_at_once)
        queue_callback(callback)
    if model.units and not any(each.units for each in _passes.participants.values()):
        _passes.count += 1
    _passes.participants[id(model)] = model
    model.start_backward()


def abandon_failed_backward() -> None:
    """Clean up after the last backward pass, if that has raised."""
    if not in_backward() or _passes.callback() is None:
        while _passes.participants:
            _passes.participants.popitem()[1].abandon_backward()


def wait_for_failed_backward() -> None:
    """Let the reductions of a backward pass that has raised end, before a gradient is used.

    They run on other streams, and would add to a gradient after ``zero_grad`` has cleared it.
    If a device's thread has dropped the pass, this also cleans up, so the modules hold shards.
    """
    if not _passes.participants or in_backward():
        return
    if started_device_index() is not None:
        torch.accelerator.synchronize()
    if _passes.callback() is None:
        abandon_failed_backward()


def _abandon_at_once(_: object) -> None:
    # A device's thread may drop the callback while the user's code is running again.
    if threading.current_thread() is threading.main_thread() and not in_backward():
        abandon_failed_backward()


class _EndOfBackward:
    """Autograd's final callback. It queues itself once more, to run after those of the backends."""

    is_last = False

    def __call__(self) -> None:
        if not self.is_last:
            self.is_last = True
            queue_callback(self)
            return
        if sharded := [model for model in _passes.participants.values() if model.units]:
            may_differ = any(model.find_unused_parameters for model in sharded)
            _await_turn(sharded[0].group, None, None, may_differ)
        for model in sorted(_passes.participants.values(), key=lambda model: model.key):
            model.finish_backward()
        _passes.participants.clear()


@dynamo_disable
def _await_turn(
    group: Group, unit: ShardedUnit | None, used: list[bool] | None, may_differ: bool
) -> list[bool]:
    """Collective: join the other ranks' collectives until all are ready for this rank's.

    That is a gather if ``used`` is None, and without a unit it is the end of the pass.
    """
    global _order
    position = 2 * _passes.count + in_backward()
    if _order.position != position or not in_pass():
        _finish_failed_order(unit)
        _order = _Order(position if in_pass() else None)
    if unit is not None and _order.expected and _order.expected[0] == (unit._id, used):
        _order.made.append(_order.expected.popleft())
        _order.take_turn(unit)
        return used or []
    try:
        mask = _take_turns(group, position, unit, used, may_differ)
    except Exception as error:
        setattr(error, _IS_SHARED, True)
        raise
    if unit is not None:
        _order.is_shared &= not may_differ
        _order.add((unit._id, used))
        _order.take_turn(unit)
    else:
        if not may_differ:
            _order.record()
        _order = _Order()
    return mask


def _finish_failed_order(unit: ShardedUnit | None) -> None:
    """Collective: release the ranks that went further in a pass that has raised here."""
    if unit is not None and _order.expected and _is_same_model(unit._id, _order.expected[0][0]):
        has_reductions = any(used is not None for _, used in _order.expected)
        for joined, had in _order.join_expected():
            joined.keep_grads([flag and not has_reductions for flag in had])


def _is_same_model(one: int, other: int) -> bool:
    return one >> _INDEX_BITS == other >> _INDEX_BITS


def _take_turns(
    group: Group, position: int, unit: ShardedUnit | None, used: list[bool] | None, may_differ: bool
) -> list[bool]:
    """Collective: compare the requests, and join those of other ranks that come before this one."""
    is_backward, order = in_backward(), _order
    # The first unit goes first in a forward pass, and last in a backward pass.
    direction = 1 if is_backward else -1
    priority = _NO_REQUEST if unit is None else 2 * direction * unit._id + (used is None)
    is_allowed = bool(order.expected) and (may_differ or _differs_in_mask(unit, used))
    joined = order.join_expected()
    error, _passes.error = _passes.error, None
    while True:
        detail = hash_repr((position, priority, used, len(joined)))
        if compare_calls([group], _CALL, _PASS_HINT, error, detail=detail):
            _undo_joins(joined)
            return used or []
        order.is_shared = False
        ranged = (priority, position, len(joined))
        message = [*ranged, *(-value for value in ranged), is_allowed, not may_differ]
        first, latest, most, last, earliest, fewest, allowed, is_strict = all_reduce_max(
            [group], message
        )
        if latest != -earliest:
            _raise_mismatch(group, _describe(unit, used), _PASS_HINT)
        order.may_differ |= bool(allowed)
        is_strict = is_strict and not order.may_differ
        if most:
            _undo_joins(joined[len(joined) + fewest :])
            if is_strict:
                # Each rank says what it did where the first one left the order.
                unit_id, used = order.made[len(joined) - most] if len(joined) < most else (0, used)
                _raise_mismatch(group, _describe(_units.get(unit_id, unit), used), _PATH_HINT)
            joined = []
            continue
        chosen = _units[direction * (first // 2)]
        if is_strict and not (first == -last and chosen.reduces_unused):
            _raise_mismatch(group, _describe(unit, used), _PATH_HINT)
        if is_backward:
            join_backward(chosen.model)
        mask = []
        if first % 2 == 0:
            own = used if first == priority and used else [False] * len(chosen.refs)
            mask = list(map(bool, all_reduce_max([group], list(map(int, own)))))
        if first == priority:
            return mask
        order.take_turn(chosen)
        if first % 2:
            chosen.join_all_gather()
        else:
            chosen.join_reduce(mask)


def _differs_in_mask(unit: ShardedUnit | None, used: list[bool] | None) -> bool:
    """Whether a request is the expected reduction, apart from which parameters it has used."""
    unit_id, expected = _order.expected[0]
    is_same_unit = unit is not None and unit.reduces_unused and unit._id == unit_id
    return is_same_unit and used is not None and expected is not None


def _undo_joins(joined: list[tuple[ShardedUnit, list[bool]]]) -> None:
    """Drop the zeros from the expected reductions that no rank has made after all."""
    for unit, had in reversed(joined):
        _order.is_shared = False
        unit.keep_grads(had)


def _raise_mismatch(group: Group, action: str, hint: str) -> NoReturn:
    """Collective: raise an error that says what two of the ranks were about to do."""
    count, _passes.count = _passes.count, 0  # All ranks are here, so they count alike again.
    _order.position = None
    try:
        compare_calls([group], CollectiveCall(action, count), hint, order_hint=hint)
    except ValueError as error:
        raise RuntimeError(str(error)) from None
    raise RuntimeError(f"The ranks called {action} in different models. {hint}")


def _describe(unit: ShardedUnit | None, used: list[bool] | None) -> str:
    where = "backward" if in_backward() else "forward"
    if unit is None:
        return f"nothing more in its {where} pass"
    if used is None:
        return f"the {unit.collective} of {unit.name} in its {where} pass"
    flagged = zip(unit.refs, unit.parameters(), used, strict=True)
    unused = [ref.path for ref, param, is_used in flagged if param.requires_grad and not is_used]
    return f"the reduction of {unit.name}" + (f" without {format_names(unused)}" if unused else "")
