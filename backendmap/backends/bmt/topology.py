"""BMTrain's tensor-parallel groups, which are created late if it was started without them."""

from __future__ import annotations

import sys

import bmtrain as bmt
import torch
from bmtrain import nccl

from backendmap.backends.bmt import communicator


def check_tp_size(tp: int) -> None:
    """Raise unless the running BMTrain can use tensor-parallel groups of size ``tp``."""
    communicator.require_started()
    if bmt.config["pipe_enabled"] or bmt.config["tp_size"] not in (1, tp):
        raise ValueError(
            f"BMTrain runs with tp_size={bmt.config['tp_size']} and pipe_size="
            f"{bmt.config['pipe_size']}, and has one layout for the whole process. "
            f'For tp={tp}, start it with init("bmt", tp_size={tp}).'
        )


def get_tp_and_dp_groups(tp: int) -> tuple[communicator.Communicator, communicator.Communicator]:
    """Collective: return this rank's tensor-parallel group and its data-parallel group."""
    config = bmt.config
    if "tp_comm" not in config or config["tp_size"] != tp:
        ranks, rank = config["world_size"], config["rank"]
        first = rank - rank % tp
        config["tp_comm"] = _new_communicator(range(first, first + tp))
        config["tp_zero_comm"] = _new_communicator(range(rank % tp, ranks, tp))
        config["tp_size"] = tp
        config["topology"] = sys.modules["bmtrain.init"].topology(config)
        config["tp_zero_rank"], config["tp_rank"] = divmod(rank, tp)
    return communicator.get_communicator("tp_comm"), communicator.get_communicator("tp_zero_comm")


def _new_communicator(members: range) -> object:
    """Collective over all ranks: create a communicator. Each rank passes its own group."""
    world = communicator.get_communicator("comm")
    # Every rank generates an id, and a group takes that of its first member.
    local_id = list(nccl.getUniqueId())
    ids = torch.zeros(world.size, len(local_id), dtype=torch.uint8, device=world.device)
    ids[world.rank] = torch.tensor(local_id, dtype=torch.uint8)
    world.all_reduce(ids)
    group_id = bytes(ids[members[0]].tolist())
    return nccl.commInitRank(group_id, len(members), members.index(world.rank))
