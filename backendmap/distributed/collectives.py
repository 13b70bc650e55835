"""Following a route: packing boxes, calling the collectives, and unpacking what arrives."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING

import torch

from backendmap.distributed.device_mesh import get_group
from backendmap.distributed.process_group import Group, TorchGroup, flatten
from backendmap.layout.redistribute_plan import AllReduceStep, BufferLayout, CollectiveStep

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# Up to this many bytes received, latency decides, and gloo's all-to-all has the least.
_SMALL = 512 << 10
# Neither NCCL nor gloo adds these.
_UNSUMMED = torch.int16


def is_accelerator_group(group: TorchGroup) -> bool:
    """Whether all-gather and reduce-scatter beat other ways to move the same boxes.

    Not on gloo, where they take two to three times as long.
    """
    return group.device.type != "cpu"


def run_redistribute_plan(
    steps: Sequence[CollectiveStep | AllReduceStep],
    tensor: torch.Tensor,
    mesh: DeviceMesh | None = None,
) -> torch.Tensor:
    """Collective: return this rank's new local tensor; ``tensor`` itself if there is no step.

    If the tensor came with torch's ``mesh``, the groups of that mesh are used where they suit.
    """
    given = tensor
    for step in steps:
        if isinstance(step, AllReduceStep):
            tensor = _all_reduce(tensor, _group(step, tensor, mesh), owned=tensor is not given)
        elif step.kind == "local":
            tensor = _keep(step, tensor)
        else:
            tensor = _exchange(step, tensor, _group(step, tensor, mesh))
    return tensor


def all_reduce(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """Collective: return the sum of the ranks' tensors as a new one, with the same bits on all."""
    if isinstance(group, TorchGroup):
        return _all_reduce(tensor, group, owned=False)
    total = tensor.clone(memory_format=torch.contiguous_format)
    if total.numel():
        group.all_reduce(total)
    return total


def all_gather_uneven(
    tensor: torch.Tensor, counts: list[int], group: Group
) -> Sequence[torch.Tensor]:
    """Collective: return each rank's tensor, flat. ``counts`` are their numbers of elements."""
    if isinstance(group, TorchGroup):
        return _all_gather(flatten(tensor), counts, group).split(counts)
    whole = tensor.new_zeros(sum(counts))
    whole.split(counts)[group.rank].copy_(flatten(tensor))
    if whole.numel():
        group.all_reduce(whole)
    return whole.split(counts)


def all_gather_bytes(data: bytes, group: Group) -> list[bytes]:
    """Collective: return each rank's bytes."""
    # torch makes no tensor of an empty buffer.
    sent = torch.frombuffer(bytearray(data + b" "), dtype=torch.uint8).to(group.device)
    length = torch.tensor([len(sent)], device=group.device)
    counts = torch.cat(list(all_gather_uneven(length, [1] * group.size, group))).tolist()
    parts = [part.cpu() for part in all_gather_uneven(sent, counts, group)]
    return [ctypes.string_at(part.data_ptr(), len(part) - 1) for part in parts]


def _group(
    step: CollectiveStep | AllReduceStep, tensor: torch.Tensor, mesh: DeviceMesh | None
) -> TorchGroup:
    if mesh is not None and len(step.axes) == 1:
        return TorchGroup(mesh.get_group(step.axes[0]), tensor.device)
    return get_group(step.ranks, tensor.device)


def _keep(step: CollectiveStep, tensor: torch.Tensor) -> torch.Tensor:
    if not step.zeroed:
        return tensor[step.sent.indices[0]].clone(memory_format=torch.contiguous_format)
    result = tensor.new_zeros(step.shape)
    for here, there in zip(step.sent.indices, step.received.indices, strict=True):
        result[there] = tensor[here]
    return result


def _exchange(step: CollectiveStep, tensor: torch.Tensor, group: TorchGroup) -> torch.Tensor:
    sent = _pack(tensor, step.sent)
    if step.kind == "all_gather":
        received = _all_gather(sent, step.received.counts, group)
    elif step.kind == "reduce_scatter":
        received = _reduce_scatter(sent, step.sent.counts, group)
    else:
        received = _all_to_all(sent, step.received.counts, step.sent.counts, group)
    return _unpack(received, step)


def _pack(tensor: torch.Tensor, regions: BufferLayout) -> torch.Tensor:
    if regions.in_order:
        return flatten(tensor)
    buffer = tensor.new_empty(sum(regions.counts))
    for index, shape, part in zip(
        regions.indices, regions.shapes, buffer.split(regions.counts), strict=True
    ):
        part.view(shape).copy_(tensor[index])
    return buffer


