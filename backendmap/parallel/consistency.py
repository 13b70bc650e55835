"""Keeping the ranks of a replica on the same inputs, weights and random numbers."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from backendmap.core import fqn
from backendmap.core.pretrained import is_transformers_model
from backendmap.distributed import collectives, rng, state
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import cuts, traversal
from backendmap.parallel import digests, hub, signature

_FILL = (
    "Initializers and load_state_dict() see one rank's part as if it were all. Set weights before "
    "parallelize(), or with load_full_state_dict() or write()."
)


def install_replica_check(model: nn.Module, grid: ParallelDims, *, check_inputs: bool) -> None:
    """Watch the calls of the model, and of each model of transformers inside it."""
    step = ReplicaCheck(model, grid, check_inputs)
    for name, module in traversal.named_modules(model):
        if name and not is_transformers_model(module):
            continue
        before = partial(step.before, name)
        cuts.mark(module, grid).hooks += [
            module.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
            module.register_forward_hook(partial(step.after, name), always_call=True),
            module.register_load_state_dict_post_hook(step.loaded),
        ]
        if generate := signature.get_method(module, "generate"):
            watched = update_wrapper(partial(step.generate, generate), generate)
            cuts.override(module, grid, "generate", watched)


class ReplicaCheck:
    """Collective: before each outermost call, one small exchange within the group."""

    def __init__(self, model: nn.Module, grid: ParallelDims, check_inputs: bool) -> None:
        self._model, self._grid, self._check_inputs = model, grid, check_inputs
        self._running: str | None = None
        self._generating = False
        self._new_weights = True

    def before(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        hub.refuse_output_attentions(module, kwargs)
        outer = self._running
        # By name and not by depth, which a KeyboardInterrupt would leave too high for good.
        is_inner = outer is not None and name != outer and fqn.is_within(name, outer)
        if not (is_inner or self._generating):
            self._begin(name, module, args, kwargs)

    @signature.dynamo_disable
    def _begin(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._running = name
        # Decoding is bound by latency, and its first call was checked.
        if module.training or (self._check_inputs and not hub.has_kv_cache(kwargs)):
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
        group = self._grid.replica
        inputs = digests.input_digest(
            [*args, *sorted(kwargs.items())] if self._check_inputs else []
        )
        rows = self._from_each([rng.rng_checksum(group.device), self._new_weights, *inputs])
        if differing := self._differing([row[2:] for row in rows]):
            raise ValueError(
                f"{differing} were given different inputs, but compute one batch together. "
                f"Choose the batch by backendmap.rank() // {group.size}. If an input holds a "
                "rank's own heads, pass check_inputs=False."
            )
        if any(row[1] for row in rows):
            self._check_weights()
        if len({row[0] for row in rows}) > 1:
            rng.broadcast_rng_state(group)

    def _check_weights(self) -> None:
        whole, split = digests.weight_digest(self._model, sharded=self._grid.cp is None)
        rows = self._from_each([split, *whole])
        if differing := self._differing([row[1:] for row in rows]):
            raise ValueError(f"{differing} differ in weights that each holds whole. {_FILL}")
        self._new_weights = False
        if split and all(row[0] == split for row in rows):
            warnings.warn(f"Every rank's part of the weights is the same. {_FILL}", stacklevel=1)

    def _from_each(self, mine: list[float]) -> list[list[float]]:
        group = self._grid.replica
        sent = torch.tensor(mine, dtype=torch.float64, device=group.device)
        return [
            row.tolist()
            for row in collectives.all_gather_uneven(sent, [len(mine)] * group.size, group)
        ]

    def _differing(self, rows: list[list[float]]) -> str | None:
        base = state.rank() - self._grid.replica.rank
        others = (
            at for at, row in enumerate(rows) if at and not digests.digests_match(rows[0], row)
        )
        return next((f"Ranks {base} and {base + at}" for at in others), None)
