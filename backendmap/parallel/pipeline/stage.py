"""A ``PipelineStage`` of torch whose tensors may differ in number and shape by micro-batch.

torch's schedule sees one token for each stage. The stage gives it the real sends and receives in
place of the token's. As with Megatron's variable sequence lengths, their shapes go ahead of them,
here between the hosts, so that no rank waits for its device. Where the receiver has expected other
shapes, it gets blanks of those, and the tensors follow between the hosts.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class

from backendmap._compat.c10d import greet_only_other_ranks
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import (
    as_bytes,
    explain_lost_contact,
    is_fake_world,
    to_bytes,
)
from backendmap.parallel.pipeline import schedules, wire
from backendmap.parallel.pipeline.expected_specs import ExpectedSpecs, Key, have_same_buffers
from backendmap.parallel.pipeline.placeholders import PipelineError
from backendmap.parallel.pipeline.split_backward import can_split_backward
from backendmap.parallel.pipeline.stage_pass import Message

_HEADER_BYTES, _LENGTH_BYTES = 2048, 4
_FORWARD, _REST, _UNEXPECTED, _BACKWARD = _KINDS = range(4)
_FAILED, _MISSING = 1, 1


class Step(Protocol):
    """What the stages run.

    Attributes:
        has_failed: whether this rank, or one that it has heard from, has raised in this step.
        may_split_backward: whether the weights' gradients may come in a pass of their own.
    """

    has_failed: bool
    may_split_backward: bool

    def forward(
        self, stage: int, microbatch: int, received: Message, send: Callable[..., torch.Tensor]
    ) -> tuple[Message | None, torch.Tensor]:
        """Return the message for the next stage, and the tensor at which the backward starts."""

    def fail(self, error: Exception | None) -> None:
        """Note an error; None for another stage's. Raises it if the step cannot go on."""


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
        try:
            self._schedule = get_schedule_class(name)(
                self._stages if len(own) > 1 else self._stages[0],
                microbatches,
                loss_fn=_sum_token if has_backward else None,
                scale_grads=False,
            )
        except ValueError as error:
            raise ValueError(
                f'The schedule "{name}" cannot run {microbatches} micro-batches on '
                f"{len(self.ranks)} stages: {error} Pass microbatches={len(self.ranks)}, or a "
                "multiple of it."
            ) from None

    def run(self, step: Step, shapes: Sequence[int]) -> None:
        """Collective over the pipeline: run all micro-batches, given their `hash_shapes` if any."""
        # With one stage on a rank, the schedule itself waits for each message at once.
        self.expected.start_step(shapes if len(self._stages) > 1 else ())
        exchange = _Exchange(self, step)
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


