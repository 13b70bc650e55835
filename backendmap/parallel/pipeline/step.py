"""One step of a pipeline on one rank: the passes of its stages, and what follows an error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from backendmap.distributed import exec_order, rng, state
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import explain_lost_contact, is_lost_contact
from backendmap.parallel.pipeline.placeholders import PipelineError
from backendmap.parallel.pipeline.stage_pass import EndOfStage, Message, StagedModel, StagePass

# How long a rank that has raised waits for its tp and cp ranks to do the same.
_GRACE = timedelta(seconds=10)
_ELSEWHERE = "Another stage of the pipeline has raised."


class PipelineStep:
    """Runs each micro-batch's function on this rank's stages.

    After an error the schedule goes on with empty messages, so that all ranks can raise it at once.

    Args:
        functions: each calls the model once, and returns the loss. On all but the last stage, that
            call does not return.
        seed: the same on all stages, whose code must draw the same random numbers.
        is_scaled: whether the model's call scales its gradients, as in float16.

    Attributes:
        results: what the functions have returned, if this rank has the last stage.
        error: what this rank has raised.
    """

    def __init__(
        self,
        model: StagedModel,
        dims: ParallelDims,
        functions: Sequence[Callable[[], Any]],
        seed: int,
        *,
        is_scaled: bool,
        may_split_backward: bool,
    ) -> None:
        self._model, self._dims, self._functions, self._seed = model, dims, functions, seed
        self._is_scaled, self.may_split_backward = is_scaled, may_split_backward
        self.results: list[Any] = []
        self.error: Exception | None = None
        self.has_failed = False
        self._pass: StagePass | None = None
        self._send: Callable[..., torch.Tensor] = torch.zeros
        self._root: torch.Tensor | None = None
        self._calls, self.is_in_call = 0, False

    def forward(
        self, stage: int, microbatch: int, received: Message, send: Callable[..., torch.Tensor]
    ) -> tuple[Message | None, torch.Tensor]:
        """Run one stage on one micro-batch. See `exchange.Step`."""
        stage_pass = self._pass = StagePass(self._model, stage, received)
        self._send, self._calls = send, 0
        result: Any = None
        try:
            with (
                rng.seeded_generators(self._dims.device, self._seed, microbatch),
                stage_pass.running(),
                suppress(EndOfStage),
            ):
                result = self._functions[microbatch]()
            if stage_pass.sent is not None and self._root is not None:
                return stage_pass.sent, self._root
            if not self._calls:
                raise PipelineError("A pipelined model must be called as a whole, as model(...).")
            stage_pass.check_has_values(result, "The loss")
        finally:
            self._pass = self._root = None
        if not torch.is_grad_enabled():
            self.results.append(result)
            return None, torch.zeros((), device=self._dims.device)
        self.results.append(result.detach())
        return None, result

    def call_model(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Make the model's outermost call, with its hooks. Before the last stage, do not return."""
        assert self._pass is not None
        self._calls += 1
        if self._calls > 1:
            raise PipelineError(
                "A pipelined model can be called only once for each micro-batch. Concatenate the "
                "inputs of the calls, or make the others beforehand, under torch.no_grad()."
            )
        self.is_in_call = True
        try:
            with self._pass.showing_placeholders(False):
                output = call(*args, **kwargs)
        finally:
            self.is_in_call = False
        if self._pass.sent is not None:
            self._root = output
            raise EndOfStage
        return output

    def run_forward(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the model's ``forward``. Before the last stage, the result stands for the message."""
        assert self._pass is not None
        output = self._pass.forward(forward, args, kwargs)
        if (sent := self._pass.sent) is None:
            return output
        # Between the stages a gradient is not scaled, and float16 would lose it.
        sent.tensors = [
            (each.float() if self._is_scaled and each.dtype == torch.float16 else each).to(
                self._dims.device
            )
            for each in sent.tensors
        ]
        return self._send(self._is_scaled, *sent.tensors)

    def fail(self, error: Exception | None) -> None:
        """Note an error; None for another stage's. Raise it if the step cannot go on."""
        if self.has_failed:
            return
        self.has_failed, is_shared = True, exec_order.is_shared_error(error)
        if error is not None and _ELSEWHERE not in str(error):
            self.error = error
            with explain_lost_contact():
                if is_lost_contact(error) or not (is_shared or self._have_peers_failed()):
                    raise error
        if self._dims.size("dp") > 1 and not is_shared:
            group = self._dims._stage_control_group()
            exec_order.share_error(group, error or RuntimeError(_ELSEWHERE))

    def finish(self) -> None:
        """Collective: meet a replica that has failed after this one's last pass."""
        if self._dims.size("dp") > 1 and not self.has_failed:
            self.has_failed = exec_order.share_error(self._dims._stage_control_group(), None)

    def _have_peers_failed(self) -> bool:
        """Whether the ranks that compute with this one have raised too, and so wait for nothing."""
        if self._dims.size("cp", "tp") == 1:
            return True
        store = state.shared_store()
        keys = [f"pipeline/failed/{self._seed}/{rank}" for rank in self._dims.ranks("cp", "tp")]
        store.set(keys[self._dims.rank("cp", "tp")], "")
        try:
            store.wait(keys, _GRACE)
        except RuntimeError:
            return False
        return True
