"""Averaging replicated gradients in buckets, of which most start during the backward pass.

Ranks must start their collectives in one order, but a gradient may come at different times on each,
or twice, or on some not at all. So a bucket does not start when it is full here. It starts at a
*turn*: another collective of the pass, which all ranks make. That is the first turn by which its
gradients had come, on all ranks, in the last pass. As the pass ends, the hosts find the gradients
that have changed since on any rank, and those are averaged again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from backendmap._compat.autograd import requiring_grad, version
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.distributed import state
from backendmap.distributed.consensus import (
    CollectiveCall,
    all_reduce_max,
    compare_calls,
    hash_repr,
)
from backendmap.distributed.device_mesh import control_group, world_control_group
from backendmap.distributed.late_checks import LateChecks
from backendmap.distributed.parallel_dims import EXPERT_DP
from backendmap.distributed.process_group import Group, as_bytes
from backendmap.model import module_state
from backendmap.model.storage import to_local

BUCKET_BYTES = 32 << 20
# Gradients that fill fewer buckets are split in this many, so that most of them start early too.
FEWEST_BUCKETS = 4
_AVERAGED_AT = "_backendmap_averaged_at"
_ACTION = "the averaging of gradients"
_HINT = "Train the same parameters on all ranks, and make the same backward passes and steps."
_EDITED = (
    "In an earlier backward pass, a gradient was changed through .data while it was being "
    "averaged, and the change was lost. Change .grad itself, under torch.no_grad()."
)


class Replicas(NamedTuple):
    """The groups over which gradients are averaged, and those in which their hosts agree on it.

    Without ``groups``, the ranks only agree on which parameters have a gradient.
    """

    groups: tuple[Group, ...]
    control: tuple[Group, ...]

    @classmethod
    def of(cls, module: nn.Module, groups: tuple[Group, ...]) -> Replicas:
        """Collective the first time: return these replicas of a module's parameters."""
        dims = module_state.get_dims(module)
        if all(group.device.type == "cpu" for group in groups):
            return cls(groups, groups)
        if dims is not None and groups == (dims.group("dp", "cp"),):
            return cls(groups, (control_group(groups[0], dims.ranks("dp", "cp")),))
        if dims is not None and dims.size("ep") > 1 and groups == (dims.group(EXPERT_DP),):
            return cls(groups, (control_group(groups[0], dims.ranks(EXPERT_DP)),))
        return cls(groups, (world_control_group(),) if groups == state.world_groups() else groups)


class _Started(NamedTuple):
    """One gradient of a bucket in flight, with its version as that started."""

    gradient: torch.Tensor | None
    version: int
    mean: torch.Tensor
    wait: Callable[[], None]

    def is_current(self, parameter: torch.Tensor) -> bool:
        now = parameter.grad
        return now is self.gradient and (now is None or version(now) == self.version)


