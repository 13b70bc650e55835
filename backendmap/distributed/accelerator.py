"""This machine's accelerator, of any type that torch knows, and each rank's device of it."""

from __future__ import annotations

import os
import threading

import torch
import torch.distributed as dist

SHARING = "BACKENDMAP_SHARE_GPUS"

# This rank's device, and the thread that selected it.
_selected: tuple[torch.device, threading.Thread] | None = None


def accelerator_type() -> str | None:
    """Return the type of torch's accelerator, such as "cuda", "xpu" or "npu", if ranks can use it.

    They cannot if there is no such device here, or if it has no collectives, as Apple's has none.
    """
    device = torch.accelerator.current_accelerator(check_available=True)
    return device.type if device is not None and collectives_backend(device.type) else None


def collectives_backend(device_type: str) -> str | None:
    """Return the torch.distributed backend that is made for an accelerator, such as "nccl"."""
    backend = dist.Backend.default_device_backend_map.get(device_type)
    return None if backend in ("gloo", "fake") else backend


def device_count(device_type: str) -> int:
    """Return how many devices of an accelerator this process sees."""
    return torch.accelerator.device_count() if device_type == accelerator_type() else 0


def has_enough_devices(device_type: str, ranks: int) -> bool:
    """Whether this machine has enough devices of an accelerator for ``ranks`` processes."""
    count = device_count(device_type)
    # torch's backends refuse two ranks on one device. A plugin's may allow them.
    is_for_plugin = count == 1 and collectives_backend(device_type) not in ("nccl", "xccl")
    return count >= (1 if os.environ.get(SHARING) == "1" or is_for_plugin else ranks)


def select_device(device_type: str, local_rank: int, local_ranks: int) -> torch.device:
    """Return this rank's device. Call this before any group starts, if there are enough."""
    global _selected
    if device_type == "cpu":
        return torch.device("cpu")
    count = device_count(device_type)
    if local_ranks > count:
        # NCCL refuses two ranks of one host on a GPU. As separate hosts, they use sockets.
        os.environ["NCCL_HOSTID"] = f"backendmap-{os.environ.get('RANK', local_rank)}"
        # The frameworks choose their device from these variables.
        os.environ.update(LOCAL_RANK=str(local_rank % count), LOCAL_WORLD_SIZE=str(count))
    _selected = torch.device(device_type, local_rank % count), threading.current_thread()
    return _selected[0]


def served_device_type(process_group: dist.ProcessGroup) -> str:
    """Return the type of device that a process group is for."""
    # Its backend's name says less: it is "undefined" if the user let torch choose.
    served = dict(pair.split(":") for pair in dist.get_backend_config(process_group).split(","))
    # gloo and MPI take CUDA tensors too, through the host.
    own = (device for device, backend in served.items() if backend != served.get("cpu"))
    return next(own, "cpu")


def with_index(device: torch.device | str) -> torch.device:
    """Return a device with an index: that of this rank's current one, if it has none."""
    device = torch.device(device)
    if device.index is not None or not collectives_backend(device.type):
        return device
    if _selected is not None and _selected[1] is not threading.current_thread():
        # A new thread starts on device 0, which is another rank's.
        return _selected[0]
    return torch.device(device.type, torch.get_device_module(device).current_device())


def started_device_index() -> int | None:
    """Return the index of this thread's device; None if that would start the accelerator."""
    device = torch.accelerator.current_accelerator()
    if device is None or not collectives_backend(device.type):
        return None
    module = torch.get_device_module(device)
    return module.current_device() if module.is_initialized() else None
