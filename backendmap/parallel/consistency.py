"""Keeping the ranks of a replica on the same inputs, weights and RNG state."""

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
from backendmap.distributed.consensus import CollectiveCall, compare_calls, hash_repr
from backendmap.distributed.device_mesh import control_group
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import module_state, sharded_param, signature, traversal
from backendmap.model.integration import get_integrations, is_library_model
from backendmap.optim import user_optimizers
from backendmap.parallel import digests

_INIT_HINT = (
    "Set weights before parallelize(), or with load_full_state_dict() or write(), and change them "
    "alike on all ranks."
)
_CALL = CollectiveCall("a parallelized model")


def install_replica_check(model: nn.Module, dims: ParallelDims, *, check_inputs: bool) -> None:
    """Hook a `ReplicaCheck` into the model, and into each transformers model inside it."""
    check = ReplicaCheck(model, dims, check_inputs)
    for name, module in traversal.named_modules(model):
        if name and not is_library_model(module):
            continue
        before = partial(check.before, name)
        module_state.track(
            module,
            module.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
            module.register_forward_hook(partial(check.after, name), always_call=True),
            module.register_load_state_dict_post_hook(check.after_load),
        )
        if generate := signature.get_method(module, "generate"):
            checked = update_wrapper(partial(check.generate, generate), generate)
            module_state.patch_attr(module, "generate", checked)


class ReplicaCheck:
    """Collective: compares a replica's ranks in one small message before each outermost call."""

    def __init__(self, model: nn.Module, dims: ParallelDims, check_inputs: bool) -> None:
        self._model, self._check_inputs = model, check_inputs
        self._dims, self._group = dims, dims.group("cp", "tp")
        self._integrations = get_integrations()
        self._running: str | None = None
        self._generating = False
        self._control = control_group(self._group, dims.ranks("cp", "tp"))
        self._new_weights, self._training_calls = True, 0

    def before(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Collective: the forward pre-hook. Checks the ranks unless an outer call has done so."""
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
        user_optimizers.finish_step()
        if module.training:
            # Now and then, as an optimizer or a hook may have made replicated weights drift apart.
            self._training_calls += 1
            self._new_weights |= self._training_calls.bit_count() == 1
        # Decoding is bound by latency, and its first call was checked.
        is_decoding = (each.has_kv_cache(kwargs) for each in self._integrations)
        if module.training or (self._check_inputs and not any(is_decoding)):
            self._check_ranks(signature.name_positional_args(module, args), kwargs)

    def after(self, name: str, *_: object) -> None:
        """The forward hook, which ends the outermost call."""
        if name == self._running:
            self._running = None

    def after_load(self, *_: object) -> None:
        """The ``load_state_dict`` hook, which makes the next check compare the weights too."""
        self._new_weights = True

    def generate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Collective: check the ranks once, then run ``generate`` without a check at each step."""
        if self._generating:
            return original(*args, **kwargs)
        self._check_ranks([("", value) for value in args], kwargs)
        self._generating = True
        try:
            return original(*args, **kwargs)
        finally:
            self._generating = False

    def _check_ranks(self, args: list[tuple[str, Any]], kwargs: dict[str, Any]) -> None:
        group = self._group
        inputs = digests.input_digest(
            [*args, *sorted(kwargs.items())] if self._check_inputs else []
        )
        message = [rng.rng_checksum(group.device), self._new_weights, *inputs]
        is_same = compare_calls([self._control], _CALL, "", detail=hash_repr(message))
        rows = [message] if is_same else self._all_gather(message)
        if differing := self._find_differing_ranks([row[2:] for row in rows]):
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
        sharded_param.mark_tp_shards(traversal.parameter_refs(self._model))
        replicated, sharded = digests.weight_digest(self._model, sharded=self._dims.size("cp") == 1)
        rows = self._all_gather([sharded, *replicated])
        if differing := self._find_differing_ranks([row[1:] for row in rows]):
            raise ValueError(f"{differing} differ in replicated weights. {_INIT_HINT}")
        self._new_weights = False
        if sharded and all(row[0] == sharded for row in rows):
            warnings.warn(
                f"Every rank's shard of the weights is the same. {_INIT_HINT}", stacklevel=1
            )

    def _all_gather(self, values: list[float]) -> list[list[float]]:
        group = self._group
        sent = torch.tensor(values, dtype=torch.float64, device=group.device)
        return [
            row.tolist()
            for row in collectives.all_gather_uneven(sent, [len(values)] * group.size, group)
        ]

    def _find_differing_ranks(self, rows: list[list[float]]) -> str | None:
        ranks = self._dims.ranks("cp", "tp")
        others = (
            index
            for index, row in enumerate(rows)
            if index and not digests.digests_match(rows[0], row)
        )
        return next((f"Ranks {ranks[0]} and {ranks[index]}" for index in others), None)