class _Exchange:
    """The messages of one step, each under the key of the stage that receives the activations."""

    def __init__(self, schedule: Schedule, step: Step) -> None:
        self.step, self._ranks, self._dims = step, schedule.ranks, schedule.dims
        self._control: Any = schedule.dims._control_group("pp")
        self._count, self._has_backward = schedule.microbatches, schedule.has_backward
        self._model = schedule.model
        self._sending: list[Any] = []
        self.messages: dict[Key, tuple[Message, list[wire.Spec]] | None] = {}
        self.unsent: dict[Key, list[torch.Tensor]] = {}
        self.sent_specs: dict[Key, list[wire.Spec]] = {}
        self.received_specs: dict[Key, list[wire.Spec]] = {}
        self.gradients: dict[Key, list[torch.Tensor | None]] = {}
        self._flags: dict[Key, tuple[torch.Tensor, Any]] = {}
        self._expected, self._own = schedule.expected, schedule.dims.rank("pp")
        self._early: dict[Key, list[torch.Tensor]] = {}
        # Ahead of time, so that each arrives as soon as it is sent.
        self._headers = {
            (stage, index): self._start_receive((stage, index), _FORWARD, _HEADER_BYTES)
            for stage in range(1, len(self._ranks))
            for index in range(self._count)
            if self._ranks[stage] == self._own != self._ranks[stage - 1]
        }

    @cached_property
    def parameters(self) -> list[nn.Parameter]:
        """Those that this rank trains in this step. torch asks in each backward pass."""
        return [each for each in self._model.parameters() if each.requires_grad and each.numel()]

    def is_local(self, key: Key) -> bool:
        return self._ranks[key[0]] == self._ranks[key[0] - 1]

    def _route(self, key: Key, kind: int) -> tuple[int, int]:
        """Return the other rank of a link, and the tag of one kind of message on it."""
        ends = self._ranks[key[0] - 1 : key[0] + 1]
        tag = len(_KINDS) * (key[0] * self._count + key[1]) + kind
        return ends[ends[0] == self._own], tag

    def _start_receive(self, key: Key, kind: int, size: int) -> tuple[torch.Tensor, Any]:
        buffer = torch.zeros(size, dtype=torch.uint8, device="cpu")
        return buffer, self._control.handle.recv([buffer], *self._route(key, kind))

    def _start_send(self, key: Key, kind: int, data: bytes) -> None:
        sent = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        self._sending.append(self._control.handle.send([sent], *self._route(key, kind)))

    def finish(self) -> None:
        for work in self._sending:
            work.wait()

    def ops(self, op: Any, key: Key, kind: int, tensors: Sequence[Any]) -> list[dist.P2POp]:
        peer, tag = self._route(key, kind)
        group = self._dims.process_group("pp")
        return [
            dist.P2POp(op, as_bytes(tensor), group=group, tag=tag, group_peer=peer)
            for tensor in tensors
            if tensor.numel()
        ]

    def send_activations(self, key: Key, message: Message | None) -> None:
        """Announce a message, or with None that the step has failed."""
        specs = [] if message is None else list(map(wire.Spec.of, message.tensors))
        tensors = [] if message is None else list(map(wire.pack, specs, message.tensors))
        self.sent_specs[key] = specs
        if self.is_local(key):
            self.messages[key] = (
                None if message is None else (replace(message, tensors=tensors), specs)
            )
            return
        self.unsent[key], expected = tensors, self._expected.get(key)
        if message is not None:
            self._expected.add(key, specs)
        if expected is not None and not have_same_buffers(expected, specs):
            self.unsent[key] = self._new_buffers(expected)
            for tensor in (tensor for tensor in tensors if tensor.numel()):
                self._start_send(key, _UNEXPECTED, to_bytes(tensor))
        header = message and [message.records, message.next_layer, message.names, specs]
        data = zlib.compress(json.dumps(header).encode(), 1)
        data = len(data).to_bytes(_LENGTH_BYTES, "big") + data
        self._start_send(key, _FORWARD, data[:_HEADER_BYTES].ljust(_HEADER_BYTES))
        if rest := data[_HEADER_BYTES:]:
            self._start_send(key, _REST, rest)

    def receive_activations(self, key: Key) -> Sequence[torch.Tensor]:
        """Return the buffers for a message's tensors. Waits for its header if those are unknown."""
        if (expected := self._expected.get(key)) is not None:
            self._early[key] = self._new_buffers(expected)
            return self._early[key]
        arrived = self.messages[key] = self._read_header(key)
        if arrived is None:
            return []
        arrived[0].tensors = self._new_buffers(arrived[1])
        return arrived[0].tensors

    def take_message(self, key: Key) -> tuple[Message, list[wire.Spec]] | None:
        """Return a message whose receives have been awaited; None if the step has failed."""
        if (buffers := self._early.pop(key, None)) is None:
            return self.messages.pop(key)
        if (arrived := self._read_header(key)) is None:
            return None
        message, specs = arrived
        if not have_same_buffers(self._expected.get(key) or (), specs):
            buffers = self._new_buffers(specs)
            for buffer in (buffer for buffer in buffers if buffer.numel()):
                data, work = self._start_receive(key, _UNEXPECTED, buffer.nbytes)
                work.wait()
                as_bytes(buffer).copy_(data)
        return replace(message, tensors=buffers), specs

    def _read_header(self, key: Key) -> tuple[Message, list[wire.Spec]] | None:
        data = _wait_for_bytes(*self._headers.pop(key))
        size = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "big")
        if size > _HEADER_BYTES:
            data += _wait_for_bytes(*self._start_receive(key, _REST, size - _HEADER_BYTES))
        if (header := json.loads(zlib.decompress(data[_LENGTH_BYTES:size]))) is None:
            return None
        specs = [wire.Spec(*spec) for spec in header.pop()]
        self._expected.add(key, specs)
        return Message(*header), specs

    def _new_buffers(self, specs: Sequence[wire.Spec]) -> list[torch.Tensor]:
        return [spec.new_buffer(self._dims.device) for spec in specs]

    def send_gradients(self, key: Key) -> list[torch.Tensor]:
        """Announce which gradients there are, and return a tensor for each that was expected."""
        specs = [spec for spec in self.received_specs.pop(key) if spec.requires_grad]
        found = self.gradients.pop(key, [None] * len(specs))
        flags = [_FAILED * self.step.has_failed, *(_MISSING * (each is None) for each in found)]
        self._start_send(key, _BACKWARD, bytes(flags))
        return [
            spec.new_buffer(self._dims.device) if gradient is None else gradient
            for spec, gradient in zip(specs, found, strict=True)
        ]

    def receive_gradients(self, key: Key) -> list[Any]:
        """Return the buffers for the gradients of what was sent."""
        specs = [spec for spec in self.sent_specs[key] if spec.requires_grad]
        self._flags[key] = self._start_receive(key, _BACKWARD, 1 + len(specs))
        self.gradients[key] = [*self._new_buffers(specs)]
        return self.gradients[key]

    def check_gradients(self, key: Key) -> None:
        """Drop the buffers that stand for no gradient, and learn of a later stage's failure."""
        if key in self._flags:
            has_failed, *missing = _wait_for_bytes(*self._flags.pop(key))
            pairs = zip(self.gradients[key], missing, strict=True)
            self.gradients[key] = [None if is_missing else each for each, is_missing in pairs]
            if has_failed:
                self.step.fail(None)

    def store_gradients(self, key: Key, gradients: Sequence[torch.Tensor | None]) -> None:
        pairs = zip(self.received_specs[key], gradients, strict=True)
        self.gradients[key] = [
            None if each is None else wire.pack(spec, each)
            for spec, each in pairs
            if spec.requires_grad
        ]

    def load_gradients(self, key: Key) -> list[torch.Tensor | None]:
        found = iter(self.gradients.pop(key, ()))
        pairs = ((s, next(found, None) if s.requires_grad else None) for s in self.sent_specs[key])
        return [None if each is None else wire.unpack(spec, each) for spec, each in pairs]


