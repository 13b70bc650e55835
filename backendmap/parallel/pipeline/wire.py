"""A tensor as it travels between two stages: contiguous, and on the ranks' device."""

from __future__ import annotations

from typing import NamedTuple

import torch

from backendmap.checkpoint.serialization import dtype_name


class Spec(NamedTuple):
    """What the receiver must know of a tensor. ``order`` has its dimensions, outermost first."""

    shape: list[int]
    dtype: str
    order: list[int]
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Spec:
        order = list(range(tensor.dim()))
        if not tensor.is_contiguous() and 0 not in tensor.stride():
            order.sort(key=tensor.stride().__getitem__, reverse=True)
        return cls(list(tensor.shape), dtype_name(tensor.dtype), order, tensor.requires_grad)

    def new_buffer(self, device: torch.device) -> torch.Tensor:
        shape = [self.shape[dim] for dim in self.order]
        return torch.empty(shape, dtype=getattr(torch, self.dtype), device=device)


def pack(spec: Spec, tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor, or its gradient, in the form of ``spec.new_buffer``."""
    return tensor.detach().permute(spec.order).contiguous()


def unpack(spec: Spec, buffer: torch.Tensor) -> torch.Tensor:
    """Undo `pack`."""
    return buffer.permute(sorted(range(len(spec.order)), key=spec.order.__getitem__)).data
