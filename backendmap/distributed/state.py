"""This process's distributed state: its backend, rank, device and store."""

from __future__ import annotations

import os
import sys
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from backendmap.core import discovery, dispatch, nccl
from backendmap.core.discovery import NATIVE_BACKEND, get_backend
from backendmap.distributed import accelerator
from backendmap.distributed.process_group import Group, explain_lost_contact
from backendmap.distributed.store import call_with_timeout, wait_for_host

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
    """Return the device type for ``local_ranks`` processes on this machine, or raise."""
    name = None if requested is None else str(requested).strip().lower()
    if name is not None and name != "cpu" and not accelerator.collectives_backend(name):
        raise ValueError(
            f'Expected the device "cpu", "{accelerator.accelerator_type() or "cuda"}" or None, '
            f"found {requested!r}. Each rank takes the device of its local rank; choose them with "
            "CUDA_VISIBLE_DEVICES or its like. For an accelerator that is not part of torch, "
            "first import the package that adds it and its collectives."
        )
    chosen = get_runtime(backend).choose_device(name)
    nccl.check_loaded(chosen)
    if chosen != "cpu" and not accelerator.has_enough_devices(chosen, local_ranks):
        count = accelerator.device_count(chosen)
        sharing = f", or set {accelerator.SHARING}=1 to share GPUs" if count else ""
        kind = "a CUDA GPU" if chosen == "cuda" else f"one {chosen!r} device"
        raise RuntimeError(
            f"Backend {backend!r} needs {kind} for each of {local_ranks} ranks on this machine, "
            f'but torch sees {count}. Pass device="cpu" to run on CPU processes{sharing}.'
        )
    return chosen


def normalize_timeout(timeout: float) -> timedelta:
    """Return a number of seconds as a ``timedelta``, or raise if it is not a positive one."""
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

    A second call with the same backend, device and options does nothing.

    Args:
        backend: the backend's name.
        device: "cpu", or the type of torch's accelerator, such as "cuda", "xpu" or "npu". None
            takes the accelerator. Without one it takes the CPU, but only on a backend that
            supports CPUs natively.
        timeout: seconds that a collective waits for the other ranks.
        **options: the backend's own. ``bmt`` takes ``tp_size`` and ``seed``, and ``megatron``
            takes ``tp_size``.

    Raises:
        ValueError: ``backend``, ``device`` or ``timeout`` is invalid.
        TypeError: the backend does not take one of the options.
        RuntimeError: there are too few devices, the process was started with other settings, or
            a rank did not join within the timeout.
        BackendNotInstalledError: the backend's framework is not installed.
    """
    global _started
    limit = normalize_timeout(timeout)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    if _started is not None and device is None:
        device = _started[1]
    device_type = resolve_device_type(backend, device, local_ranks)
    request = (backend, device_type, options)
    if _started is None:
        local_device = accelerator.select_device(device_type, local_rank, local_ranks)
        with explain_lost_contact():
            get_runtime(backend).start(local_device, limit, **options)
        _started, discovery.active_backend = request, backend
    elif _started != request:
        raise RuntimeError(
            f"This process was started as {_started} and cannot become {request}. "
            "Use new processes, for example with launch()."
        )


def world() -> Group | None:
    """Return the group of all ranks, or None if no framework is started."""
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
    """Return the world group in a tuple, which is empty if there is only one rank."""
    group = world()
    return () if group is None or group.size == 1 else (group,)


def rank() -> int:
    """Return this process's global rank.

    Returns:
        The rank; 0 if no backend is started.
    """
    group = world()
    return 0 if group is None else group.rank


def world_size() -> int:
    """Return the number of ranks.

    Returns:
        The world size; 1 if no backend is started.
    """
    group = world()
    return 1 if group is None else group.size


def device() -> torch.device:
    """Return the device that this rank computes on.

    Returns:
        This rank's accelerator or the CPU; the CPU if no backend is started.
    """
    group = world()
    return torch.device("cpu") if group is None else group.device


def average(value: torch.Tensor | float) -> torch.Tensor:
    """Collective: return the mean of a value, such as a loss, over all ranks.

    Args:
        value: a number, or a tensor of the same shape on every rank.

    Returns:
        A detached tensor on the device of ``value``, in float32 or a wider dtype.
    """
    local = torch.as_tensor(value).detach()
    dtype = torch.promote_types(local.dtype, torch.float32)
    total = local.to(device(), dtype, copy=True, memory_format=torch.contiguous_format)
    for group in world_groups():
        group.all_reduce(total)
        total /= group.size
    return total.to(local.device)


def rendezvous(timeout: timedelta) -> tuple[torch.distributed.Store, int, int]:
    """Collective: connect to the ranks that the environment variables of torchrun describe.

    backendmap keeps the store, and creates further process groups on it.

    Args:
        timeout: how long to wait for the other ranks, now and in each operation of the store.

    Returns:
        The shared store, this rank and the world size. A lone process gets a local store.

    Raises:
        ValueError: only some of torchrun's environment variables are set.
        RuntimeError: a rank did not join within the timeout.
    """
    global _store
    if "RANK" not in os.environ and os.environ.get("WORLD_SIZE", "1") == "1":
        return torch.distributed.HashStore(), 0, 1
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if host and port and int(os.environ.get("RANK", 0)):
        wait_for_host(host, int(port), timeout)
    store, global_rank, size = call_with_timeout(
        timeout, next, torch.distributed.rendezvous("env://", timeout=timeout)
    )
    store.set_timeout(timeout)
    # torchrun's store outlives a restart of the ranks, and with it their old addresses.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    _store = torch.distributed.PrefixStore(f"backendmap/{attempt}", store)
    return _store, global_rank, size


def has_shared_store() -> bool:
    return _store is not None or torch.distributed.is_initialized()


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