def _wait_for_bytes(buffer: torch.Tensor, work: Any) -> bytes:
    work.wait()
    return to_bytes(buffer)


class _StageModule(nn.Module):
    """What torch's stage calls. It has the model's parameters, for the zero-bubble schedules."""

    def __init__(self, forward: Callable[..., Any], get_parameters: Callable[[], Any]) -> None:
        super().__init__()
        vars(self).update(forward=forward, _get_parameters=get_parameters)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return iter(vars(self)["_get_parameters"]())


class _Stage(PipelineStage):
    exchange: _Exchange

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
        greet_only_other_ranks(self)
        self._microbatch = 0
        self._roots: dict[int, tuple[Any, Any]] = {}
        self._is_split: set[int] = set()

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._microbatch = fwd_chunk_id
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def _forward(self, token: torch.Tensor) -> torch.Tensor:
        exchange, step = self.exchange, self.exchange.step
        own, following = (
            (self.stage_index, self._microbatch),
            (self.stage_index + 1, self._microbatch),
        )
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
        return self.exchange.ops(dist.isend, key, _FORWARD, self.exchange.unsent.pop(key))

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_first:
            return []
        super().get_fwd_recv_ops(fwd_chunk_id)  # It may allocate the token, which is never read.
        key = self.stage_index, fwd_chunk_id
        return self.exchange.ops(dist.irecv, key, _FORWARD, self.exchange.receive_activations(key))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_first or not self.has_backward:
            return []
        key = self.stage_index, bwd_chunk_id
        return self.exchange.ops(dist.isend, key, _BACKWARD, self.exchange.send_gradients(key))

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_last or not self.has_backward:
            return []
        super().get_bwd_recv_ops(bwd_chunk_id)
        key = self.stage_index + 1, bwd_chunk_id
        return self.exchange.ops(dist.irecv, key, _BACKWARD, self.exchange.receive_gradients(key))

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
    def forward(ctx: Any, token: torch.Tensor, exchange: _Exchange, key: Key, tensors: Any) -> Any:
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
        ctx: Any, token: torch.Tensor, exchange: _Exchange, key: Key, is_scaled: bool, *sent: Any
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
