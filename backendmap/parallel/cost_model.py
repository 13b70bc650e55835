"""The memory and traffic that a plan costs each rank, computed from shapes alone."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from torch import nn

from backendmap.model import traversal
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


def estimate_costs(model: nn.Module, resolved: ResolvedPlan, ranks: int) -> Costs:
    """Return the memory and traffic of a plan on ``ranks`` tensor-parallel ranks."""
    model_info = resolved.model_info
    partitions = {
        tied: partition
        for name, _, partition in apply.tensor_partitions(resolved.bound_plan, model_info, ranks)
        for tied in model_info.ties[name]
    }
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
    forward, backward = _traffic(model, resolved)
    ring = (ranks - 1) / ranks
    share = sharded / max(elements, 1)
    return Costs(
        elements, share, total_bytes, max(rank_bytes), round(ring * forward), round(ring * backward)
    )


def _traffic(model: nn.Module, resolved: ResolvedPlan) -> tuple[int, int]:
    """Return one token's bytes on the ring, forward and backward. An all-reduce counts twice."""
    layers = resolved.model_info.layers
    forward = backward = 0

    def bytes_per_element(name: str) -> int:
        weight = traversal.get_ref(model, traversal.join_name(name, "weight")).raw
        return weight.element_size() * resolved.calls.get(name, int(not resolved.calls))

    for name, style in resolved.bound_plan.standalone.items():
        sent_forward, sent_backward = style.traffic(layers[name].shape)
        forward, backward = (
            forward + sent_forward * bytes_per_element(name),
            backward + sent_backward * bytes_per_element(name),
        )
    for name in resolved.bound_plan.attention:
        weight = traversal.get_ref(model, traversal.join_name(name, "out_proj.weight"))
        calls = resolved.calls.get(name, int(not resolved.calls))
        size = 2 * weight.piece().shape[0] * weight.raw.element_size() * calls
        forward, backward = forward + size, backward + size
    members: set[str] = set()
    for experts in resolved.bound_plan.expert_blocks:
        rows = [] if experts.layout else [f"{row}.weight" for row in experts.rows]
        name = experts.path(next(iter(experts.layout.tensors if experts.layout else rows)))
        calls = resolved.calls.get(experts.owner, int(not resolved.calls))
        size = experts.width * traversal.get_ref(model, name).raw.element_size() * calls
        # The routing weights' gradient is small beside the tokens', and is left out.
        forward += size if experts.combine == "gather" else 2 * size
        backward += 2 * size
        members.update(map(experts.path, experts.rows))
    for block in (each for each in resolved.bound_plan.blocks if each.row not in members):
        gathered = sum(size for found in block.spec.gathered.values() for size, _ in found)
        forward += (2 * layers[block.row].shape[0] + gathered) * bytes_per_element(block.row)
        backward += (2 * layers[block.columns[0]].shape[1] + gathered) * bytes_per_element(
            block.row
        )
    return forward, backward
