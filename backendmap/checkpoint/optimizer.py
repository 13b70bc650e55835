"""Loading an optimizer's saved state, without taking a step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from backendmap._compat.dtensor import is_dtensor
from backendmap.checkpoint import local_state, serialization
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.load_planner import LoadPlan, check_names
from backendmap.checkpoint.local_state import MergedOptimizer, Optimizers, StateEntry
from backendmap.checkpoint.save_planner import is_scalar
from backendmap.checkpoint.state import COUNTERS, OptimizerState
from backendmap.distributed.state import rank
from backendmap.model import storage
from backendmap.optim.optimizer import get_state_device
from backendmap.optim.per_parameter import is_per_parameter

# Options that choose how a step is computed on this machine, not what it computes.
_LOCAL_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class OptimizerLoadPlan:
    """Which saved state and options an optimizer gets. The constructor only checks them."""

    def __init__(
        self,
        optimizers: Optimizers,
        weights: list[StateEntry],
        plan: LoadPlan,
        *,
        strict: bool,
    ) -> None:
        checkpoint, optimizer = plan.checkpoint, MergedOptimizer(optimizers)
        if checkpoint.optimizer is None:
            raise ValueError(f"{checkpoint.path} has no optimizer state. Leave out the optimizer.")
        saved_kinds = (checkpoint.optimizer.kind or optimizer.kind).split("+")
        if not set(optimizer.kind.split("+")) <= set(saved_kinds):
            raise ValueError(
                f"{checkpoint.path} has the state of {checkpoint.optimizer.kind!r:.60}, not of "
                f"{optimizer.kind!r}. Use that class, or leave out the optimizer."
            )
        self._optimizer, self._checkpoint = optimizer, checkpoint
        self._saved: OptimizerState[LazyTensor] = checkpoint.optimizer
        group_of = {name: group for group in self._saved.groups for name in group["params"]}
        # Each weight, with its group in the optimizer and its name in the checkpoint.
        self._members: list[tuple[StateEntry, dict[str, Any], str]] = []
        self._options: list[tuple[dict[str, Any], dict[str, Any]]] = []
        missing = []
        param_groups = zip(
            optimizer.param_groups, local_state.named_param_groups(optimizer, weights), strict=True
        )
        for group, entries in param_groups:
            sources: dict[int, tuple[str, dict[str, Any]]] = {}
            for entry in entries:
                known = (n for n in plan.stored_names.get(entry.name, ()) if n in group_of)
                if (name := next(known, None)) is not None:
                    self._check_state(entry, name)
                    self._members.append((entry, group, name))
                    sources.setdefault(id(group_of[name]), (entry.name, group_of[name]))
                elif entry.piece.tensor.requires_grad:
                    missing.append(entry.name)
            if sources:
                self._match_options(optimizer.member_of(entries[0]), group, [*sources.values()])
        if strict:
            matched = {name for _, _, name in self._members}
            stateful = dict.fromkeys([*self._saved.elements, *self._saved.others])
            unexpected = [name for name in stateful if name not in matched]
            hint = "Give it the weights that it was saved with, or pass strict=False."
            check_names(checkpoint, "optimizer", missing, unexpected, hint)

    def _get_holder(self, entry: StateEntry) -> int | None:
        """Return the rank that gets a weight's state in full; None if each gets its shard of it."""
        if (owner := self._optimizer.owner_of(entry)) is not None:
            return owner
        is_full = not (entry.is_sharded or entry.piece.flat or is_dtensor(entry.piece.tensor))
        return rank() if is_full and is_per_parameter(self._optimizer.member_of(entry)) else None

    def _get_state(self, entry: StateEntry, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the saved state that this rank reads in full, and that which it reads in part."""
        others, elements = self._saved.others.get(name, {}), self._saved.elements.get(name, {})
        if (holder := self._get_holder(entry)) is None:
            return others, elements
        return others | elements if holder == rank() else {}, {}

    def _check_state(self, entry: StateEntry, name: str) -> None:
        others = self._saved.others.get(name, {})
        non_scalar = [key for key, value in others.items() if not is_scalar(value)]
        takes_shards = self._get_holder(entry) is None
        if non_scalar and takes_shards and (entry.is_sharded or entry.piece.flat):
            raise NotImplementedError(
                f"The saved {non_scalar[0]!r:.60} of {entry.name} belongs to the full weight, "
                "and this rank holds a shard. Make the optimizer with backendmap.optimizer(..., "
                "per_parameter=True), resume on the unsharded model, or leave out the optimizer."
            )
        if name in self._saved.elements and entry.piece._codec is not None:
            raise ValueError(
                f"{entry.name} was trained, and is quantised here. Leave out the optimizer."
            )
        if name in self._saved.elements:
            saved_dtype = self._checkpoint.weights[name].dtype
            cls = type(self._optimizer.member_of(entry))
            has_custom_load = cls.load_state_dict is not torch.optim.Optimizer.load_state_dict
            if has_custom_load and saved_dtype != entry.piece.dtype:
                raise TypeError(
                    f"{entry.name} was trained as {saved_dtype}, and {cls.__name__} may need other "
                    f"state for {entry.piece.dtype}. Cast the model, or leave out the optimizer."
                )
        if name in self._saved.elements and takes_shards:
            # Raises if the state cannot be mapped to shards.
            entry.optimizer_state_views(entry.piece.tensor, replicas=True)

    def _match_options(
        self, member: torch.optim.Optimizer, group: dict[str, Any], sources: list[tuple[str, Any]]
    ) -> None:
        options = [
            {k: v for k, v in saved.items() if k not in _LOCAL_OPTIONS} for _, saved in sources
        ]
        for (name, _), other in zip(sources, options, strict=True):
            if repr(other) != repr(options[0]):
                raise ValueError(
                    f"{sources[0][0]} and {name} are in one group of the optimizer, but were saved "
                    "in groups with different options. Make the groups as they were."
                )
        # Another format may not name the class, and ours does not say which of several a group had.
        # Two libraries have an Adafactor.
        is_known = self._saved.kind == type(member).__name__ and not is_per_parameter(member)
        for key, default in () if is_known else member.defaults.items():
            # A flag may be newer than the checkpoint.
            if not (default is None or isinstance(default, bool) or key in options[0]):
                raise ValueError(
                    f"The optimizer in {self._checkpoint.path} had no {key!r}, so it was no "
                    f"{type(member).__name__}. Use its class, or leave out the optimizer."
                )
        self._options.append((group, options[0]))

    def pairs(self) -> Iterator[tuple[StateEntry, LazyTensor]]:
        """Yield each stored tensor of per-element state, with its weight."""
        for entry, _, name in self._members:
            yield from ((entry, t) for t in self._get_state(entry, name)[1].values())

    def nested_values(self) -> Any:
        """Return the options and the remaining state, whose tensors this rank reads in full."""
        others = [self._get_state(entry, name)[0] for entry, _, name in self._members]
        return [options for _, options in self._options], others

    def _get_dtype(self, entry: StateEntry, name: str, saved: torch.dtype) -> torch.dtype:
        # As in torch, state follows a cast of the weight. A float32 master copy does not.
        return entry.piece.dtype if saved == self._checkpoint.weights[name].dtype else saved

    def apply(self) -> None:
        """Overwrite the optimizer's options and state."""
        for group, options in self._options:
            for key, value in serialization.read_lazy_tensors(options).items():
                # A tensor learning rate keeps its device. Groups may share it, so make a new one.
                if isinstance(group.get(key), torch.Tensor) and is_scalar(value):
                    group[key] = torch.full_like(group[key], float(value))
                else:
                    group[key] = value
        for entry, group, name in self._members:
            table = self._optimizer.member_of(entry).state
            existing = table.pop(entry.piece.tensor, {})
            full, elements = self._get_state(entry, name)
            state = {
                key: _to_state_device(value, key, entry, group)
                for key, value in serialization.read_lazy_tensors(full).items()
            }
            for key, value in state.items() if self._get_holder(entry) is not None else ():
                if isinstance(value, torch.Tensor) and key not in COUNTERS:
                    state[key] = value.to(self._get_dtype(entry, name, value.dtype))
            for key, stored in elements.items():
                dtype = self._get_dtype(entry, name, stored.dtype)
                is_offloaded = key in self._saved.offloaded
                state[key] = _allocate_state(entry, dtype, existing.pop(key, None), is_offloaded)
                for box, view in entry.optimizer_state_views(state[key], replicas=True).items():
                    stored.fill(box, view)
            if state:
                table[entry.piece.tensor] = state


def _allocate_state(
    entry: StateEntry, dtype: torch.dtype, existing: Any, is_offloaded: bool
) -> torch.Tensor:
    """Return a tensor for per-element state: ``existing`` if it fits, or else a new one."""
    parameter = entry.piece.tensor
    weight = storage.to_local(parameter, parameter)
    if isinstance(existing, torch.Tensor) and existing.layout == torch.strided:
        local = storage.to_local(parameter, existing)
        if (local.dtype, local.shape, local.stride()) == (dtype, weight.shape, weight.stride()):
            return existing
    if is_offloaded and not parameter.is_cpu and not is_dtensor(parameter):
        return torch.zeros_like(parameter, dtype=dtype, device="cpu", pin_memory=True)
    return torch.zeros_like(parameter, dtype=dtype)


def _to_state_device(value: Any, key: str, entry: StateEntry, group: dict[str, Any]) -> Any:
    """Return a copy of a value, on the device where torch's optimizers expect it."""
    device = get_state_device(key, entry.piece.tensor, group)
    return serialization.map_leaves(
        value, torch.Tensor, lambda tensor: tensor.to(device, copy=True)
    )
