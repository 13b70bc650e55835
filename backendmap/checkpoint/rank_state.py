"""The state that each rank has for itself: its RNG states, data loaders and active adapters."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from math import prod
from typing import Any

import torch
from torch import nn

from backendmap.checkpoint import loader_state, reading, serialization
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.io.reader import RESTORE, as_memoryview
from backendmap.checkpoint.state import Checkpoint
from backendmap.core import parse_limit
from backendmap.core.errors import CheckpointError
from backendmap.distributed import background, rng, state
from backendmap.distributed.consensus import all_equal, collective_check, hash_repr
from backendmap.model import traversal
from backendmap.model.adapter_state import AdapterState
from backendmap.model.topology import parallel_dims

_ACTION = "checkpoint.load()"
_HINT = "Pass the same checkpoint, model and options on every rank."


def parallel_sizes(model: nn.Module) -> dict[str, int]:
    """Return the sizes of a stage's axes. Without a single layout, each rank is a replica."""
    with suppress(NotImplementedError, ValueError):
        dims = parallel_dims(model)
        return {axis: dims.size(axis) for axis in ("dp", "cp", "tp")}
    return {"dp": state.world_size(), "cp": 1, "tp": 1}


def _compute_device(model: nn.Module) -> torch.device:
    # A lone process may use an accelerator without having started a backend.
    devices = (state.device(), *(param.device for param in model.parameters()))
    return next((each for each in devices if each.type not in ("cpu", "meta")), state.device())


def pack_rank_state(model: nn.Module, loaders: Mapping[str, Any]) -> torch.Tensor:
    """Return this rank's state as the bytes of its JSON."""
    # The loaders come first: one that has not started yet starts now, and draws its seed.
    value = {
        "loaders": {name: loader_state.get_state(name, each) for name, each in loaders.items()},
        "rng": rng.get_rng_states(_compute_device(model)),
    }
    if len(names := _adapter_names(model)) > 1:
        active = {name: each.active for name, each in traversal.named_adapter_states(model)}
        # Not in the index, where a reader refuses a field that it does not know.
        value["adapters"] = {"names": names, "active": active}
    text = json.dumps(serialization.encode(value, "state"), separators=(",", ":"))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


@contextmanager
def _unpacked(checkpoint: Checkpoint[LazyTensor], stored: LazyTensor) -> Iterator[Any]:
    """Yield a rank's state. If the body cannot use it, the checkpoint is reported as corrupt."""
    tensor = reading.read_checked(checkpoint, stored)
    data = bytes(as_memoryview(tensor))
    parse_limit.check_json(checkpoint.path, data)
    try:
        yield serialization.decode(json.loads(data), {})
    except (IndexError, KeyError, OverflowError, RuntimeError, TypeError, ValueError):
        raise CheckpointError(
            f"{checkpoint.path} is corrupt: a rank's state is not valid. {RESTORE}"
        ) from None


def _adapter_names(model: nn.Module) -> list[str]:
    return sorted({adapter.adapter_name for _, adapter in traversal.named_adapters(model)})


def read_active_adapters(
    checkpoint: Checkpoint[LazyTensor], model: nn.Module
) -> list[tuple[AdapterState, str]]:
    """Return each layer's state with the adapter that was active there when it was saved.

    A model with other adapters than the saved one is left to its user, so the list is then empty.
    """
    if len(names := _adapter_names(model)) < 2 or not checkpoint.rank_states:
        return []
    with _unpacked(checkpoint, checkpoint.rank_states[0]) as value:
        if "adapters" not in value or value["adapters"]["names"] != names:
            return []
        active, states = dict(value["adapters"]["active"]), traversal.named_adapter_states(model)
        # A layer that the saved model lacked must not go on with another adapter than the rest.
        first = next(iter(active.values()), None)
        return [(each, str(active.get(name, first))) for name, each in states if active]


