"""Collectives without autograd, and the executor of a redistribution plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING

import torch

from backendmap.distributed.device_mesh import get_group
from backendmap.distributed.process_group import Group, TorchGroup, as_bytes, flatten, to_bytes
from backendmap.layout.redistribute_plan import AllReduceStep, BufferLayout, CollectiveStep

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# Up to this many bytes received, latency dominates, and gloo's all-to-all has the lowest.
_SMALL_BYTES = 512 << 10
# Neither NCCL nor gloo can sum this dtype.
_NO_SUM_DTYPE = torch.int16


def is_accelerator_group(group: TorchGroup) -> bool:
    """Whether all-gather and reduce-scatter are the fastest way to move data in this group.

    On gloo they take two to three times as long as the alternatives.
    """
    return group.device.type != "cpu"


def run_redistribute_plan(
    steps: Sequence[CollectiveStep | AllReduceStep],
    tensor: torch.Tensor,
    mesh: DeviceMesh | None = None,
) -> torch.Tensor:
    """Collective: return this rank's new local tensor; ``tensor`` itself if there is no step.

    If the tensor came with a ``DeviceMesh``, steps along one axis use that mesh's groups.
    """
    original = tensor
    for step in steps:
        if isinstance(step, AllReduceStep):
            tensor = _all_reduce(
                tensor, _get_step_group(step, tensor, mesh), owned=tensor is not original
            )
        elif step.kind == "local":
            tensor = _run_local_step(step, tensor)
        else:
            tensor = _run_collective_step(step, tensor, _get_step_group(step, tensor, mesh))
    return tensor


def all_reduce(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """Collective: return the sum of the ranks' tensors as a new one, bit-identical on all ranks."""
    if isinstance(group, TorchGroup):
        return _all_reduce(tensor, group, owned=False)
    total = tensor.clone(memory_format=torch.contiguous_format)
    if total.numel():
        group.all_reduce(total)
    return total


def all_gather_uneven(
    tensor: torch.Tensor, counts: list[int], group: Group
) -> Sequence[torch.Tensor]:
    """Collective: return each rank's tensor, flattened. ``counts`` has each rank's ``numel()``."""
    return all_gather_flat(tensor, counts, group).split(counts)


def all_gather_flat(tensor: torch.Tensor, counts: list[int], group: Group) -> torch.Tensor:
    """Collective: as `all_gather_uneven`, but return the ranks' elements in one tensor."""
    if isinstance(group, TorchGroup):
        return _all_gather(flatten(tensor), counts, group)
    return group._all_gather_flat(flatten(tensor), counts)


def all_gather_in_place(full: torch.Tensor, counts: list[int], group: Group) -> None:
    """Collective: fill a contiguous tensor, of which each rank has ``counts[rank]`` elements."""
    data = as_bytes(full)
    chunks = data.split([count * full.itemsize for count in counts])
    if isinstance(group, TorchGroup) and _use_ring(counts, group):
        group.all_gather(data, chunks[group.rank])
    else:
        group._broadcast_each(chunks)


def reduce_scatter_flat(tensor: torch.Tensor, counts: list[int], group: Group) -> torch.Tensor:
    """Collective: return this rank's part of the flattened sum. ``counts`` has each one's size."""
    if isinstance(group, TorchGroup):
        return _reduce_scatter(flatten(tensor), counts, group)
    return group._reduce_scatter_flat(flatten(tensor), counts)


def all_to_all_rows(
    rows: torch.Tensor, recv_counts: Sequence[int], send_counts: Sequence[int], group: Group
) -> torch.Tensor:
    """Collective: send each rank its next rows of a matrix, and return the rows received.

    The counts are numbers of rows, by group rank.
    """
    width = rows.shape[1]
    received = rows.new_empty(sum(recv_counts), width)
    counts = ([width * count for count in each] for each in (recv_counts, send_counts))
    group._start_all_to_all(received.view(-1), flatten(rows), *counts)()
    return received


def all_gather_bytes(data: bytes, group: Group) -> list[bytes]:
    """Collective: return each rank's bytes."""
    # torch makes no tensor of an empty buffer.
    sent = torch.frombuffer(bytearray(data + b" "), dtype=torch.uint8).to(group.device)
    length = torch.tensor([len(sent)], device=group.device)
    counts = torch.cat(list(all_gather_uneven(length, [1] * group.size, group))).tolist()
    return [to_bytes(chunk[:-1]) for chunk in all_gather_uneven(sent, counts, group)]


def _get_step_group(
    step: CollectiveStep | AllReduceStep, tensor: torch.Tensor, mesh: DeviceMesh | None
) -> TorchGroup:
    if mesh is not None and len(step.axes) == 1:
        return TorchGroup(mesh.get_group(step.axes[0]), tensor.device)
    return get_group(step.ranks, tensor.device)


def _run_local_step(step: CollectiveStep, tensor: torch.Tensor) -> torch.Tensor:
    if not step.zeroed:
        return tensor[step.sent.indices[0]].clone(memory_format=torch.contiguous_format)
    result = tensor.new_zeros(step.shape)
    for source_index, target_index in zip(step.sent.indices, step.received.indices, strict=True):
        result[target_index] = tensor[source_index]
    return result


def _run_collective_step(
    step: CollectiveStep, tensor: torch.Tensor, group: TorchGroup
) -> torch.Tensor:
    sent = _pack(tensor, step.sent)
    if step.kind == "all_gather":
        received = _all_gather(sent, step.received.counts, group)
    elif step.kind == "reduce_scatter":
        received = _reduce_scatter(sent, step.sent.counts, group)
    else:
        received = _all_to_all(sent, step.received.counts, step.sent.counts, group)
    return _unpack(received, step)


