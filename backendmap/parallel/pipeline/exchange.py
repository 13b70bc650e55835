"""What the stages of one step send to each other: activations, gradients, and their headers.

As with Megatron's variable sequence lengths, the tensors' shapes go ahead of them, here between
the hosts, so that no rank waits for its device. Where the receiver has expected other shapes, it
gets blanks of those, and the tensors follow between the hosts.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from backendmap.distributed.process_group import as_bytes, to_bytes
from backendmap.parallel.pipeline import wire
from backendmap.parallel.pipeline.expected_specs import Key, have_same_buffers
from backendmap.parallel.pipeline.stage_pass import Message

if TYPE_CHECKING:
    from backendmap.parallel.pipeline.stage import Schedule

_HEADER_BYTES, _LENGTH_BYTES = 2048, 4
FORWARD, _REST, _UNEXPECTED, BACKWARD = _KINDS = range(4)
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


class Exchange:
    """The messages of one step, each under the key of the stage that receives the activations."""

    def __init__(self, schedule: Schedule, step: Step) -> None:
        self.step, self._ranks, self._dims = step, schedule.ranks, schedule.dims
        self._control: Any = schedule.dims._control_group("pp")
        self._count = schedule.microbatches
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
            (stage, index): self._start_receive((stage, index), FORWARD, _HEADER_BYTES)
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
        self._start_send(key, FORWARD, data[:_HEADER_BYTES].ljust(_HEADER_BYTES))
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
        self._start_send(key, BACKWARD, bytes(flags))
        return [
            spec.new_buffer(self._dims.device) if gradient is None else gradient
            for spec, gradient in zip(specs, found, strict=True)
        ]

    def receive_gradients(self, key: Key) -> list[Any]:
        """Return the buffers for the gradients of what was sent."""
        specs = [spec for spec in self.sent_specs[key] if spec.requires_grad]
        self._flags[key] = self._start_receive(key, BACKWARD, 1 + len(specs))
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
