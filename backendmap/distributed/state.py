"""This process's place among the ranks."""

from __future__ import annotations

import os
import sys
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from backendmap.core import discovery, dispatch
from backendmap.core.discovery import NATIVE_BACKEND, get_backend
from backendmap.distributed import accelerator
from backendmap.distributed.process_group import Group

if TYPE_CHECKING:
    from backendmap.plugin import Runtime

DEFAULT_TIMEOUT = 600.0

_started: tuple[str, str, dict[str, Any]] | None = None
_store: torch.distributed.Store | None = None


def get_runtime(backend: str) -> Runtime:
    """Return the runtime that starts a backend's processes."""
    return dispatch.get_component(backend, "runtime") or dispatch.get_component(
        NATIVE_BACKEND, "runtime"
    )


def resolve_device_type(
    backend: str, requested: str | torch.device | None, local_ranks: int
) -> str:
    """Return "cpu" or "cuda" for ``local_ranks`` processes on this machine, or raise."""
    name = None if requested is None else str(requested).strip().lower()
    if name not in (None, "cpu", "cuda"):
        raise ValueError(
            f'Expected the device "cpu", "cuda" or None, found {requested!r}. '
            "Each rank takes the GPU of its local rank; choose them with CUDA_VISIBLE_DEVICES."
        )
    chosen = get_runtime(backend).choose_device(name)
    if chosen == "cuda" and not accelerator.has_enough_devices(local_ranks):
        sharing = (
            f", or set {accelerator.SHARING}=1 to share GPUs" if torch.cuda.device_count() else ""
        )
        raise RuntimeError(
            f"Backend {backend!r} needs a CUDA GPU for each of {local_ranks} ranks on this "
            f'machine, but torch sees {torch.cuda.device_count()}. Pass device="cpu" to run on '
            f"CPU processes{sharing}."
        )
    return chosen


def normalize_timeout(timeout: float) -> timedelta:
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise ValueError(
            f"Expected the timeout as a positive number of seconds, found {timeout!r}."
        )
    return timedelta(seconds=timeout)


def init(
    backend: str = NATIVE_BACKEND,
    device: str | torch.device | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    **options: Any,
) -> None:
    """Collective: start a backend in this process, under torchrun or alone.

    Args:
        backend: the backend's name.
        device: "cpu" or "cuda". None takes the GPU; without one, only a backend that runs on
            CPUs by itself takes those.
        timeout: seconds that a collective waits for the other ranks.
        options: for the backend. ``bmt`` takes ``tp_size`` and ``seed``, ``megatron`` ``tp_size``.
    """
    global _started
    limit = normalize_timeout(timeout)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    if _started is not None and device is None:
        device = _started[1]
    kind = resolve_device_type(backend, device, local_ranks)
    request = (backend, kind, options)
    if _started is None:
        place = (
            accelerator.select_device(local_rank, local_ranks)
            if kind == "cuda"
            else torch.device("cpu")
        )
        get_runtime(backend).start(place, limit, **options)
        _started, discovery.active_backend = request, backend
    elif _started != request:
        raise RuntimeError(
            f"This process was started as {_started} and cannot become {request}. "
            "Use new processes, for example with launch()."
        )


def world() -> Group | None:
    """Return all ranks, or None in a process that is alone."""
    if _started is not None:
        return get_runtime(_started[0]).world()
    # The user may have started a framework directly.
    for name in reversed(dispatch.known_backends()):
        if any(sys.modules.get(package) for package in get_backend(name)._packages):
            group = get_runtime(name).world()
            if group is not None:
                return group
    return None


def world_groups() -> tuple[Group, ...]:
    """Return the groups to reduce over to reach all ranks: none, if there is only this one."""
    group = world()
    return () if group is None or group.size == 1 else (group,)


def rank() -> int:
    """Return this process's rank; 0 if it is alone."""
    group = world()
    return 0 if group is None else group.rank


def world_size() -> int:
    """Return the number of ranks; 1 if this process is alone."""
    group = world()
    return 1 if group is None else group.size


def device() -> torch.device:
    """Return the device that this rank computes on; the CPU if no backend is started."""
    group = world()
    return torch.device("cpu") if group is None else group.device


def average(value: torch.Tensor | float) -> torch.Tensor:
    """Collective: return the mean of ``value`` over the ranks, detached; a loss, for example."""
    given = torch.as_tensor(value).detach()
    dtype = torch.promote_types(given.dtype, torch.float32)
    total = given.to(device(), dtype, copy=True, memory_format=torch.contiguous_format)
    for group in world_groups():
        group.all_reduce(total)
        total /= group.size
    return total.to(given.device)


def rendezvous(timeout: timedelta) -> tuple[torch.distributed.Store, int, int]:
    """Collective: return the ranks' shared store, this rank and their number."""
    global _store
    if "RANK" not in os.environ and os.environ.get("WORLD_SIZE", "1") == "1":
        return torch.distributed.HashStore(), 0, 1
    store, number, size = next(torch.distributed.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    # torchrun's store outlives a restart of the ranks, and with it their old addresses.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    _store = torch.distributed.PrefixStore(f"backendmap/{attempt}", store)
    return _store, number, size


def shared_store() -> Any:
    """Return a store that all ranks reach. Its timeout is that of their collectives."""
    if torch.distributed.is_initialized():
        return torch.distributed.GroupMember.WORLD.get_group_store()  # type: ignore[union-attr]
    if _store is None:
        raise RuntimeError(
            "These ranks cannot form groups, because backendmap did not start them. "
            "Start the backend with backendmap.init()."
        )
    return _store