def _pack(tensor: torch.Tensor, layout: BufferLayout) -> torch.Tensor:
    if layout.in_order:
        return flatten(tensor)
    buffer = tensor.new_empty(sum(layout.counts))
    for index, shape, chunk in zip(
        layout.indices, layout.shapes, buffer.split(layout.counts), strict=True
    ):
        chunk.view(shape).copy_(tensor[index])
    return buffer


def _unpack(buffer: torch.Tensor, step: CollectiveStep) -> torch.Tensor:
    layout = step.received
    if layout.in_order:
        # Not a view, which autograd would not let the caller change in place.
        return buffer.resize_(step.shape)
    result = buffer.new_zeros(step.shape) if step.zeroed else buffer.new_empty(step.shape)
    put = torch.Tensor.add_ if step.sums else torch.Tensor.copy_
    for index, shape, chunk in zip(
        layout.indices, layout.shapes, buffer.split(layout.counts), strict=True
    ):
        put(result[index], chunk.view(shape))
    return result


def _all_to_all(
    sent: torch.Tensor, recv_counts: list[int], send_counts: list[int], group: TorchGroup
) -> torch.Tensor:
    received = sent.new_empty(sum(recv_counts))
    group._start_all_to_all(received, sent, recv_counts, send_counts)()
    return received


def _all_gather_by_all_to_all(
    sent: torch.Tensor, counts: list[int], group: TorchGroup
) -> torch.Tensor:
    size = len(counts)
    return _all_to_all(torch.cat([sent] * size), counts, [len(sent)] * size, group)


def _use_ring(counts: list[int], group: TorchGroup) -> bool:
    return is_accelerator_group(group) and min(counts) == max(counts) > 0


def _all_gather(sent: torch.Tensor, counts: list[int], group: TorchGroup) -> torch.Tensor:
    use_ring = _use_ring(counts, group)
    if not use_ring and sum(counts) * sent.element_size() <= _SMALL_BYTES:
        return _all_gather_by_all_to_all(sent, counts, group)
    received = sent.new_empty(sum(counts))
    if use_ring:
        group.all_gather(received.view(torch.uint8), sent.view(torch.uint8))
    else:
        chunks = received.split(counts)
        chunks[group.rank].copy_(sent)
        group._broadcast_each([chunk.view(torch.uint8) for chunk in chunks])
    return received


def _reduce_scatter(sent: torch.Tensor, counts: list[int], group: TorchGroup) -> torch.Tensor:
    size, local_count = len(counts), counts[group.rank]
    if not _use_ring(counts, group) or sent.dtype == _NO_SUM_DTYPE:
        partials = _all_to_all(sent, [local_count] * size, counts, group)
        return partials.view(size, local_count).sum(0, dtype=sent.dtype)
    received = sent.new_empty(local_count)
    group.reduce_scatter(_as_real(received), _as_real(sent))
    return received


def _all_reduce(tensor: torch.Tensor, group: TorchGroup, *, owned: bool) -> torch.Tensor:
    size = group.size
    if not is_accelerator_group(group) and size == 2:
        # One all-to-all sends no more than a ring does, and needs no working copy.
        counts = [tensor.numel() * (peer != group.rank) for peer in range(size)]
        other = _all_to_all(flatten(tensor), counts, counts, group).resize_(tensor.shape)
        return other.add_(tensor) if group.rank else torch.add(tensor, other, out=other)
    if not is_accelerator_group(group) and tensor.nbytes * size <= _SMALL_BYTES:
        total, *partials = _all_gather_by_all_to_all(
            flatten(tensor), [tensor.numel()] * size, group
        ).view(size, *tensor.shape)
        # Add in rank order: the order of a reduction, and so its bits, can vary with the machine.
        return sum(partials, total)
    if tensor.dtype == _NO_SUM_DTYPE:
        return _all_reduce(tensor.int().contiguous(), group, owned=True).to(tensor.dtype)
    total = tensor if owned else tensor.new_empty(tensor.shape).copy_(tensor)
    if total.numel():
        group.all_reduce(_as_real(total))
    return total


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


class AsyncAllToAll:
    """Collective: an all-to-all in flight.

    ``chunks`` has the tensors to send and ``shapes`` the shapes to receive, both by group rank.
    """

    def __init__(
        self, chunks: Mapping[int, torch.Tensor], shapes: Mapping[int, Sequence[int]], group: Group
    ) -> None:
        ranks, like = range(group.size), next(iter(chunks.values()))
        send_counts = [chunks[rank].numel() if rank in chunks else 0 for rank in ranks]
        recv_counts = [prod(shapes[rank]) if rank in shapes else 0 for rank in ranks]
        if len(chunks) == 1:
            sent = like.contiguous().view(-1)
        else:
            sent = like.new_empty(sum(send_counts))
            views = sent.split(send_counts)
            for rank, chunk in chunks.items():
                views[rank].view(chunk.shape).copy_(chunk)
        received = like.new_empty(sum(recv_counts))
        views = received.split(recv_counts)
        self._received = {rank: views[rank].view(*shape) for rank, shape in shapes.items()}
        self._wait = group._start_all_to_all(received, sent, recv_counts, send_counts)

    def wait(self) -> dict[int, torch.Tensor]:
        """Block until the all-to-all ends, and return the received tensors by group rank."""
        self._wait()
        return self._received
