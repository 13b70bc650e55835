"""This rank's shards of a model and its optimizer. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from backendmap._compat.nn import (
    has_state_dict_hooks,
    overrides_state_dict,
    own_state_dict,
    run_state_dict_hooks,
)
from backendmap.checkpoint.state import COUNTERS
from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.layout.boxes import Box
from backendmap.model import full_tensor, state_dict, storage, traversal
from backendmap.model.piece import Piece, same_views
from backendmap.model.storage import ParamRef
from backendmap.optim.owners import assign_owners

Views = dict[Box, torch.Tensor]
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


@dataclass
class StateEntry:
    """One parameter or buffer: its local shard, and a reference for each of its names."""

    refs: list[ParamRef]
    piece: Piece

    @property
    def name(self) -> str:
        return self.refs[0].path

    @property
    def is_sharded(self) -> bool:
        return self.piece._is_sharded

    def local_views(self, *, replicas: bool) -> Views:
        """Return a view of each local box. ``replicas`` includes those that another rank owns."""
        copies = self.piece._copies if replicas else ()
        return dict(full_tensor.as_parts((*self.piece.parts, *copies)))

    def optimizer_state_views(self, value: torch.Tensor, *, replicas: bool) -> Views:
        """Return the same boxes of ``value``, which is laid out like the optimizer's parameter."""
        tensor, views = self.piece.tensor, self.local_views(replicas=replicas)
        weight, values = storage.to_local(tensor, tensor), storage.to_local(tensor, value)
        memory = weight.untyped_storage()
        if any(view.untyped_storage().data_ptr() != memory.data_ptr() for view in views.values()):
            raise NotImplementedError(
                f"The backend keeps {self.name} separate from the parameter that the optimizer "
                "updates, so its state cannot be mapped to shards. Leave out the optimizer."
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


def state_entries(model: nn.Module) -> tuple[list[StateEntry], list[StateEntry]]:
    """Return the entries of the model's state dict, and those of its non-persistent buffers."""
    tables: tuple[dict[int, StateEntry], ...] = {}, {}
    for ref in traversal.tensor_refs(model, aliases=True):
        table, piece = tables[not ref.is_persistent], ref.piece()
        table.setdefault(id(piece.tensor), StateEntry([], piece)).refs.append(ref)
    return list(tables[0].values()), list(tables[1].values())


def lora_scales(model: nn.Module) -> dict[str, float]:
    """Return ``alpha / r`` of each layer or parameter that has a LoRA."""
    adapters = traversal.named_adapters(model)
    return {a.adapted_name(name): a.scale for name, a in adapters if a.scale is not None}


def token_indices(model: nn.Module) -> dict[str, list[int]]:
    """Return the ids of the trainable tokens of each weight that has some."""
    adapters = traversal.named_adapters(model)
    return {a.adapted_name(name): list(a.indices) for name, a in adapters if a.indices}


def check_no_hidden_state(model: nn.Module) -> None:
    """Raise if a native module adds entries to ``state_dict()`` with code of its own."""
    for name, layer in traversal.named_modules(model):
        has_hooks = has_state_dict_hooks(layer)
        if not (has_hooks or overrides_state_dict(layer)):
            continue
        if dispatch.backend_of(layer) != NATIVE_BACKEND:
            continue
        known = {*layer._parameters, *layer._buffers, state_dict.EXTRA_STATE}
        hidden = own_state_dict(layer).keys() - known if overrides_state_dict(layer) else set()
        if has_hooks:
            hidden |= _keys_added_by_hooks(layer)
        if hidden:
            raise NotImplementedError(
                f"{traversal.join_name(name, min(hidden))} is in the model's state_dict(), but is "
                "no parameter, buffer or extra state, and would be lost. Make it one of those, or "
                "save the model before it is quantised or packed."
            )


def _keys_added_by_hooks(module: nn.Module) -> set[str]:
    """Return the entries that a module's state-dict hooks add, unless they replace others."""
    # state_dict() would gather on some backends.
    refs = [ref for ref in traversal.tensor_refs(module, aliases=True) if ref.is_persistent]
    before = {ref.path: ref.raw.detach() for ref in refs}
    try:
        after = run_state_dict_hooks(module, before)
    except LookupError:  # A hook wants a wrapper's names, or what another hook has renamed.
        return set()
    return after.keys() - before.keys() if before.keys() <= after.keys() else set()


class MergedOptimizer:
    """One optimizer, or several over different parameters, as a checkpoint holds them.

    Attributes:
        kind: the names of their classes, joined by "+".
        state: a copy of their tables of state.
    """

    def __init__(self, optimizers: Optimizers) -> None:
        self.members = _as_list(optimizers)
        self.kind = "+".join(sorted({type(each).__name__ for each in self.members}))
        self.param_groups = [group for each in self.members for group in each.param_groups]
        self.state = {
            param: values for each in self.members for param, values in each.state.items()
        }
        self._by_param: dict[int, torch.optim.Optimizer] = {}
        for each in self.members:
            for param in (param for group in each.param_groups for param in group["params"]):
                if self._by_param.setdefault(id(param), each) is not each:
                    raise ValueError(
                        "Two of the optimizers have the same parameter, and a checkpoint holds one "
                        "state for each. Save them to different folders."
                    )
        self._owners = [owners for each in self.members if (owners := assign_owners(each))]

    def member_of(self, entry: StateEntry) -> torch.optim.Optimizer:
        """Return the optimizer that has a weight."""
        return self._by_param[id(entry.piece.tensor)]

    def owner_of(self, entry: StateEntry) -> int | None:
        """Return the rank that alone holds a weight's state, if one does."""
        ranks = (owners.rank_of(entry.piece.tensor) for owners in self._owners)
        return next((rank for rank in ranks if rank is not None), None)


def _as_list(optimizers: Any) -> list[torch.optim.Optimizer]:
    return [*optimizers] if isinstance(optimizers, list | tuple) and optimizers else [optimizers]


def expose_local_params(model: nn.Module, optimizers: object) -> None:
    """Check the optimizers, and make the model expose the parameters that their state mirrors."""
    for optimizer in _as_list(optimizers):
        _check_optimizer(optimizer)
    for runtime in traversal.get_runtimes(model):
        runtime.expose(model)


def _check_optimizer(optimizer: object) -> None:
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
    if foreign_keys := [key for key in optimizer.state if not isinstance(key, torch.Tensor)]:
        raise NotImplementedError(
            f"The optimizer's state {foreign_keys[0]!r:.60} belongs to no weight, and would be "
            "lost. Leave out the optimizer, and save its state yourself."
        )


def named_param_groups(
    optimizer: torch.optim.Optimizer | MergedOptimizer, weights: list[StateEntry]
) -> list[list[StateEntry]]:
    """Return the entries of each parameter group. Raise if a parameter is not in the model."""
    by_id = {id(entry.piece.tensor): entry for entry in weights}
    groups = [group["params"] for group in optimizer.param_groups]
    if foreign_count := sum(id(parameter) not in by_id for group in groups for parameter in group):
        raise ValueError(
            f"{foreign_count} of the optimizer's parameters are not in the model. Make the "
            "optimizer after convert() or any other sharding, from the model's own parameters."
        )
    return [[by_id[id(parameter)] for parameter in group] for group in groups]
