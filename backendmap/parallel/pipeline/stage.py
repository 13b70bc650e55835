"""A ``PipelineStage`` of torch whose tensors may differ in number and shape by micro-batch.

torch's schedule sees one token for each stage. The stage gives it the real sends and receives in
place of the token's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class

from backendmap._compat.pipelining import skip_sends_to_self
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import explain_lost_contact, is_fake_world
from backendmap.parallel.pipeline import schedules, wire
from backendmap.parallel.pipeline.exchange import BACKWARD, FORWARD, Exchange, Step
from backendmap.parallel.pipeline.expected_specs import ExpectedSpecs, Key
from backendmap.parallel.pipeline.placeholders import PipelineError
from backendmap.parallel.pipeline.split_backward import can_split_backward
from backendmap.parallel.pipeline.stage_pass import Message


class Schedule:
    """This rank's stages under one of torch's schedules, for a number of micro-batches."""

    def __init__(
        self, model: nn.Module, dims: ParallelDims, name: str, microbatches: int, has_backward: bool
    ) -> None:
        if is_fake_world():
            raise PipelineError(
                "A stage needs the messages of its neighbours, and torch's fake process group "
                "delivers none. Inspect the model that parallelize() has returned, without a call."
            )
        self.ranks = schedules.stage_ranks(name, dims.size("pp"))
        self.dims, self.microbatches, self.has_backward = dims, microbatches, has_backward
        own = [stage for stage, rank in enumerate(self.ranks) if rank == dims.rank("pp")]
        self.model, self._stages = model, [_Stage(self, stage) for stage in own]
        self.expected = ExpectedSpecs()
        name = schedules.choose_schedule(
            name, dims.size("pp"), microbatches, has_backward=has_backward
        )
        with schedules.explain_microbatches(name, len(self.ranks), microbatches):
            self._schedule = get_schedule_class(name)(
                self._stages if len(own) > 1 else self._stages[0],
                microbatches,
                loss_fn=_sum_token if has_backward else None,
                scale_grads=False,
            )

    def run(self, step: Step, shapes: Sequence[int]) -> None:
        """Collective over the pipeline: run all micro-batches, given their `hash_shapes` if any."""
        # With one stage on a rank, the schedule itself waits for each message at once.
        self.expected.start_step(shapes if len(self._stages) > 1 else ())
        exchange = Exchange(self, step)
        tokens = torch.zeros(self.microbatches, device=self.dims.device)
        try:
            for stage in self._stages:
                stage.exchange = exchange
            with explain_lost_contact():
                self._schedule.step(
                    *[tokens] * self._stages[0].is_first, target=tokens, return_outputs=False
                )
                exchange.finish()
        finally:
            for stage in self._stages:
                del stage.exchange


def _sum_token(token: torch.Tensor, _: object, **options: Any) -> torch.Tensor:
    return token.sum()


class _StageModule(nn.Module):
    """What torch's stage calls. It has the model's parameters, for the zero-bubble schedules."""

    def __init__(self, forward: Callable[..., Any], get_parameters: Callable[[], Any]) -> None:
        super().__init__()
        vars(self).update(forward=forward, _get_parameters=get_parameters)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return iter(vars(self)["_get_parameters"]())


class _Stage(PipelineStage):
    exchange: Exchange

    def __init__(self, schedule: Schedule, index: int) -> None:
        dims = schedule.dims
        token = torch.zeros(1, device=dims.device, requires_grad=schedule.has_backward)
        super().__init__(
            _StageModule(self._forward, lambda: self.exchange.parameters),
            index,
            len(schedule.ranks),
            dims.device,
            input_args=token,
            output_args=token,
            group=dims.process_group("pp"),
        )
        skip_sends_to_self(self)
        self._microbatch = 0
        self._roots: dict[int, tuple[Any, Any]] = {}
        self._is_split: set[int] = set()

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._microbatch = fwd_chunk_id
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def _forward(self, token: torch.Tensor) -> torch.Tensor:
        exchange, step = self.exchange, self.exchange.step
        own = self.stage_index, self._microbatch
        following = self.stage_index + 1, self._microbatch
        arrived = (Message(), []) if self.is_first else exchange.take_message(own)
        if arrived is None:
            step.fail(None)
        message, specs = arrived or (Message(), [])
        exchange.received_specs[own] = specs
        if self.is_first:
            token = token.detach().requires_grad_(self.has_backward)
        sent, root, entry = None, token, None
        try:
            if not step.has_failed:
                tensors = list(map(wire.unpack, specs, message.tensors))
                if self.has_backward and any(spec.requires_grad for spec in specs):
                    tensors = _Receive.apply(token, exchange, own, tensors)
                    entry = next(each.grad_fn for each in tensors if each.requires_grad)
                message = replace(message, tensors=tensors)
                sent, root = step.forward(
                    *own,
                    message,
                    lambda *sent: _Send.apply(token.detach(), exchange, following, *sent),
                )
        except Exception as error:
            step.fail(error)
        if not self.is_last:
            exchange.send_activations(following, sent)
        output = _Start.apply(token, root)
        if self.has_backward and step.may_split_backward:
            self._roots[self._microbatch] = root.grad_fn, entry
        return output

    def backward_one_chunk(
        self,
        bwd_chunk_id: int,
        loss: Any = None,
        full_backward: bool = True,
        last_backward: bool = False,
    ) -> None:
        if not self.has_backward:
            return
        step, nodes = self.exchange.step, self._roots.pop(bwd_chunk_id, None)
        self.exchange.check_gradients((self.stage_index + 1, bwd_chunk_id))
        if step.has_failed:
            return
        is_split = not full_backward and nodes is not None and can_split_backward(*nodes)
        try:
            super().backward_one_chunk(bwd_chunk_id, loss, not is_split, last_backward)
        except Exception as error:
            step.fail(_original(error))
        if is_split:
            self._is_split.add(bwd_chunk_id)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        is_due = bwd_chunk_id in self._is_split and not self.exchange.step.has_failed
        self._is_split.discard(bwd_chunk_id)
        try:
            if is_due:
                super().backward_weight_one_chunk(bwd_chunk_id, last_backward)
        except Exception as error:
            self.exchange.step.fail(_original(error))

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_last:
            return []
        key = self.stage_index + 1, fwd_chunk_id
        return self.exchange.ops(dist.isend, key, FORWARD, self.exchange.unsent.pop(key))

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_first:
            return []
        super().get_fwd_recv_ops(fwd_chunk_id)  # It may allocate the token, which is never read.
        key = self.stage_index, fwd_chunk_id
        return self.exchange.ops(dist.irecv, key, FORWARD, self.exchange.receive_activations(key))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_first or not self.has_backward:
            return []
        key = self.stage_index, bwd_chunk_id
        return self.exchange.ops(dist.isend, key, BACKWARD, self.exchange.send_gradients(key))

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_last or not self.has_backward:
            return []
        super().get_bwd_recv_ops(bwd_chunk_id)
        key = self.stage_index + 1, bwd_chunk_id
        return self.exchange.ops(dist.irecv, key, BACKWARD, self.exchange.receive_gradients(key))

    # Two stages on one rank leave their gradients in the exchange.

    def get_local_bwd_output(self, mb_index: int) -> tuple[torch.Tensor]:
        return (torch.zeros(1, device=self.device),)

    def set_local_bwd_input(self, *args: Any, **kwargs: Any) -> None:
        if self.has_backward:
            super().set_local_bwd_input(*args, **kwargs)


def _original(error: Exception) -> Exception:
    """Return the error of a backward pass, without torch's report on the tokens around it."""
    cause = error.__cause__
    is_report = "Failed to run stage backward" in str(error)
    return cause if is_report and isinstance(cause, Exception) else error


