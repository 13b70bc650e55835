"""Giving an optimizer its saved state, without a step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from backendmap.checkpoint import local_state, serialization
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.load_planner import LoadPlan, check_names
from backendmap.checkpoint.local_state import StateEntry
from backendmap.checkpoint.save_planner import is_counter
from backendmap.checkpoint.state import OptimizerState
from backendmap.model import storage

# These say how a step is computed on this machine, and not what it computes.
_LOCAL_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_ON_THE_CPU = ("step", "mu_product")


class OptimizerLoadPlan:
    """Making one checks that the state suits the optimizer, and changes nothing."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        weights: list[StateEntry],
        matching: LoadPlan,
        *,
        strict: bool,
    ) -> None:
        contents, kind = matching.contents, type(optimizer).__name__
        if contents.optimizer is None:
            raise ValueError(f"{contents.path} has no optimizer state. Leave out the optimizer.")
        if contents.optimizer.kind not in (None, kind):
            raise ValueError(
                f"{contents.path} has the state of {contents.optimizer.kind!r:.60}, not of "
                f"{kind!r}. Use that class, or leave out the optimizer."
            )
        self._optimizer, self._contents = optimizer, contents
        self._saved: OptimizerState[LazyTensor] = contents.optimizer
        group_of = {name: group for group in self._saved.groups for name in group["params"]}
        # Each weight, with its group in the optimizer and its name in the checkpoint.
        self._members: list[tuple[StateEntry, dict[str, Any], str]] = []
        self._options: list[tuple[dict[str, Any], dict[str, Any]]] = []
        absent = []
        live = zip(
            optimizer.param_groups, local_state.named_param_groups(optimizer, weights), strict=True
        )
        for group, held in live:
            sources: dict[int, tuple[str, dict[str, Any]]] = {}
            for holding in held:
                known = (n for n in matching.stored_as.get(holding.name, ()) if n in group_of)
                if (name := next(known, None)) is not None:
                    self._check_state(holding, name)
                    self._members.append((holding, group, name))
                    sources.setdefault(id(group_of[name]), (holding.name, group_of[name]))
                elif holding.piece.tensor.requires_grad:
                    absent.append(holding.name)
            self._take_options(group, list(sources.values()))
        if strict:
            taken = {name for _, _, name in self._members}
            stateful = dict.fromkeys([*self._saved.elements, *self._saved.others])
            unknown = [name for name in stateful if name not in taken]
            hint = "Give it the weights that it was saved with, or pass strict=False."
            check_names(contents, "optimizer", absent, unknown, hint)

    def _check_state(self, holding: StateEntry, name: str) -> None:
        others = self._saved.others.get(name, {})
        odd = [key for key, value in others.items() if not is_counter(value)]
        if odd and (holding.is_split or holding.piece.flat):
            raise NotImplementedError(
                f"The saved {odd[0]!r:.60} of {holding.name} is of the whole weight, of which "
                "this rank holds a part. Resume on the plain model, or leave out the optimizer."
            )
        if name in self._saved.elements and holding.piece._codec is not None:
            raise ValueError(
                f"{holding.name} was trained, and is quantised here. Leave out the optimizer."
            )
        if name in self._saved.elements:
            before, cls = self._contents.weights[name].dtype, type(self._optimizer)
            has_own_rules = cls.load_state_dict is not torch.optim.Optimizer.load_state_dict
            if has_own_rules and before != holding.piece.dtype:
                raise TypeError(
                    f"{holding.name} was trained as {before}, and {cls.__name__} may need other "
                    f"state for {holding.piece.dtype}. Cast the model, or leave out the optimizer."
                )
            holding.views_of(holding.piece.tensor, copies=True)  # Raises if it has no place.

    def _take_options(self, group: dict[str, Any], sources: list[tuple[str, Any]]) -> None:
        options = [
            {k: v for k, v in saved.items() if k not in _LOCAL_OPTIONS} for _, saved in sources
        ]
        for (name, _), other in zip(sources, options, strict=True):
            if repr(other) != repr(options[0]):
                raise ValueError(
                    f"{sources[0][0]} and {name} are in one group of the optimizer, but were saved "
                    "in groups with different options. Make the groups as they were."
                )
        # Another format may not name the class. A flag may be newer than the checkpoint.
        for key, default in self._optimizer.defaults.items() if options else ():
            is_flag = default is None or isinstance(default, bool)
            if self._saved.kind is None and not is_flag and key not in options[0]:
                raise ValueError(
                    f"The optimizer in {self._contents.path} had no {key!r}, so it was no "
                    f"{type(self._optimizer).__name__}. Use its class, or leave out the optimizer."
                )
        self._options += [(group, first) for first in options[:1]]

    def pairs(self) -> Iterator[tuple[StateEntry, LazyTensor]]:
        for holding, _, name in self._members:
            yield from ((holding, t) for t in self._saved.elements.get(name, {}).values())

    def plain_values(self) -> Any:
        others = [self._saved.others.get(name) for _, _, name in self._members]
        return [options for _, options in self._options], others

    def apply(self) -> None:
        for group, options in self._options:
            for key, value in serialization.read_lazy_tensors(options).items():
                # A rate that is a tensor keeps its device. Groups may share it, so make another.
                if isinstance(group.get(key), torch.Tensor) and is_counter(value):
                    group[key] = torch.full_like(group[key], float(value))
                else:
                    group[key] = value
        for holding, group, name in self._members:
            earlier = self._optimizer.state.pop(holding.piece.tensor, {})
            state = {
                key: _placed(value, key, holding, group)
                for key, value in serialization.read_lazy_tensors(
                    self._saved.others.get(name, {})
                ).items()
            }
            for key, stored in self._saved.elements.get(name, {}).items():
                # As in torch, it follows a cast of the weight. A float32 master copy does not.
                follows = stored.dtype == self._contents.weights[name].dtype
                dtype = holding.piece.dtype if follows else stored.dtype
                is_offloaded = key in self._saved.offloaded
                state[key] = _room(holding, dtype, earlier.pop(key, None), is_offloaded)
                for box, view in holding.views_of(state[key], copies=True).items():
                    stored.fill(box, view)
            if state:
                self._optimizer.state[holding.piece.tensor] = state


def _room(
    holding: StateEntry, dtype: torch.dtype, earlier: Any, is_offloaded: bool
) -> torch.Tensor:
    parameter = holding.piece.tensor
    weight = storage.to_local(parameter, parameter)
    if isinstance(earlier, torch.Tensor) and earlier.layout == torch.strided:
        own = storage.to_local(parameter, earlier)
        if (own.dtype, own.shape, own.stride()) == (dtype, weight.shape, weight.stride()):
            return earlier
    if is_offloaded and parameter.is_cuda and weight is parameter:
        return torch.zeros_like(parameter, dtype=dtype, device="cpu", pin_memory=True)
    return torch.zeros_like(parameter, dtype=dtype)


def _placed(value: Any, key: str, holding: StateEntry, group: dict[str, Any]) -> Any:
    """Return a copy of a value, on the device where torch's optimizers expect it."""
    stays = key in _ON_THE_CPU and not (group.get("fused") or group.get("capturable"))
    device = "cpu" if stays else holding.piece.tensor.device
    return serialization.map_leaves(
        value, torch.Tensor, lambda tensor: tensor.to(device, copy=True)
    )
