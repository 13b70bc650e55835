"""The groups of tensor parallelism, experts and hybrid sharding, which are created when needed."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import bmtrain as bmt
import torch
from bmtrain import nccl

from backendmap.backends.bmt import communicator

# By the id of the ZeRO communicator of one full copy, that of the ranks with the same shards.
_replicate_comms: dict[int, Any] = {}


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


@contextmanager
def hybrid_sharding(copies: int) -> Iterator[None]:
    """Collective: have BMTrain shard new parameters and Blocks within each of some full copies."""
    comms = _get_copy_comms(copies, bmt.config["tp_size"]) if copies > 1 else {}
    originals = {key: bmt.config[key] for key in comms}
    bmt.config.update(comms)
    try:
        yield
    finally:
        bmt.config.update(originals)


@cache
def _get_copy_comms(copies: int, tp: int) -> dict[str, Any]:
    """Collective the first time: return the ZeRO communicators of this rank's copy."""
    ranks, rank = bmt.config["world_size"], bmt.config["rank"]
    size = ranks // copies
    members = range(rank - rank % size, rank - rank % size + size)
    comms = {"zero_comm": _new_communicator(members)}
    if tp > 1:
        comms["tp_zero_comm"] = _new_communicator(members[rank % tp :: tp])
    across = _new_communicator(range(rank % size, ranks, size))
    _replicate_comms.update(dict.fromkeys(map(id, comms.values()), across))
    return comms


@contextmanager
def expert_sharding(ep: int, shards: int) -> Iterator[None]:
    """Collective: have BMTrain shard new parameters over the replicas of this rank's experts."""
    original, bmt.config["zero_comm"] = bmt.config["zero_comm"], _get_expert_comm(ep, shards)
    try:
        yield
    finally:
        bmt.config["zero_comm"] = original


@cache
def _get_expert_comm(ep: int, shards: int) -> Any:
    """Collective the first time: return the ZeRO communicator of this rank's experts."""
    index, ep_rank = divmod(bmt.config["rank"], ep)
    replicas = range(ep_rank, bmt.config["world_size"], ep)
    comm = _new_communicator(replicas[index - index % shards :][:shards])
    if len(replicas) > shards:
        _replicate_comms[id(comm)] = _new_communicator(replicas[index % shards :: shards])
    return comm


def find_replicate_comm(zero_comm: Any) -> Any:
    """Return the communicator of the ranks that hold the same shard; None if no other does."""
    return _replicate_comms.get(id(zero_comm))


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
