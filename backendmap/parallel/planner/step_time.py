"""The bytes that a rank sends on each axis, and the model of time that ranks the layouts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from backendmap.parallel.cost_model import ring_share
from backendmap.parallel.planner.memory import Rank

# Round figures for a node of H100s. None is measured.
_FLOPS, _WIDE_FLOPS, _MEMORY_BANDWIDTH, _NODE_BANDWIDTH = 600e12, 50e12, 2.5e12, 300e9
_LAUNCH_SECONDS = 10e-6
# An optimizer reads and writes each weight, its gradient and its state about this often.
_UPDATE_PASSES = 12


@dataclass(frozen=True)
class Network:
    """The ranks of a node, and the bytes a second that each can send to other nodes."""

    ranks_per_node: int = 8
    bandwidth: float = 50e9

    def seconds(self, sent: float, size: int, stride: int, *, is_ring: bool = True) -> float:
        """Return the time to send some bytes in a group of ``size`` ranks, ``stride`` apart."""
        if size * stride <= self.ranks_per_node:
            return sent / _NODE_BANDWIDTH
        # A ring leaves a node once, and may use the links of all of its ranks there.
        links = max(self.ranks_per_node // stride, 1) if is_ring else 1
        return sent / min(links * self.bandwidth, _NODE_BANDWIDTH)


class Work(NamedTuple):
    """Some seconds, and the bytes that are sent meanwhile on each axis."""

    seconds: float
    sent: dict[str, float]


def measure_work(rank: Rank, network: Network) -> Work:
    """Return a rank's time and traffic for both passes of one micro-batch."""
    boundary_bytes = sum(link.traffic for link in rank.links)
    layout, total, root = rank.layout, rank.total, rank.root
    amounts: dict[str, float] = defaultdict(float)
    for run, costs, _ in chain.from_iterable(rank.stages):
        amounts["operations"] += costs.operations * run.length
        for kind, amount in costs.amounts.items():
            amounts[kind] += amount * run.length
    computing = amounts["flops"] / _FLOPS + amounts["wide_flops"] / _WIDE_FLOPS
    computing += amounts["moved"] / _MEMORY_BANDWIDTH
    computing = max(computing, amounts["operations"] * _LAUNCH_SECONDS)

    # The root is gathered once and each other unit twice. All are reduced once.
    share, expert_share = ring_share(layout.shards), ring_share(layout.expert_shards)
    at_ends = share * (root.gathered + root.reduced)
    dense = share * (2 * total.gathered - root.gathered + total.reduced)
    experts = expert_share * (2 * total.experts_gathered + total.experts_reduced)
    expert_copies = layout.expert_replicas // layout.expert_shards
    copies = 2 * ring_share(layout.dp_replicate) * total.reduced / layout.shards
    copies += 2 * ring_share(expert_copies) * total.experts_reduced / layout.expert_shards

    tp, seconds = layout.tp, network.seconds
    exposed = seconds(amounts["tp"], tp, 1) + seconds(amounts["ep"], layout.ep, 1, is_ring=False)
    exposed += amounts["ulysses"] / _NODE_BANDWIDTH + seconds(at_ends, layout.shards, tp)
    exposed += seconds(boundary_bytes, layout.pp, layout.stage_ranks, is_ring=False)
    overlapped = seconds(amounts["ring"], layout.cp, tp, is_ring=False)
    overlapped += seconds(dense - at_ends, layout.shards, tp)
    overlapped += seconds(experts, layout.expert_shards, layout.ep)
    overlapped += seconds(copies, layout.dp_replicate, layout.shards * tp)
    overlapped += seconds(total.averaged, layout.dp * layout.cp, tp)
    sent = {
        "tp": amounts["tp"],
        "cp": amounts["ring"] + amounts["ulysses"] + total.averaged * (layout.dp == 1),
        "dp": dense + experts + total.averaged * (layout.dp > 1),
        "dp_replicate": copies,
        "ep": amounts["ep"],
        "pp": boundary_bytes,
    }
    return Work(max(computing, overlapped) + exposed, sent)


def measure_step(ranks: Sequence[Rank], network: Network) -> Work:
    """Return the time of a step, and the most that a rank sends on each axis."""
    layout, works = ranks[0].layout, [measure_work(rank, network) for rank in ranks]
    count, slowest = layout.microbatches, max(work.seconds for work in works)
    # The first micro-batch fills the pipeline and the last one drains it.
    bubble = (sum(work.seconds for work in works) - slowest) / len(ranks[0].stages)
    update = _UPDATE_PASSES * max(rank.total.trained for rank in ranks) / _MEMORY_BANDWIDTH
    tied = [rank.holding.tied.measure(rank.storage)[0].trained for rank in ranks]
    update += network.seconds(max(tied), layout.pp, layout.stage_ranks)
    sent = {axis: count * max(work.sent[axis] for work in works) for axis in works[0].sent}
    sent["pp"] = max(count * work.sent["pp"] + own for work, own in zip(works, tied, strict=True))
    return Work(count * slowest + bubble + update, sent)
