"""Saving the optimizer state that one rank holds in full, as the owner of a Muon matrix does."""

from __future__ import annotations

import json
from collections.abc import Sequence

import torch

from backendmap.checkpoint import serialization
from backendmap.checkpoint.local_state import MergedOptimizer, StateEntry
from backendmap.checkpoint.metadata import PlannedTensor
from backendmap.checkpoint.state import OptimizerState
from backendmap.distributed import state
from backendmap.layout.boxes import Box


class OwnedState:
    """Plans for each owner to write its own parameters' state. Never communicates."""

    def __init__(self, optimizer: MergedOptimizer | None) -> None:
        self._optimizer = optimizer
        self._state = self._optimizer.state if self._optimizer else {}

    def describe(self, entry: StateEntry) -> str | None:
        """Return what this rank tells the others of a weight's state; None if it has no owner."""
        owner = self._optimizer.owner_of(entry) if self._optimizer else None
        if owner is None:
            return None
        values = self._state.get(entry.piece.tensor, {}) if owner == state.rank() else {}
        if not all(isinstance(key, str) for key in values):
            raise TypeError(f"The optimizer's state of {entry.name} has keys that are not text.")
        tensors = {
            key: (serialization.dtype_name(value.dtype), tuple(value.shape))
            for key, value in values.items()
            if isinstance(value, torch.Tensor)
            and serialization.is_dense_tensor(value)
            and value.numel()
            and value.dim()
        }
        rest = {key: value for key, value in values.items() if key not in tensors}
        return json.dumps([tensors, serialization.encode(rest, entry.name)]) if values else ""

    def plan(
        self, entry: StateEntry, descriptions: Sequence[str], target: OptimizerState[PlannedTensor]
    ) -> None:
        """Add a weight's state to ``target``, given each rank's result of `describe`."""
        for writer, description in enumerate(descriptions):
            if not description:
                continue
            tensors, rest = json.loads(description)
            target.others[entry.name] = serialization.decode(rest, {}) if state.rank() == 0 else {}
            for key, (dtype, shape) in tensors.items():
                box, is_own = Box.full(tuple(shape)), writer == state.rank()
                getters = {box: self._state[entry.piece.tensor][key].detach} if is_own else {}
                table = target.elements if box.sizes == entry.piece.shape else target.others
                table.setdefault(entry.name, {})[key] = PlannedTensor(
                    serialization.parse_dtype(dtype), box.sizes, ((writer, box),), getters
                )
