"""Keeping the ranks of a replica on the same inputs, weights and random numbers."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from backendmap._compat.compile import dynamo_disable
from backendmap.core import fqn
from backendmap.distributed import collectives, rng
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import module_state, signature, traversal
from backendmap.model.integration import get_integrations, is_library_model
from backendmap.parallel import digests

_FILL = (
    "Initializers and load_state_dict() see one rank's part as if it were all. Set weights before "
    "parallelize(), or with load_full_state_dict() or write()."
)


def install_replica_check(model: nn.Module, dims: ParallelDims, *, check_inputs: bool) -> None:
    """Watch the calls of the model, and of each model of transformers inside it."""
    step = ReplicaCheck(model, dims, check_inputs)
    for name, module in traversal.named_modules(model):
        if name and not is_library_model(module):
            continue
        before = partial(step.before, name)
        module_state.track(
            module,
            module.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
            module.register_forward_hook(partial(step.after, name), always_call=True),
            module.register_load_state_dict_post_hook(step.loaded),
        )
        if generate := signature.get_method(module, "generate"):
            watched = update_wrapper(partial(step.generate, generate), generate)
            module_state.patch_attr(module, "generate", watched)


class ReplicaCheck:
    """Collective: before each outermost call, one small exchange within the group."""

    def __init__(self, model: nn.Module, dims: ParallelDims, check_inputs: bool) -> None:
        self._model, self._check_inputs = model, check_inputs
        self._dims, self._group = dims, dims.group("cp", "tp")
        self._integrations = get_integrations()
        self._running: str | None = None
        self._generating = False
        self._new_weights = True

    def before(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        for integration in self._integrations:
            integration.check_call(module, kwargs)
        outer = self._running
        # By name and not by depth, which a KeyboardInterrupt would leave too high for good.
        is_inner = outer is not None and name != outer and fqn.is_within(name, outer)
        if not (is_inner or self._generating):
            self._begin(name, module, args, kwargs)

    @dynamo_disable
    def _begin(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._running = name
        # Decoding is bound by latency, and its first call was checked.
        is_decoding = (each.has_kv_cache(kwargs) for each in self._integrations)
        if module.training or (self._check_inputs and not any(is_decoding)):
            self._meet(signature.name_positional_args(module, args), kwargs)

    def after(self, name: str, *_: object) -> None:
        if name == self._running:
            self._running = None

    def loaded(self, *_: object) -> None:
        self._new_weights = True

    def generate(self, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._generating:
            return plain(*args, **kwargs)
        self._meet([("", value) for value in args], kwargs)
        self._generating = True
        try:
            return plain(*args, **kwargs)
        finally:
            self._generating = False

    def _meet(self, args: list[tuple[str, Any]], kwargs: dict[str, Any]) -> None:
        group = self._group
        inputs = digests.input_digest(
            [*args, *sorted(kwargs.items())] if self._check_inputs else []
        )
        rows = self._from_each([rng.rng_checksum(group.device), self._new_weights, *inputs])
        if differing := self._differing([row[2:] for row in rows]):
            raise ValueError(
                f"{differing} were given different inputs, but compute one batch together. "
                'Choose the batch by parallel_dims(model).rank("dp"). If an input holds a '
                "rank's own heads, pass check_inputs=False."
            )
        if any(row[1] for row in rows):
            self._check_weights()
        if len({row[0] for row in rows}) > 1:
            rng.broadcast_rng_state(group)

    def _check_weights(self) -> None:
        whole, split = digests.weight_digest(self._model, sharded=self._dims.size("cp") == 1)
        rows = self._from_each([split, *whole])
        if differing := self._differing([row[1:] for row in rows]):
            raise ValueError(f"{differing} differ in weights that each holds whole. {_FILL}")
        self._new_weights = False
        if split and all(row[0] == split for row in rows):
            warnings.warn(f"Every rank's part of the weights is the same. {_FILL}", stacklevel=1)

    def _from_each(self, mine: list[float]) -> list[list[float]]:
        group = self._group
        sent = torch.tensor(mine, dtype=torch.float64, device=group.device)
        return [
            row.tolist()
            for row in collectives.all_gather_uneven(sent, [len(mine)] * group.size, group)
        ]

    def _differing(self, rows: list[list[float]]) -> str | None:
        ranks = self._dims.ranks("cp", "tp")
        others = (
            at for at, row in enumerate(rows) if at and not digests.digests_match(rows[0], row)
        )
        return next((f"Ranks {ranks[0]} and {ranks[at]}" for at in others), None)
