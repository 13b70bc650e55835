"""Activations that other kinds of parallelism have sharded, on their way between two stages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from backendmap._compat.dispatch import no_torch_function
from backendmap.parallel.context import lengths
from backendmap.parallel.context import tensor as cp_tensor
from backendmap.parallel.context.seq_dim import SeqDim, set_seq_dim
from backendmap.parallel.context.seq_layout import Segment, SeqLayout
from backendmap.parallel.context.state import CPState
from backendmap.parallel.sequence import tensor as sp_tensor


def full_shape(tensor: torch.Tensor) -> list[int]:
    """Return the shape that a tensor has in one process."""
    with no_torch_function():
        return list(lengths.global_shape(tensor, cp_tensor.get_seq_dim(tensor)))


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Collective if the tensor is sharded or lazy: return all of its values."""
    tensor = sp_tensor.full_tensor(cp_tensor.full_tensor(tensor))
    return tensor if type(tensor) is torch.Tensor else tensor + 0


@dataclass
class Sharding:
    """How a model's activations are sharded. Under cp each rank sends only its own tokens."""

    cp_state: CPState | None = None
    sequence_parallel: bool = False

    def to_local(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Collective: return the plain tensor to send, and a description for `wrap`."""
        seq_dim = cp_tensor.get_seq_dim(tensor)
        if seq_dim is None:
            return full_tensor(tensor), None
        local = sp_tensor.full_tensor(cp_tensor.to_local(tensor))
        return local, [seq_dim.dim, seq_dim.layout.segments, seq_dim.inner]

    def mark_combined(self) -> None:
        """Note that another stage gathers or reduces the sequences that this call has split."""
        if self.cp_state is not None:
            self.cp_state.mark_combined()

    def enter(self, received: torch.Tensor) -> torch.Tensor:
        """Return a received tensor in a form whose gradient can be sent back."""
        return sp_tensor.with_whole_gradient(received) if self.sequence_parallel else received

    def wrap(self, local: torch.Tensor, description: Any) -> torch.Tensor:
        """Mark a tensor, in place, as sharded in the way that `to_local` has described."""
        if description is None:
            return local
        assert self.cp_state is not None
        assert self.cp_state.call is not None
        dim, segments, inner = description
        layout = SeqLayout(tuple(Segment(*segment) for segment in segments), self.cp_state)
        self.cp_state.call.layouts.add(layout)
        self.cp_state.has_split = True
        with no_torch_function():
            return cp_tensor.wrap_result(set_seq_dim(local, SeqDim(dim, layout, inner)))