class GradBuckets:
    """Averages some parameters' gradients in each backward pass.

    Args:
        on_grad: called after each of them has got a gradient.
    """

    def __init__(self, on_grad: Callable[[], None] = lambda: None) -> None:
        self._on_grad = on_grad
        self.parameters: list[torch.Tensor] = []
        self._replicas = Replicas((), ())
        self._handles: list[RemovableHandle] = []
        self._planned: dict[int, list[list[torch.Tensor]]] = {}
        self._turn = 0
        self._arrived: dict[int, int] = {}
        self._started: dict[int, _Started] = {}
        self._digests: list[tuple[list[torch.Tensor], torch.Tensor]] = []
        self._late = LateChecks()

    def watch(self, parameters: list[torch.Tensor], replicas: Replicas) -> None:
        """Average these parameters' gradients from now on. They must be the same on all ranks."""
        self._replicas = replicas
        if list(map(id, parameters)) != list(map(id, self.parameters)):
            self.remove()
            self.parameters = parameters
            for parameter in parameters:
                with requiring_grad(parameter):
                    hook = weak_hook(self._note_grad, id(parameter))
                    self._handles.append(parameter.register_post_accumulate_grad_hook(hook))

    def remove(self) -> None:
        """Stop watching."""
        self.parameters, self._planned = [], {}
        self.reset()
        while self._handles:
            self._handles.pop().remove()

    def reset(self) -> None:
        """Forget the running pass. Does not communicate."""
        self._turn, self._arrived, self._started, self._digests = 0, {}, {}, []

    def _note_grad(self, key: int, _: torch.Tensor) -> None:
        self._on_grad()
        self._arrived[key] = self._turn

    def take_turn(self, turn: int) -> None:
        """Collective: start the buckets of a turn. A pass's first has the number 1."""
        self._turn = turn
        for bucket in self._planned.get(turn, ()):
            with torch.no_grad(), no_torch_function_subclass():
                self._start(bucket)

    def _start(self, bucket: list[torch.Tensor]) -> None:
        (group,) = self._replicas.groups
        dense = [None if p.grad is None or p.grad.is_sparse else p.grad for p in bucket]
        flat = _flatten(local := _local_grads(bucket), group)
        self._digests.append((bucket, _digest(flat)))
        # Divide first: a sum of half-precision gradients may overflow.
        wait = group._start_all_reduce(flat.div_(group.size))
        for parameter, grad, mean in zip(bucket, dense, _unflatten(flat, local), strict=True):
            at = 0 if grad is None else version(grad)
            self._started[id(parameter)] = _Started(grad, at, mean, wait)

    @torch.no_grad()
    def finish(self) -> None:
        """Collective: leave the mean in each gradient, and plan the next pass like this one."""
        started, arrived, turns = self._started, self._arrived, self._turn
        earlier, current = self._late.find_error(wait=False), self._find_current()
        self.reset()
        if not self.parameters:
            return
        rows = [
            (*_get_flags(p), id(p) not in current, arrived.get(id(p), 0)) for p in self.parameters
        ]
        needed, sparse, stale, arrivals = _agree(rows, self._replicas, earlier)
        if turns and any(needed) and self._replicas.groups:
            flagged = zip(self.parameters, needed, sparse, arrivals, strict=True)
            self._plan(
                [(turn, p) for p, need, is_sparse, turn in flagged if need and not is_sparse]
            )
        for wait in dict.fromkeys(each.wait for each in started.values()):
            wait()
        late = []
        for parameter, *flags in zip(self.parameters, needed, sparse, stale, strict=True):
            is_needed, is_sparse, is_stale = flags
            if is_needed and is_stale:
                late.append((parameter, is_sparse))
            elif is_needed:
                _dense_grad(parameter).copy_(started[id(parameter)].mean)
                mark_averaged(parameter)
        started.clear()
        _average_now(late, self._replicas.groups)

    def _find_current(self) -> set[int]:
        """Return the ids of the parameters whose gradient is as it was when its bucket started."""
        current: set[int] = set()
        for bucket, digest in self._digests:
            if not all(self._started[id(p)].is_current(p) for p in bucket):
                continue
            # A change through ``.data`` leaves the version as it is.
            with no_torch_function_subclass():
                now = _digest(_flatten(_local_grads(bucket), self._replicas.groups[0]))
            is_edited = now.ne(digest).any()
            if not is_edited.is_cpu:
                self._late.add(is_edited, lambda found: RuntimeError(_EDITED) if found else None)
            if not (is_edited.is_cpu and is_edited):
                current.update(map(id, bucket))
        return current

    def _plan(self, arrivals: list[tuple[int, torch.Tensor]]) -> None:
        """Give each turn the gradients that have come before it, once they fill a bucket."""
        total = sum(parameter.nbytes for _, parameter in arrivals)
        enough = min(BUCKET_BYTES, total // FEWEST_BUCKETS)
        waiting: list[torch.Tensor] = []
        self._planned, size = {}, 0
        for turn, pairs in groupby(
            sorted(arrivals, key=lambda pair: pair[0]), lambda pair: pair[0]
        ):
            for _, parameter in pairs:
                waiting.append(parameter)
                size += parameter.nbytes
            if size >= enough:
                self._planned[turn + 1], waiting, size = list(_iter_buckets(waiting)), [], 0


def weak_hook(method: Any, *args: object) -> Callable[[torch.Tensor], None]:
    """Return a hook that calls a method for as long as its object lives.

    The garbage collector cannot see through the hooks that run after a gradient is accumulated.
    """
    return partial(_call_if_alive, weakref.ref(method.__self__), method.__func__, *args)


def _call_if_alive(owner: weakref.ref[Any], function: Callable[..., None], *args: object) -> None:
    if (instance := owner()) is not None:
        function(instance, *args)


def mark_averaged(parameter: torch.Tensor) -> None:
    """Note that a parameter's gradient, as it is now, is the same on all replicas."""
    # Any later change raises the version, so clipping and then stepping reduce only once.
    gradient = parameter.grad
    assert gradient is not None
    setattr(gradient, _AVERAGED_AT, version(gradient))


def average_gradients(parameters: list[torch.Tensor], replicas: Replicas) -> None:
    """Collective: average the gradients that have changed since they were last averaged."""
    if parameters:
        flagged = zip(parameters, *_agree(map(_get_flags, parameters), replicas), strict=True)
        _average_now([(p, sparse) for p, needed, sparse in flagged if needed], replicas.groups)


def _get_flags(parameter: torch.Tensor) -> tuple[bool, bool]:
    """Return whether a parameter has a gradient that is not averaged, and whether a sparse one."""
    if (gradient := parameter.grad) is None:
        return False, False
    return getattr(gradient, _AVERAGED_AT, None) != version(gradient), gradient.is_sparse


def _agree(
    rows: Iterable[tuple[int, ...]], replicas: Replicas, error: Exception | None = None
) -> list[Sequence[int]]:
    """Collective: return the columns of a table, with the largest value of any rank in each cell.

    So a weight that only some ranks used gets a gradient, and one that none used does not.
    """
    columns: list[Sequence[int]] = list(zip(*rows, strict=True))
    values, height = [int(value) for column in columns for value in column], len(columns[0])
    call, control = CollectiveCall(_ACTION, (len(columns), height)), list(replicas.control)
    if compare_calls(control, call, _HINT, error, order_hint=_HINT, detail=hash_repr(values)):
        return columns
    values = all_reduce_max(control, values)
    return [values[start : start + height] for start in range(0, len(values), height)]


def _average_now(pending: list[tuple[torch.Tensor, int]], groups: tuple[Group, ...]) -> None:
    """Collective: average these parameters' gradients. Each comes with whether it is sparse."""
    gradients = [_dense_grad(parameter) for parameter, _ in pending]
    for bucket in _iter_buckets(gradients) if groups else ():
        flat = _flatten(bucket, groups[0])
        for group in groups:
            group.all_reduce(flat.div_(group.size))
        for gradient, mean in zip(bucket, _unflatten(flat, bucket), strict=True):
            gradient.copy_(mean)
    for parameter, sparse in pending:
        if sparse and parameter.grad is not None:
            parameter.grad = parameter.grad.to_sparse(1)
        mark_averaged(parameter)


def _dense_grad(parameter: torch.Tensor) -> torch.Tensor:
    """Give a parameter a dense gradient, and return its local tensor."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return to_local(parameter, parameter.grad)


def _local_grads(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return each gradient's local tensor, or zeros for one that is missing or sparse."""
    return [
        to_local(p, torch.zeros_like(p) if p.grad is None or p.grad.is_sparse else p.grad)
        for p in parameters
    ]


def _digest(flat: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(flat.dtype, torch.float32)
    norm = torch.linalg.vector_norm(flat, dtype=dtype)
    return as_bytes(torch.stack([norm.to(dtype), flat.sum(dtype=dtype)]))


def _flatten(tensors: list[torch.Tensor], group: Group) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors]).to(group.device)


def _unflatten(flat: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    chunks = flat.split([tensor.numel() for tensor in tensors])
    return [chunk.view(tensor.shape) for chunk, tensor in zip(chunks, tensors, strict=True)]


def _iter_buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and (
            size + tensor.nbytes > BUCKET_BYTES
            or (tensor.dtype, tensor.device) != (bucket[0].dtype, bucket[0].device)
        ):
            yield bucket
            bucket, size = [], 0
        if tensor.numel():
            bucket.append(tensor)
            size += tensor.nbytes
    if bucket:
        yield bucket
