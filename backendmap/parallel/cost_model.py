"""What a scheme costs a rank, in memory and in traffic. It is arithmetic on shapes."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from torch import nn

from backendmap.model import traversal
from backendmap.parallel.resolve import ResolvedPlan
from backendmap.parallel.tensor import apply


@dataclass(frozen=True)
class Costs:
    """Traffic is what one rank sends on a ring, for a token that passes every layer.

    Attributes:
        sharded_share: of the parameters' elements.
        bytes_per_rank: of the parameters on the fullest rank; ``bytes_whole`` is the model's.
    """

    parameters: int
    sharded_share: float
    bytes_whole: int
    bytes_per_rank: int
    forward_bytes_per_token: int
    backward_bytes_per_token: int


def estimate_costs(model: nn.Module, resolved: ResolvedPlan, ranks: int) -> Costs:
    inventory = resolved.inventory
    cuts = {
        tied: cut
        for name, _, cut in apply.tensor_partitions(resolved.scheme, inventory, ranks)
        for tied in inventory.ties[name]
    }
    lengths = {id(cut): [cut.length(p) for p in range(ranks)] for cut in cuts.values()}
    elements = sharded = whole = 0
    held = [0] * ranks
    for ref in traversal.unique_refs(traversal.parameter_refs(model)):
        count, cut = prod(ref.piece().shape), cuts.get(ref.path)
        size = count * ref.raw.element_size()
        elements, whole = elements + count, whole + size
        if cut is None:
            held = [total + size for total in held]
        else:
            sharded += count * (max(lengths[id(cut)]) < cut.size)
            own = (size // cut.size * length for length in lengths[id(cut)])
            held = [total + more for total, more in zip(held, own, strict=True)]
    forward, backward = _traffic(model, resolved)
    ring = (ranks - 1) / ranks
    share = sharded / max(elements, 1)
    return Costs(elements, share, whole, max(held), round(ring * forward), round(ring * backward))


def _traffic(model: nn.Module, resolved: ResolvedPlan) -> tuple[int, int]:
    """Return the bytes of a token that go round the ring each way. A sum goes round twice."""
    layers = resolved.inventory.layers
    forward = backward = 0

    def unit(name: str) -> int:
        weight = traversal.get_ref(model, traversal.join_name(name, "weight")).raw
        return weight.element_size() * resolved.calls.get(name, int(not resolved.calls))

    for name, style in resolved.scheme.alone.items():
        there, back = style.traffic(layers[name].shape)
        forward, backward = forward + there * unit(name), backward + back * unit(name)
    for block in resolved.scheme.blocks:
        gathered = sum(size for found in block.spec.gathered.values() for size, _ in found)
        forward += (2 * layers[block.row].shape[0] + gathered) * unit(block.row)
        backward += (2 * layers[block.columns[0]].shape[1] + gathered) * unit(block.row)
    return forward, backward
