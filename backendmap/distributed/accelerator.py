"""Which GPU a rank takes."""

from __future__ import annotations

import os

import torch

SHARING = "BACKENDMAP_SHARE_GPUS"


def has_enough_devices(ranks: int) -> bool:
    """Whether this machine has GPUs for that many ranks."""
    return torch.cuda.device_count() >= (1 if os.environ.get(SHARING) == "1" else ranks)


def select_device(local_rank: int, local_ranks: int) -> torch.device:
    """Return this rank's GPU. Call it before NCCL starts, and only if the GPUs suffice."""
    count = torch.cuda.device_count()
    if local_ranks > count:
        # NCCL refuses two ranks of one host on a GPU. As hosts of their own, they use sockets.
        os.environ["NCCL_HOSTID"] = f"backendmap-{os.environ.get('RANK', local_rank)}"
        # The frameworks choose their GPU by these.
        os.environ.update(LOCAL_RANK=str(local_rank % count), LOCAL_WORLD_SIZE=str(count))
    return torch.device("cuda", local_rank % count)
