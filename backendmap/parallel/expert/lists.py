"""Running a list of experts, which the model's own loop calls, on the ranks that hold them.

That loop differs between ranks: it may skip an expert that has no token, and call one many times.
So the ranks go through *rounds*. In each, they say which expert they are waiting for, and the first
of those runs on the rows of all that want it. A rank whose loop has ended goes on serving the
others, until none is waiting.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from backendmap._compat.autograd import in_custom_function, saved_tensors_hooks
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.nn import CALL_METHOD
from backendmap.distributed.handshake import Handshake, depend_on, with_grad
from backendmap.model import containers, signature
from backendmap.parallel.context.state import TOKENWISE_HINT, ContextParallelError
from backendmap.parallel.context.tensor import get_seq_dim
from backendmap.parallel.expert.dispatch import Dispatcher
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.expert.routes import Routes, SharedRoutes
from backendmap.parallel.tensor.head_partition import even_partition

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class _Message(NamedTuple):
    """What a rank says of the rows that it has for an expert, or that an expert has given."""

    expert: int
    rows: int = 0
    width: int = 0
    dtype: int = 0
    needs_grad: int = 0
    has_failed: int = 0

    @classmethod
    def of(cls, expert: int, rows: torch.Tensor) -> _Message:
        count, width = rows.shape
        return cls(expert, count, width, _DTYPES.index(rows.dtype), rows.requires_grad)


def choose_method(module: nn.Module) -> str:
    """Return the name of the method that runs where the module's weights are.

    Hooks should see the caller's tokens, but a layer's may use its weights, as an adapter's do.
    """
    return CALL_METHOD if next(module.parameters(recurse=False), None) is not None else "forward"


def _get_checkpoint() -> object:
    """Return a value that changes as an activation checkpoint begins."""
    return in_custom_function(), saved_tensors_hooks()


@dataclass
class _Loop:
    """One call of the module that has the loop.

    Attributes:
        grad_enabled: whether autograd was on as it began.
        results: what the backward pass must reach, since other ranks need this one to.
        has_rounds: whether the ranks are in rounds, and so can make no other collective.
    """

    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    checkpoint: object = field(default_factory=_get_checkpoint)
    results: list[torch.Tensor] = field(default_factory=list)
    has_rounds: bool = False


@dataclass
class _Use:
    """Whether the running backward pass has a gradient for an expert's output in one round.

    The pass reaches every round, and a collective makes zeros of no gradient. But an optimizer
    moves a weight whose gradient is zero, and leaves one that has none.
    """

    is_used: bool = True

    def note(self, gradient: torch.Tensor | None) -> None:
        self.is_used = gradient is not None

    def drop_if_unused(self, gradients: Sequence[Any], _: object) -> tuple[None, ...] | None:
        is_used, self.is_used = self.is_used, True  # For another pass through this graph.
        return None if is_used else (None,) * len(gradients)


class ListDispatcher(Dispatcher):
    """Runs the experts of the lists that one module loops over.

    Attributes:
        experts: their modules. To want the one past the last is to want none.
    """

    MESSAGE_LENGTH = len(_Message._fields)

    def __init__(
        self, module: nn.Module, layers: Sequence[ExpertLayer], handshake: Handshake
    ) -> None:
        self.experts = [module.get_submodule(name) for layer in layers for name in layer.members]
        super().__init__(module, layers[0].name, self.experts, handshake)
        self._names = [layer.path(name) for layer in layers for name in layer.members]
        self._owners = [rank for layer in layers for rank in self.find_owners(layer)]
        self._calls = [getattr(expert, choose_method(expert)) for expert in self.experts]
        self._none = _Message(len(self.experts))
        self._loop: _Loop | None = None

    @dynamo_disable
    def run_loop(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Collective: call the module that loops over the experts."""
        if self._loop is not None:
            return method(*args, **kwargs)
        self._loop = loop = _Loop()
        try:
            with self.handshake.finishing_first(partial(self._pause, loop)):
                output = method(*args, **kwargs)
            self._finish_rounds(loop)
        except Exception as error:
            if loop.has_rounds:  # The others wait for this rank's next message.
                self._tell_all(loop, self._none, error)
            raise
        finally:
            self._loop = None
        floats = [each for each in signature.tensors_in(output) if each.is_floating_point()]
        sources = (*floats, *loop.results, *self.module.parameters())
        if not (loop.grad_enabled and floats and any(each.requires_grad for each in sources)):
            return output
        checked = self.handshake.before_backward(self.name, floats, self._anchor(), *loop.results)
        by_id = dict(zip(map(id, floats), checked, strict=True))
        return containers.map_tensors(lambda each: by_id.get(id(each), each), output)

    @dynamo_disable
    def run_expert(self, expert: int, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Collective: return the output of one expert, wherever it is."""
        if (loop := self._loop) is None:
            return self.run_loop(self.run_expert, expert, *args, **kwargs)
        tokens, *others = *args, *kwargs.values()
        error: Exception | None = None
        if others or not isinstance(tokens, torch.Tensor) or tokens.dtype not in _DTYPES:
            error = TypeError(
                f"With ep > 1, {self._names[expert]} takes one floating-point tensor. Pass "
                "example_inputs that call it as it is called here."
            )
        elif self.copies > 1 and get_seq_dim(tokens):
            error = ContextParallelError(
                f"With ep > 1, the loop over {self.name} cannot be checked. {TOKENWISE_HINT}"
            )
        elif loop.grad_enabled and loop.checkpoint != _get_checkpoint():
            error = NotImplementedError(
                f"With ep > 1, an activation checkpoint cannot begin inside the loop over "
                f"{self.name}. Checkpoint the entire loop."
            )
        if error is not None:
            self._tell_all(loop, self._none, error)
        is_shared = self.has_all_tokens
        rows = tokens.reshape(-1, tokens.shape[-1]) if is_shared else self.take_share(tokens)
        message = _Message.of(expert, rows)
        if is_shared:
            shares = even_partition(len(rows), self.tp.size)
            message = message._replace(rows=shares.length(self.tp.rank))
        routes, like = self._serve_until(loop, message)
        if is_shared:
            start = sum(map(shares.length, range(self.tp.rank - self.group.rank)))
            needed = torch.arange(start, start + sum(routes.received), device=self.device)
            routes = SharedRoutes(**vars(routes), needed=needed, shares=shares, tp=self.tp)
        use = _Use()
        output = self._run_round(loop, expert, routes, rows, like.requires_grad, use)
        # A copy, since the loop may change it in place.
        output = self.gather_shares(output.clone(), tokens, routes)
        if type(output) is torch.Tensor and output.requires_grad:
            output = depend_on(output)  # A change of a view in place would bypass its hook.
            output.register_hook(use.note)
        return output

    def _anchor(self) -> torch.Tensor:
        return with_grad(torch.empty(0, device=self.device))

    def _pause(self, loop: _Loop) -> None:
        """Collective: end the rounds, before this rank gathers another module's weights."""
        self._finish_rounds(loop)
        if loop.grad_enabled:
            with torch.enable_grad():  # The backend may have turned it off to gather.
                checked = self.handshake.before_backward(self.name, [self._anchor()], *loop.results)
            loop.results = list(checked)

    def _finish_rounds(self, loop: _Loop) -> None:
        self._serve_until(loop, self._none)
        loop.has_rounds = False

    def _serve_until(self, loop: _Loop, wanted: _Message) -> Any:
        """Collective: take part in the others' rounds, until it is the turn of the wanted expert.

        Returns:
            The routes of that round, and a tensor that is like its rows; None if none is wanted.
        """
        while True:
            messages = self._tell_all(loop, wanted)
            expert = min(message.expert for message in messages)
            if expert == self._none.expert:
                return None
            counts = [each.rows * (each.expert == expert) for each in messages[self.peers]]
            owner, own = self._owners[expert], counts[self.group.rank]
            sent = [own * (rank == owner) for rank in range(self.group.size)]
            received = [count * (self.group.rank == owner) for count in counts]
            sources = torch.arange(own, device=self.device)
            routes = Routes(self.group, own, sources, sent, received, self.copies)
            like = self._agree(messages, expert)
            if expert == wanted.expert:
                return routes, like
            self._run_round(loop, expert, routes, like.detach(), like.requires_grad, _Use())

    def _run_round(
        self,
        loop: _Loop,
        expert: int,
        routes: Routes,
        rows: torch.Tensor,
        needs_grad: bool,
        use: _Use,
    ) -> torch.Tensor:
        """Collective: run an expert on its rank, and return its output for ``rows``."""
        with torch.set_grad_enabled(loop.grad_enabled), self.handshake.finishing_first(None):
            received = routes.dispatch(with_grad(rows) if needs_grad else rows)
            output, message, error = None, self._none, None
            with self.own_rng():
                try:
                    if self._owners[expert] == self.group.rank:
                        output = _call_on_rows(self._calls[expert], received)
                        message = _Message.of(expert, output)
                except Exception as raised:
                    error = raised
            like = self._agree(self._tell_all(loop, message, error), expert)
            output = like.detach() if output is None else output
            output = depend_on(with_grad(output) if like.requires_grad else output, received)
            loop.results.append(result := routes.combine(output))
        if output.grad_fn is not None:
            result.register_hook(partial(self._agree_on_use, use))
            output.grad_fn.register_hook(use.drop_if_unused)
        return result

    def _agree_on_use(self, use: _Use, gradient: torch.Tensor | None) -> None:
        """Collective: find whether any rank has a gradient for a round's results."""
        use.is_used = self.handshake.any(use.is_used and gradient is not None)

    def _tell_all(
        self, loop: _Loop, message: _Message, error: Exception | None = None
    ) -> list[_Message]:
        """Collective: return each rank's message, or raise on all ranks if any has an error."""
        if not loop.has_rounds:
            with self.handshake.finishing_first(None):
                self.handshake.request()
        loop.has_rounds = False  # If this raises, it does so on all ranks.
        sent = [message._replace(has_failed=error is not None)] * self.handshake.group.size
        replies = self.handshake.exchange(self.name, {"autograd": loop.grad_enabled}, sent)
        messages = [_Message(*reply[: self.MESSAGE_LENGTH]) for reply in replies]
        if any(each.has_failed for each in messages):
            self.handshake.raise_on_all(error)
        loop.has_rounds = True
        return messages

    def _agree(self, messages: list[_Message], expert: int) -> torch.Tensor:
        """Return a tensor of no rows, of the kind that the messages about an expert describe."""
        first, *rest = (message for message in messages if message.expert == expert)
        if any((each.width, each.dtype) != (first.width, first.dtype) for each in rest):
            raise RuntimeError(
                f"The replicas call {self._names[expert]} with different widths or dtypes. Make "
                "the same calls on all of them."
            )
        like = torch.empty(0, first.width, dtype=_DTYPES[first.dtype], device=self.device)
        return like.requires_grad_(any(each.needs_grad for each in (first, *rest)))


def _call_on_rows(call: Callable[..., Any], rows: torch.Tensor) -> torch.Tensor:
    # In one process, a loop that skips experts never passes one an empty tensor.
    return call(rows) if len(rows) else call(torch.cat([rows, rows.new_ones(1, rows.shape[1])]))[:0]