class _Receive(torch.autograd.Function):
    """Where the received tensors enter the stage's graph."""

    @staticmethod
    def forward(ctx: Any, token: torch.Tensor, exchange: Exchange, key: Key, tensors: Any) -> Any:
        ctx.exchange, ctx.key, ctx.device = exchange, key, token.device
        ctx.set_materialize_grads(False)
        pairs = zip(exchange.received_specs[key], tensors, strict=True)
        ctx.mark_non_differentiable(*(each for spec, each in pairs if not spec.requires_grad))
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        ctx.exchange.store_gradients(ctx.key, gradients)
        return torch.zeros(1, device=ctx.device), None, None, None


class _Send(torch.autograd.Function):
    """Where the sent tensors leave the model's call. Its result's gradient is the loss scale."""

    @staticmethod
    def forward(
        ctx: Any, token: torch.Tensor, exchange: Exchange, key: Key, is_scaled: bool, *sent: Any
    ) -> torch.Tensor:
        ctx.exchange, ctx.key, ctx.is_scaled = exchange, key, is_scaled
        return token.new_zeros(())

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        gradients = ctx.exchange.load_gradients(ctx.key)
        if ctx.is_scaled:
            gradients = [None if each is None else each * scale for each in gradients]
        return None, None, None, None, *gradients


class _Start(torch.autograd.Function):
    """Returns the stage's token. Whatever gradient that gets, the stage's own root gets 1."""

    @staticmethod
    def forward(ctx: Any, token: torch.Tensor, root: torch.Tensor) -> torch.Tensor:
        ctx.root = root.shape, root.dtype, root.device
        return torch.zeros_like(token)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        shape, dtype, device = ctx.root
        return torch.zeros_like(gradient), torch.ones(shape, dtype=dtype, device=device)
