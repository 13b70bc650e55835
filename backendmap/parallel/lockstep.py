"""Keeping the ranks of a tensor-parallel group on the same inputs and random numbers."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from torch import nn

from backendmap.layers import cuts
from backendmap.parallel import calls, hub
from backendmap.parallel.tensor.randomness import generator_of
from backendmap.runtime import exchange
from backendmap.runtime.agreement import fingerprint
from backendmap.runtime.grid import Grid
from backendmap.runtime.group import copy_from_first

_SAMPLES = 4096
# Floats may differ in their last bits, if each rank computed them on a GPU of its own.
_NEAR = 1e-2


def install(model: nn.Module, grid: Grid, *, check_inputs: bool) -> None:
    hook = Lockstep(grid, calls.positional_names(model), check_inputs)
    handle = model.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
    cuts.mark(model, grid).hooks.append(handle)


class Lockstep:
    """Collective: before each call of the model, one small exchange within the group."""

    def __init__(self, grid: Grid, names: list[str], check_inputs: bool) -> None:
        self._grid, self._names, self._check_inputs = grid, names, check_inputs

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        hub.refuse_attentions(model, kwargs)
        # Decoding is bound by latency, and its first call was checked.
        if not model.training and (not self._check_inputs or hub.continues(kwargs)):
            return
        group = self._grid.tp
        generators = {torch.default_generator: None, generator_of(group.device): None}
        states = [generator.get_state() for generator in generators]
        names = [*self._names, *[""] * len(args)]
        given = [*zip(names, args, strict=False), *sorted(kwargs.items())]
        mine = [_checksum(list(map(fingerprint, states))), *_digest(given * self._check_inputs)]
        sent = torch.tensor(mine, dtype=torch.float64, device=group.device)
        first, *others = (t.tolist() for t in exchange.from_each(sent, [4] * group.size, group))

        for position, (_, exact, moment, norm) in enumerate(others, 1):
            if exact != first[1] or abs(moment - first[2]) > _NEAR * max(norm, first[3]):
                base = self._grid.dp.rank * group.size
                raise ValueError(
                    f"Ranks {base} and {base + position} were given different inputs, but compute "
                    f"one batch together. Choose the batch by backendmap.rank() // {group.size}."
                )
        if any(other[0] != first[0] for other in others):
            for generator, state in zip(generators, states, strict=True):
                copy_from_first(state, group)
                generator.set_state(state)


def _checksum(value: object) -> float:
    return zlib.crc32(repr(value).encode())


def _digest(given: list[tuple[str, Any]]) -> tuple[float, float, float]:
    """Return a checksum of the shapes and integers, and a weighted sum and norm of the floats."""
    exact: list[object] = []
    moment = norm = 0.0
    for name, value in given:
        # A cache holds this rank's own heads.
        if value is None or "cache" in name or "past" in name:
            continue
        for tensor in [value] if isinstance(value, torch.Tensor) else calls.tensors_in(value):
            if tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
                continue
            if not tensor.is_floating_point():
                exact.append(fingerprint(tensor))
                continue
            exact.append(tuple(tensor.shape))
            flat = tensor.detach().flatten()
            some = flat[:: (len(flat) // _SAMPLES) | 1].float()
            # The large values of a mask would drown all else.
            some = some.nan_to_num(0, 0, 0).masked_fill_(some.abs() > 1e8, 0)
            weights = torch.arange(1.0, len(some) + 1, device=some.device).sin_()
            moment += float((some * weights).sum())
            norm += float(some.norm())
    return _checksum(exact), moment, norm
