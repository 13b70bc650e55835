"""Materializing a meta model. Unlike ``to_empty``, this keeps ties and the parameter objects."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from backendmap._compat.autograd import get_grad_hooks, set_grad_hooks
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.io.reader import FileReader
from backendmap.checkpoint.local_state import StateEntry
from backendmap.checkpoint.state import Checkpoint
from backendmap.distributed import state
from backendmap.layout.boxes import Box
from backendmap.model import traversal
from backendmap.model.integration import get_integration, is_library_model
from backendmap.model.shard_info import lift_marks, restore_marks


@dataclass(eq=False)
class _ComputedTensor(LazyTensor):
    values: torch.Tensor

    def __post_init__(self) -> None:
        self.dtype, self.shape = self.values.dtype, tuple(self.values.shape)

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        return iter(())

    def fill(self, box: Box, target: torch.Tensor) -> None:
        target.copy_(box.select(self.values))


def nonpersistent_buffer_values(
    model: nn.Module,
    buffers: list[StateEntry],
    checkpoint: Checkpoint[LazyTensor],
    unfilled: Container[str] = (),
) -> Iterator[tuple[StateEntry, LazyTensor]]:
    """Yield each non-persistent buffer that is on the meta device or ``unfilled``, with values."""
    for buffer in (each for each in buffers if each.piece.tensor.is_meta or each.name in unfilled):
        # Prefer recomputed values: the config may have changed, as for a longer context.
        values = _recompute_buffer(model, buffer) or checkpoint.buffers.get(buffer.name)
        if values is None or values.shape != buffer.piece.shape:
            raise ValueError(
                f"The buffer {buffer.name} is on the meta device, and {checkpoint.path} has no "
                "values of its shape. Build that module on a real device."
            )
        yield buffer, values


def _recompute_buffer(model: nn.Module, buffer: StateEntry) -> LazyTensor | None:
    """Have a transformers model initialize a buffer on a clone of its module, if it can."""
    ref, owner = buffer.refs[0], None
    module: nn.Module | None = model
    for step in ref.path.split("."):
        assert module is not None
        module = traversal.unwrap(module)
        owner = module if is_library_model(module) else owner
        module = module._modules.get(step)
    if owner is None or buffer.is_sharded or buffer.piece.dtype.is_complex:
        return None
    results = []
    # An element that keeps its fill value was not computed.
    for fill_value in (0, 1):
        clone = _clone_module(ref.layer, fill_value)
        try:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
                get_integration(owner).init_weights(owner, clone)
        except Exception:
            return None
        results.append(clone._buffers[ref.name])
    first, second = results
    assert first is not None
    assert second is not None
    return _ComputedTensor(first) if torch.equal(first, second) else None


def _clone_module(module: nn.Module, fill_value: int) -> nn.Module:
    """Return a clone through which an initializer cannot modify the model."""
    clone = object.__new__(type(module))
    vars(clone).update(
        {
            key: copy.copy(value) if isinstance(value, dict) else value
            for key, value in vars(module).items()
        }
    )
    clone._modules = {
        name: None if value is None else _clone_module(value, fill_value)
        for name, value in clone._modules.items()
    }
    clone._parameters = {
        name: None if weight is None else nn.Parameter(torch.empty(weight.shape, device="meta"))
        for name, weight in clone._parameters.items()
    }
    clone._buffers = {
        name: None if buffer is None else torch.full_like(buffer, fill_value, device="cpu")
        for name, buffer in clone._buffers.items()
    }
    return clone


def materialize(entries: list[StateEntry], *, expanded: bool = False) -> None:
    """Swap each meta tensor in place for an uninitialized one on this rank's device.

    With ``expanded``, that is a single zero, which takes no memory until a backend shards it.
    """
    for entry in (entry for entry in entries if entry.piece.tensor.is_meta):
        old = entry.piece.tensor
        lifted = lift_marks([old])
        if expanded:
            new = torch.zeros((), dtype=old.dtype, device=state.device()).expand(old.shape)
        else:
            new = torch.empty_like(old, device=state.device())
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        vars(new).update({key: value for key, value in vars(old).items() if key not in vars(new)})
        # The piece's views refer to the old storage, and torch cannot swap a tensor that is in use.
        del entry.piece
        hooks = get_grad_hooks(old)
        torch.utils.swap_tensors(old, new)
        # Autograd knew the hooks on the old tensor. Setting them registers them again.
        set_grad_hooks(old, hooks)
        restore_marks(lifted)
        entry.piece = entry.refs[0].piece()
