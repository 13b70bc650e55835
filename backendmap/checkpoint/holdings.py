"""What this rank holds of a model and its optimizer. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from backendmap.checkpoint.contents import COUNTERS
from backendmap.core import ownership
from backendmap.core.discovery import PLAIN
from backendmap.files.stored import Box
from backendmap.layout import ShardMetadata
from backendmap.model import additions, state, storage, tree
from backendmap.model.piece import Piece, same_views
from backendmap.model.storage import Slot
from backendmap.optim import gradients

Views = dict[Box, torch.Tensor]


@dataclass
class Holding:
    """One tensor of the model, with all the slots that it has."""

    slots: list[Slot]
    piece: Piece

    @property
    def name(self) -> str:
        return self.slots[0].path

    @property
    def is_split(self) -> bool:
        return any(group.size > 1 for group in self.piece.axes)

    def views(self, *, copies: bool) -> Views:
        """With ``copies``, also the boxes that another rank answers for."""
        return _solid((*self.piece.parts, *(self.piece._copies if copies else ())))

    def views_of(self, value: torch.Tensor, *, copies: bool) -> Views:
        """Return the same boxes of a tensor that is laid out as the optimizer sees the weight."""
        tensor, views = self.piece.tensor, self.views(copies=copies)
        weight, values = storage.local(tensor, tensor), storage.local(tensor, value)
        memory = weight.untyped_storage()
        if any(view.untyped_storage().data_ptr() != memory.data_ptr() for view in views.values()):
            raise NotImplementedError(
                f"The backend keeps {self.name} apart from the parameter that the optimizer "
                "updates, so its state has no known place. Leave out the optimizer."
            )
        return dict(zip(views, same_views(views.values(), weight, values), strict=True))

    def is_elementwise(self, key: str, value: Any) -> bool:
        """Whether a value of the optimizer's state has one element for each of the weight's."""
        return (
            isinstance(value, torch.Tensor)
            and value.shape == self.piece.tensor.shape
            and value.layout == torch.strided
            and self.piece._codec is None
            and not (key in COUNTERS and value.numel() == 1)
        )


def _solid(parts: Iterable[tuple[ShardMetadata, torch.Tensor]]) -> Views:
    return {Box(b.shard_offsets, b.shard_sizes): view for b, view in parts if all(b.shard_sizes)}


def holdings_of(model: nn.Module) -> tuple[list[Holding], list[Holding]]:
    """Return the tensors of the model's state, and its non-persistent buffers."""
    tables: tuple[dict[int, Holding], ...] = {}, {}
    for slot in tree.tensors(model, aliases=True):
        table, piece = tables[not slot.is_persistent], slot.piece()
        table.setdefault(id(piece.tensor), Holding([], piece)).slots.append(slot)
    return list(tables[0].values()), list(tables[1].values())


def scales_of(model: nn.Module) -> dict[str, float]:
    records = ((name, additions.record_of(layer)) for name, layer in tree.modules(model))
    return {
        name: addition.scale
        for name, record in records
        for addition in (record.additions.values() if record else ())
        if addition.scale is not None
    }


def check_no_hidden_state(model: nn.Module) -> None:
    """Raise if a class that no backend describes adds to ``state_dict()`` by code of its own."""
    for name, layer in tree.modules(model):
        is_usual = type(layer)._save_to_state_dict is nn.Module._save_to_state_dict
        if is_usual or ownership.owner_of(layer) != PLAIN:
            continue
        found: dict[str, Any] = {}
        layer._save_to_state_dict(found, "", True)
        if hidden := found.keys() - {*layer._parameters, *layer._buffers, state.EXTRA_STATE}:
            raise NotImplementedError(
                f"{tree.join(name, min(hidden))} is in the model's state_dict(), but is no "
                "parameter, buffer or extra state, and would be lost. Make it one of those, or "
                "save the model before it is quantised or packed."
            )


def expose(model: nn.Module, optimizer: object) -> None:
    """Have each parameter be what the optimizer's state is shaped like."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"Expected a torch.optim.Optimizer, found {type(optimizer).__name__}. For a "
            "scheduler, pass its state_dict() in extra=."
        )
    for inner in vars(optimizer).values():
        if isinstance(inner, torch.optim.Optimizer) and inner.state is not optimizer.state:
            raise NotImplementedError(
                f"{type(optimizer).__name__} keeps its state in another optimizer, so it would be "
                "lost. Use an ordinary one, or leave it out and save its state yourself."
            )
    if odd := [key for key in optimizer.state if not isinstance(key, torch.Tensor)]:
        raise NotImplementedError(
            f"The optimizer's state {odd[0]!r:.60} belongs to no weight, and would be lost. "
            "Leave out the optimizer, and save its state yourself."
        )
    for runtime in gradients.runtimes_of(model):
        runtime.expose(model)


def groups_of(optimizer: torch.optim.Optimizer, weights: list[Holding]) -> list[list[Holding]]:
    by_id = {id(holding.piece.tensor): holding for holding in weights}
    groups = [group["params"] for group in optimizer.param_groups]
    if strangers := sum(id(parameter) not in by_id for group in groups for parameter in group):
        raise ValueError(
            f"{strangers} of the optimizer's parameters are not in the model. Make the optimizer "
            "after convert() or any other sharding, from the model's own parameters."
        )
    return [[by_id[id(parameter)] for parameter in group] for group in groups]
