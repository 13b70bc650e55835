"""Filling a model on the meta device. Unlike ``to_empty``, this keeps ties and the parameters."""

from __future__ import annotations

import copy
from collections.abc import Iterator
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


@dataclass(eq=False)
class _Computed(LazyTensor):
    values: torch.Tensor

    def __post_init__(self) -> None:
        self.dtype, self.shape = self.values.dtype, tuple(self.values.shape)

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        return iter(())

    def fill(self, box: Box, target: torch.Tensor) -> None:
        target.copy_(box.select(self.values))


def nonpersistent_buffer_values(
    model: nn.Module, buffers: list[StateEntry], contents: Checkpoint[LazyTensor]
) -> Iterator[tuple[StateEntry, LazyTensor]]:
    """Yield values for each non-persistent buffer that has none."""
    for buffer in (buffer for buffer in buffers if buffer.piece.tensor.is_meta):
        # The model's own come first: its config may have changed, as for a longer context.
        found = _computed(model, buffer) or contents.buffers.get(buffer.name)
        if found is None or found.shape != buffer.piece.shape:
            raise ValueError(
                f"The buffer {buffer.name} is on the meta device, and {contents.path} has no "
                "values of its shape. Build that module on a real device."
            )
        yield buffer, found


def _computed(model: nn.Module, buffer: StateEntry) -> LazyTensor | None:
    """Have a model of transformers compute a buffer, on a copy of its module."""
    ref, owner = buffer.refs[0], None
    module: nn.Module | None = model
    for step in ref.path.split("."):
        assert module is not None
        module = traversal.unwrap(module)
        owner = module if is_library_model(module) else owner
        module = module._modules.get(step)
    if owner is None or buffer.is_split or buffer.piece.dtype.is_complex:
        return None
    results = []
    # An element that ends as it started was not computed.
    for start in (0, 1):
        twin = _twin(ref.layer, start)
        try:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
                get_integration(owner).init_weights(owner, twin)
        except Exception:
            return None
        results.append(twin._buffers[ref.name])
    first, second = results
    assert first is not None
    assert second is not None
    return _Computed(first) if torch.equal(first, second) else None


def _twin(module: nn.Module, start: int) -> nn.Module:
    """Return a copy through which an initializer reaches nothing of the model's."""
    twin = object.__new__(type(module))
    vars(twin).update(
        {key: copy.copy(own) if isinstance(own, dict) else own for key, own in vars(module).items()}
    )
    twin._modules = {
        name: None if own is None else _twin(own, start) for name, own in twin._modules.items()
    }
    twin._parameters = {
        name: None if weight is None else nn.Parameter(torch.empty(weight.shape, device="meta"))
        for name, weight in twin._parameters.items()
    }
    twin._buffers = {
        name: None if held is None else torch.full_like(held, start, device="cpu")
        for name, held in twin._buffers.items()
    }
    return twin


def materialize(held: list[StateEntry]) -> None:
    for holding in (holding for holding in held if holding.piece.tensor.is_meta):
        old = holding.piece.tensor
        new = torch.empty_like(old, device=state.device())
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        vars(new).update({key: value for key, value in vars(old).items() if key not in vars(new)})
        # The views of the piece refer to the old memory, and torch swaps no tensor that is in use.
        del holding.piece
        hooks = get_grad_hooks(old)
        torch.utils.swap_tensors(old, new)
        # Setting them tells autograd, which knew them on the old tensor.
        set_grad_hooks(old, hooks)
        holding.piece = holding.refs[0].piece()