class RankLoadPlan:
    """The saved state that this rank takes. The constructor runs all rank-local checks.

    On the same layout that is the rank's own. On another it is that of the first rank of the
    replica with the same index, and replicas that the checkpoint lacks start over at the first.
    """

    def __init__(
        self,
        checkpoint: Checkpoint[LazyTensor],
        model: nn.Module,
        loaders: Mapping[str, Any],
        *,
        with_rng: bool,
    ) -> None:
        if not checkpoint.rank_states:
            raise ValueError(
                f"{checkpoint.path} has no state of random generators or data loaders: it is of "
                "another format, or an older one. Load it without rng= and loader=."
            )
        self._checkpoint, self._loaders = checkpoint, loaders
        self._device, sizes = _compute_device(model), parallel_sizes(model)
        self._dp, self._saved_dp = sizes["dp"], checkpoint.parallel_sizes["dp"]
        stage_size, saved_size = prod(sizes.values()), prod(checkpoint.parallel_sizes.values())
        self._replica = state.rank() % stage_size * self._dp // stage_size
        self._first_ranks = checkpoint.rank_states[: saved_size : saved_size // self._saved_dp]
        self._current = rng.get_rng_states(self._device)
        self._saved = self._read(
            checkpoint.rank_states[state.rank()]
            if (sizes, state.world_size())
            == (checkpoint.parallel_sizes, len(checkpoint.rank_states))
            else self._first_ranks[self._replica % self._saved_dp]
        )
        for name, loader in loaders.items():
            if name not in self._saved["loaders"]:
                raise ValueError(
                    f"{checkpoint.path} has no data loader {name!r}, only {checkpoint.loaders}. "
                    "Pass the same loader= to save() and load()."
                )
            loader_state.check_state(name, loader, self._saved["loaders"][name])
            if self._dp != self._saved_dp:
                loader_state.check_resharding(name, loader, self._saved_dp, self._dp)
        self._differing: set[str] = set()
        if with_rng and self._replica >= self._saved_dp:
            first = _rng_hashes(self._saved["rng"])
            for stored in self._first_ranks:
                other = _rng_hashes(self._read(stored)["rng"])
                self._differing |= {name for name in first if other.get(name) != first[name]}

    def _read(self, stored: LazyTensor) -> dict[str, Any]:
        try:
            with _unpacked(self._checkpoint, stored) as value:
                # Only a generator can tell whether a state is one of its own.
                rng.set_rng_states(value["rng"], self._device)
                return {"loaders": dict(value["loaders"]), "rng": value["rng"]}
        finally:
            rng.set_rng_states(self._current, self._device)

    def apply_loaders(self) -> None:
        """Collective: restore the data loaders, and leave the random generators as they are."""
        try:
            with collective_check(state.world_groups(), _ACTION, _HINT):
                for name, loader in self._loaders.items():
                    loader_state.set_state(loader, self._saved["loaders"][name])
        finally:
            rng.set_rng_states(self._current, self._device)

    def apply_rng(self) -> None:
        """Collective: restore the generators. Replicas that are new get seeds of their own."""
        if self._saved_dp == 1 < self._dp:
            # One replica cannot tell whether replicas are seeded apart, but this program can.
            for name, value in _rng_hashes(self._current).items():
                if not all_equal(state.world_groups(), value) and self._replica:
                    self._differing.add(name)
        rng.set_rng_states(self._saved["rng"], self._device)
        hashes = _rng_hashes(self._saved["rng"])
        for name in self._current:
            # A run that moves to an accelerator brings no state for its generator.
            source = name if name in hashes else "cpu"
            is_new = bool({name, source} & self._differing)
            if is_new or source != name:
                seed = hash_repr((name, hashes[source], self._replica if is_new else 0))
                rng.seed_generator(name, seed, self._device)


def _rng_hashes(states: Mapping[str, Any]) -> dict[str, int]:
    return {name: hash_repr(serialization.encode(each, name)) for name, each in states.items()}


def load_rng_state(path: str | os.PathLike[str], model: nn.Module) -> None:
    """Collective: restore only the RNG states of a checkpoint, on any layout."""
    load_rank_state(path, model, {})


def load_rank_state(path: str | os.PathLike[str], model: nn.Module, loader: Any) -> None:
    """Collective: restore the RNG states and the data loaders, but no weights."""
    background.wait()
    with collective_check(state.world_groups(), _ACTION, _HINT):
        loaders = loader_state.named_loaders(loader)
        plan = RankLoadPlan(reading.open_checkpoint(path), model, loaders, with_rng=True)
    plan.apply_loaders()
    plan.apply_rng()
