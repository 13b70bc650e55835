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
from backendmap.distributed import exec_order, rng
from backendmap.distributed.consensus import CollectiveCall, compare_calls, hash_repr
from backendmap.distributed.device_mesh import control_group
from backendmap.distributed.late_checks import Judge, LateChecks
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import is_fake_world
from backendmap.model import expert_shards, module_state, sharded_param, signature, traversal
from backendmap.model.ddp_guard import TRAINERS_HINT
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
    """Collective: compares a replica's ranks in one small message before each outermost call.

    That message passes between the hosts. Values on an accelerator are compared there, and the
    verdict is read as the call ends, while the device has the whole forward pass to work on.
    """

    def __init__(self, model: nn.Module, dims: ParallelDims, check_inputs: bool) -> None:
        self._model, self._check_inputs = model, check_inputs
        self._dims, self._group = dims, dims.group("cp", "tp")
        self._integrations = get_integrations()
        self._running: str | None = None
        self._generating = False
        self._control = control_group(self._group, dims.ranks("cp", "tp"))
        self._new_weights, self._training_calls = True, 0
        self._late, self._waits_at_end = LateChecks(), False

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
        self._running, self._waits_at_end = name, False
        user_optimizers.finish_step()
        if not (module.training or self._check_inputs):
            return
        given = [*signature.name_positional_args(module, args), *sorted(kwargs.items())]
        is_decoding = any(each.has_kv_cache(dict(given)) for each in self._integrations)
        if module.training:
            self._training_calls += 1
        elif is_decoding:
            return  # Decoding is bound by latency, and its first call was checked.
        # Now and then, as an optimizer or a hook may have made replicated weights drift apart.
        self._check_ranks(given, weights=module.training and self._training_calls.bit_count() == 1)
        if self._late and self._check_inputs:
            # The verdict on a decoded token is left to a later call.
            is_decoding |= not is_library_model(module) and digests.continues_cache(given)
            self._waits_at_end = not is_decoding or (module.training and torch.is_grad_enabled())

    def after(self, name: str, *_: object) -> None:
        """The forward hook, which ends the outermost call."""
        if name == self._running:
            self._running = None
            if self._waits_at_end:
                self._end()

    @dynamo_disable
    def _end(self) -> None:
        self._waits_at_end = False
        if (error := self._late.find_error(wait=True)) is not None:
            exec_order.fail_pass(error)

    def after_load(self, *_: object) -> None:
        """The ``load_state_dict`` hook, which makes the next check compare the weights too."""
        self._new_weights = True

    def generate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Collective: check the ranks once, then run ``generate`` without a check at each step."""
        if self._generating:
            return original(*args, **kwargs)
        # At once, because ranks with different prompts would stop at different steps.
        self._check_ranks([*(("", value) for value in args), *sorted(kwargs.items())], wait=True)
        self._generating = True
        try:
            return original(*args, **kwargs)
        finally:
            self._generating = False

    def _check_ranks(
        self, given: list[tuple[str, Any]], *, weights: bool = False, wait: bool = False
    ) -> None:
        group = self._group
        self._new_weights |= weights and group.device.type == "cpu"
        inputs, on_device = digests.split_digest(given if self._check_inputs else [], group.device)
        message = [rng.rng_checksum(group.device), self._new_weights, weights, *inputs]
        earlier = self._late.find_error(wait=False)
        try:
            is_same = compare_calls([self._control], _CALL, "", earlier, detail=hash_repr(message))
        except ValueError:
            self._late.clear()  # Here the same verdict may not have arrived yet.
            raise
        rows = [message] if is_same else digests.all_gather_values(message, self._control)
        seeds, is_new, is_due = ({row[column] for row in rows} for column in range(3))
        _raise_if(self._judge_inputs([row[3:] for row in rows]))
        self._compare_on_device(on_device, self._judge_inputs)
        if any(is_new) or wait:
            # The first call is where most mistakes show, and they may mismatch a collective.
            _raise_if(self._late.find_error(wait=True))
        if any(is_new):
            self._check_weights()
        elif any(is_due):
            _, digest = digests.split_digest([("", self._sample_weights()[0])], group.device)
            self._compare_on_device(digest, self._judge_weights)
        if len(seeds) > 1:
            # Between the hosts, which hold the state of an accelerator's generator too.
            rng.broadcast_rng_state(self._control, group.device)

    def _sample_weights(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        sharded_param.mark_tp_shards(traversal.parameter_refs(self._model))
        return digests.sample_weights(self._model, sharded=self._dims.size("cp") == 1)

    def _check_weights(self) -> None:
        replicated, shards = self._sample_weights()
        checksum = digests.shards_checksum(shards)
        digest = digests.input_digest([("", replicated)])
        rows = digests.all_gather_values([checksum, *digest], self._control)
        _raise_if(self._judge_weights([row[1:] for row in rows]))
        if self._dims.size("dp") == 1:  # Otherwise the experts' copies are in other replicas too.
            _raise_if(expert_shards.compare_copies(self._model))
        self._new_weights = False
        if checksum and all(row[0] == checksum for row in rows) and not is_fake_world():
            warnings.warn(
                f"Every rank's shard of the weights is the same. {_INIT_HINT}", stacklevel=1
            )

    def _judge_inputs(self, rows: list[list[float]]) -> ValueError | None:
        if differing := self._find_differing_ranks(rows):
            return ValueError(
                f"{differing} were given different inputs, but compute one batch together. "
                'Choose the batch by parallel_dims(model).rank("dp"). If an input holds a '
                f"rank's own heads, pass check_inputs=False. In a trainer: {TRAINERS_HINT}"
            )
        return None

    def _judge_weights(self, rows: list[list[float]]) -> ValueError | None:
        if differing := self._find_differing_ranks(rows):
            self._new_weights = True  # Each call raises until they are mended.
            return ValueError(f"{differing} differ in replicated weights. {_INIT_HINT}")
        return None

    def _compare_on_device(self, digest: torch.Tensor | None, judge: Judge) -> None:
        """Collective: give each rank all digests, so that each comes to the verdict alone."""
        if digest is not None:
            self._late.add(digests.all_gather_rows(digest, self._group), judge)

    def _find_differing_ranks(self, rows: list[list[float]]) -> str | None:
        ranks = self._dims.ranks("cp", "tp")
        others = (
            index
            for index, row in enumerate(rows)
            if index and not digests.digests_match(rows[0], row)
        )
        return next((f"Ranks {ranks[0]} and {ranks[index]}" for index in others), None)


def _raise_if(error: Exception | None) -> None:
    if error is not None:
        raise error
