"""Choosing each rank's GPU."""

from __future__ import annotations

import os

import torch

SHARING = "BACKENDMAP_SHARE_GPUS"


def has_enough_devices(ranks: int) -> bool:
    """Whether this machine has enough GPUs for ``ranks`` processes."""
    return torch.cuda.device_count() >= (1 if os.environ.get(SHARING) == "1" else ranks)


def select_device(local_rank: int, local_ranks: int) -> torch.device:
    """Return this rank's GPU. Call this before NCCL starts, and only if there are enough GPUs."""
    count = torch.cuda.device_count()
    if local_ranks > count:
        # NCCL refuses two ranks of one host on a GPU. As separate hosts, they use sockets.
        os.environ["NCCL_HOSTID"] = f"backendmap-{os.environ.get('RANK', local_rank)}"
        # The frameworks choose their GPU from these variables.
        os.environ.update(LOCAL_RANK=str(local_rank % count), LOCAL_WORLD_SIZE=str(count))
    return torch.device("cuda", local_rank % count)
