"""The memory and traffic that a plan costs each rank, computed from shapes alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from torch import nn

from backendmap.distributed.partition import DimPartition
from backendmap.model import traversal
from backendmap.model.traversal import join_name
from backendmap.parallel.resolve import ResolvedPlan
from backendmap.parallel.tensor import apply


@dataclass(frozen=True)
class Costs:
    """The cost of a plan. Traffic is what one rank sends on a ring, for a token in every layer.

    Attributes:
        sharded_share: the fraction of the parameters' elements that are sharded.
        bytes_whole: the size of the unsharded model's parameters.
        bytes_per_rank: the size of the parameters on the rank that holds the most.
    """

    parameters: int
    sharded_share: float
    bytes_whole: int
    bytes_per_rank: int
    forward_bytes_per_token: int
    backward_bytes_per_token: int


class Traffic(NamedTuple):
    """The elements that a module's collectives carry for one token. An all-reduce counts twice.

    Attributes:
        weight: a parameter that has their dtype, unless autocast is on.
    """

    module: str
    weight: str
    forward: int
    backward: int


def estimate_costs(model: nn.Module, resolved: ResolvedPlan, ranks: int) -> Costs:
    """Return the memory and traffic of a plan on ``ranks`` tensor-parallel ranks."""
    partitions = {name: found for name, (_, found) in get_partitions(resolved, ranks).items()}
    lengths = {
        id(partition): [partition.length(p) for p in range(ranks)]
        for partition in partitions.values()
    }
    elements = sharded = total_bytes = 0
    rank_bytes = [0] * ranks
    for ref in traversal.unique_refs(traversal.parameter_refs(model)):
        count, partition = prod(ref.piece().shape), partitions.get(ref.path)
        size = count * ref.raw.element_size()
        elements, total_bytes = elements + count, total_bytes + size
        if partition is None:
            rank_bytes = [total + size for total in rank_bytes]
        else:
            sharded += count * (max(lengths[id(partition)]) < partition.size)
            shard_bytes = (size // partition.size * length for length in lengths[id(partition)])
            rank_bytes = [
                total + added for total, added in zip(rank_bytes, shard_bytes, strict=True)
            ]
    forward = backward = 0
    for traffic in iter_traffic(resolved):
        calls = resolved.calls.get(traffic.module, int(not resolved.calls))
        size = traversal.get_ref(model, traffic.weight).raw.element_size() * calls
        forward, backward = forward + traffic.forward * size, backward + traffic.backward * size
    ring = ring_share(ranks)
    share = sharded / max(elements, 1)
    return Costs(
        elements, share, total_bytes, max(rank_bytes), round(ring * forward), round(ring * backward)
    )


def get_partitions(resolved: ResolvedPlan, ranks: int) -> dict[str, tuple[int, DimPartition]]:
    """Return the sharded dimension and the partition of each sharded tensor, under each name."""
    found = apply.tensor_partitions(resolved.bound_plan, resolved.model_info, ranks)
    ties = resolved.model_info.ties
    return {tied: (dim, partition) for name, dim, partition in found for tied in ties[name]}


def iter_traffic(resolved: ResolvedPlan) -> Iterator[Traffic]:
    """Yield what each module of a plan puts on the ring for one token."""
    bound_plan, model_info = resolved.bound_plan, resolved.model_info
    layers = model_info.layers
    for name, style in bound_plan.standalone.items():
        yield Traffic(name, join_name(name, "weight"), *style.traffic(layers[name].shape))
    for name in bound_plan.attention:
        weight = join_name(name, "out_proj.weight")
        yield Traffic(name, weight, *[2 * model_info.shapes[weight][0]] * 2)
    members: set[str] = set()
    for experts in bound_plan.expert_blocks:
        rows = [] if experts.layout else [f"{row}.weight" for row in experts.rows]
        weight = experts.path(next(iter(experts.layout.tensors if experts.layout else rows)))
        # The routing weights' gradient is small beside the tokens', and is left out.
        forward = experts.width * (1 if experts.combine == "gather" else 2)
        yield Traffic(experts.owner, weight, forward, 2 * experts.width)
        members.update(map(experts.path, experts.rows))
    for block in (each for each in bound_plan.blocks if each.row not in members):
        gathered = sum(size for found in block.spec.gathered.values() for size, _ in found)
        row, column = block.row, block.columns[0]
        yield Traffic(row, join_name(row, "weight"), 2 * layers[row].shape[0] + gathered, 0)
        yield Traffic(column, join_name(row, "weight"), 0, 2 * layers[column].shape[1] + gathered)


def ring_share(ranks: int) -> float:
    """Return the fraction of an all-gather's result that each rank sends on a ring."""
    return (ranks - 1) / ranks
