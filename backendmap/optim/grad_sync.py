"""Turning each rank's gradients into those of the mean loss over the ranks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from backendmap._compat.autograd import graph_task_id, queue_callback, requiring_grad, version
from backendmap.distributed import state
from backendmap.distributed.process_group import Group
from backendmap.model import module_state, traversal
from backendmap.model.storage import ParamRef, to_local

if TYPE_CHECKING:
    from backendmap.plugin import Runtime

_BUCKET_BYTES = 32 << 20
_AVERAGED_AT = "_backendmap_averaged_at"


@dataclass(frozen=True)
class SyncedParam:
    """A parameter, with the groups that hold copies which no framework keeps equal."""

    ref: ParamRef
    parameter: torch.Tensor
    copies: tuple[Group, ...]


def configure_grad_sync(model: nn.Module, runtimes: list[Runtime]) -> list[SyncedParam]:
    """Ready the model's backends for training, and return its weights. Never communicates."""
    copies: dict[int, tuple[Group, ...]] = {}
    for runtime in runtimes:
        copies |= runtime.prepare(model)
    everyone = state.world_groups()
    refs = traversal.unique_refs(traversal.parameter_refs(model))
    return [SyncedParam(s, s.raw, _copies(s, copies.get(id(s.raw)), everyone)) for s in refs]


def _copies(
    ref: ParamRef, stated: tuple[Group, ...] | None, everyone: tuple[Group, ...]
) -> tuple[Group, ...]:
    dims = module_state.get_dims(ref.layer)
    if dims is None:
        return everyone if stated is None else stated
    # Along the tensor-parallel axis, the backward pass has left each gradient complete.
    groups = (dims.group("dp", "cp"),) if stated is None else stated
    return tuple(group for group in groups if group != dims.group("tp") and group.size > 1)


def sync_gradients(model: nn.Module, runtimes: list[Runtime]) -> list[SyncedParam]:
    """Collective: leave in each ``.grad`` the gradient of the mean loss. May be repeated."""
    with traversal.cached_traversal(model):
        weights = configure_grad_sync(model, runtimes)
        for runtime in runtimes:
            runtime.finish_backward(model)
            runtime.expose(model)
    shared: dict[tuple[Group, ...], list[torch.Tensor]] = {}
    for weight in weights:
        if weight.copies:
            shared.setdefault(weight.copies, []).append(weight.parameter)
    with torch.no_grad():
        for groups, parameters in shared.items():
            average_gradients(parameters, groups)
    return weights


def scale_gradient(parameter: torch.Tensor, factor: torch.Tensor) -> None:
    """Multiply a finished gradient by a factor that is the same on all ranks."""
    assert parameter.grad is not None
    gradient = to_local(parameter, parameter.grad)
    gradient.mul_(factor.to(gradient.device))
    _mark(parameter)


def _mark(parameter: torch.Tensor) -> None:
    # Any later change raises the version, so clipping and then stepping reduce only once.
    gradient = parameter.grad
    assert gradient is not None
    setattr(gradient, _AVERAGED_AT, version(gradient))


def _is_pending(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and getattr(gradient, _AVERAGED_AT, None) != version(gradient)


def average_gradients(parameters: list[torch.Tensor], groups: tuple[Group, ...]) -> None:
    """Collective: average the gradients that have changed since this last did."""
    # A weight that only some ranks used has a gradient; one that none used has none.
    flags = torch.tensor(
        [[_is_pending(p.grad), p.grad is not None and p.grad.is_sparse] for p in parameters],
        dtype=torch.int32,
        device=groups[0].device,
    )
    for group in groups:
        group.all_reduce(flags, "max")
    pending = [
        (p, sparse) for p, (due, sparse) in zip(parameters, flags.tolist(), strict=True) if due
    ]
    gradients = []
    for parameter, _ in pending:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        gradients.append(to_local(parameter, parameter.grad))

    for bucket in _buckets(gradients):
        flat = torch.cat([gradient.reshape(-1) for gradient in bucket]).to(groups[0].device)
        for group in groups:
            # Divide first: a sum of half-precision gradients may overflow.
            group.all_reduce(flat.div_(group.size))
        for gradient, mean in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
            gradient.copy_(mean.view(gradient.shape))

    for parameter, sparse in pending:
        if sparse and parameter.grad is not None:
            parameter.grad = parameter.grad.to_sparse(1)
        _mark(parameter)


def _buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and (
            size + tensor.nbytes > _BUCKET_BYTES
            or (tensor.dtype, tensor.device) != (bucket[0].dtype, bucket[0].device)
        ):
            yield bucket
            bucket, size = [], 0
        if tensor.numel():
            bucket.append(tensor)
            size += tensor.nbytes
    if bucket:
        yield bucket


class GradReducer:
    """Averages gradients over the data-parallel ranks as each backward pass ends, as DDP does.

    It is for replicated parameters that a backend does not reduce itself, and lets any optimizer
    train them. `optimizer` does not average those gradients a second time.

    Args:
        module: a module of the model, which says who the data-parallel ranks are.
    """

    def __init__(self, module: nn.Module) -> None:
        dims = module_state.get_dims(module)
        self._groups = (dims.group("dp", "cp"),) if dims else state.world_groups()
        self._hooked: list[tuple[torch.Tensor, RemovableHandle]] = []
        self._queued_in = -1

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Average these weights' gradients from now on, and no others."""
        weights = list(parameters) if self._groups else []
        if list(map(id, weights)) != [id(weight) for weight, _ in self._hooked]:
            self.remove()
            for weight in weights:
                with requiring_grad(weight):
                    hook = weight.register_post_accumulate_grad_hook(self._queue)
                self._hooked.append((weight, hook))

    def remove(self) -> None:
        """Remove all its hooks."""
        while self._hooked:
            self._hooked.pop()[1].remove()

    def _queue(self, _: torch.Tensor) -> None:
        if self._queued_in != (task := graph_task_id()):
            self._queued_in = task
            queue_callback(self._average)

    def _average(self) -> None:
        with torch.no_grad():
            average_gradients([w for w, _ in self._hooked if w.requires_grad], self._groups)