def _unpack(buffer: torch.Tensor, step: CollectiveStep) -> torch.Tensor:
    regions = step.received
    if regions.in_order:
        # Not a view, which autograd would not let the caller change in place.
        return buffer.resize_(step.shape)
    result = buffer.new_zeros(step.shape) if step.zeroed else buffer.new_empty(step.shape)
    put = torch.Tensor.add_ if step.sums else torch.Tensor.copy_
    for index, shape, part in zip(
        regions.indices, regions.shapes, buffer.split(regions.counts), strict=True
    ):
        put(result[index], part.view(shape))
    return result


def _all_to_all(
    sent: torch.Tensor, taken: list[int], given: list[int], group: TorchGroup
) -> torch.Tensor:
    received = sent.new_empty(sum(taken))
    group._start_all_to_all(received, sent, taken, given)()
    return received


def _from_all(sent: torch.Tensor, counts: list[int], group: TorchGroup) -> torch.Tensor:
    size = len(counts)
    return _all_to_all(torch.cat([sent] * size), counts, [len(sent)] * size, group)


def _all_gather(sent: torch.Tensor, counts: list[int], group: TorchGroup) -> torch.Tensor:
    rings = is_accelerator_group(group) and min(counts) == max(counts) > 0
    if not rings and sum(counts) * sent.element_size() <= _SMALL:
        return _from_all(sent, counts, group)
    received = sent.new_empty(sum(counts))
    if rings:
        group.all_gather(received.view(torch.uint8), sent.view(torch.uint8))
    else:
        parts = received.split(counts)
        parts[group.rank].copy_(sent)
        group.broadcast_each([part.view(torch.uint8) for part in parts])
    return received


def _reduce_scatter(sent: torch.Tensor, counts: list[int], group: TorchGroup) -> torch.Tensor:
    size, mine = len(counts), counts[group.rank]
    if (
        not (is_accelerator_group(group) and min(counts) == max(counts) > 0)
        or sent.dtype == _UNSUMMED
    ):
        terms = _all_to_all(sent, [mine] * size, counts, group)
        return terms.view(size, mine).sum(0, dtype=sent.dtype)
    received = sent.new_empty(mine)
    group.reduce_scatter(_real(received), _real(sent))
    return received


def _all_reduce(tensor: torch.Tensor, group: TorchGroup, *, owned: bool) -> torch.Tensor:
    size = group.size
    if not is_accelerator_group(group) and size == 2:
        # One swap sends no more than a ring does, and needs no copy to work in.
        counts = [tensor.numel() * (peer != group.rank) for peer in range(size)]
        other = _all_to_all(flatten(tensor), counts, counts, group).resize_(tensor.shape)
        return other.add_(tensor) if group.rank else torch.add(tensor, other, out=other)
    if not is_accelerator_group(group) and tensor.nbytes * size <= _SMALL:
        total, *terms = _from_all(flatten(tensor), [tensor.numel()] * size, group).view(
            size, *tensor.shape
        )
        # Term by term: the order of a reduction, and so its bits, can vary with the machine.
        return sum(terms, total)
    if tensor.dtype == _UNSUMMED:
        return _all_reduce(tensor.int().contiguous(), group, owned=True).to(tensor.dtype)
    total = tensor if owned else tensor.new_empty(tensor.shape).copy_(tensor)
    if total.numel():
        group.all_reduce(_real(total))
    return total


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


class AsyncAllToAll:
    """Collective: an exchange that is under way. Parts and shapes are by rank in the group."""

    def __init__(
        self, parts: Mapping[int, torch.Tensor], shapes: Mapping[int, Sequence[int]], group: Group
    ) -> None:
        ranks, like = range(group.size), next(iter(parts.values()))
        given = [parts[rank].numel() if rank in parts else 0 for rank in ranks]
        taken = [prod(shapes[rank]) if rank in shapes else 0 for rank in ranks]
        if len(parts) == 1:
            sent = like.contiguous().view(-1)
        else:
            sent = like.new_empty(sum(given))
            rooms = sent.split(given)
            for rank, part in parts.items():
                rooms[rank].view(part.shape).copy_(part)
        received = like.new_empty(sum(taken))
        rooms = received.split(taken)
        self._arrived = {rank: rooms[rank].view(*shape) for rank, shape in shapes.items()}
        self._wait = group._start_all_to_all(received, sent, taken, given)

    def wait(self) -> dict[int, torch.Tensor]:
        self._wait()
        return self._arrived
