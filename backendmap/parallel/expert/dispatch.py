"""Running a layer of fused experts on the ranks that hold them.

A token is sent once to each rank that has any of its experts, with its indices and routing weights,
and that rank sends back one weighted sum. The ranks of a tensor-parallel group have the same
tokens, so each is in charge of a share of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from backendmap._compat.compile import dynamo_disable
from backendmap.core import fqn
from backendmap.distributed import autograd, collectives
from backendmap.distributed.handshake import Handshake, depend_on, with_grad
from backendmap.distributed.rng import RNGTracker
from backendmap.model import module_state, signature
from backendmap.parallel.balanced_split import balanced_split
from backendmap.parallel.context.tensor import get_seq_dim
from backendmap.parallel.expert import local
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.expert.routes import Routes, SharedRoutes, sum_rows, sum_weighted_rows
from backendmap.parallel.sequence import regions
from backendmap.parallel.sequence.state import get_sp_state
from backendmap.parallel.tensor import rng_usage
from backendmap.parallel.tensor.attr_patch import locate_attr
from backendmap.parallel.tensor.head_partition import even_partition
from backendmap.parallel.vocab_statistics import product_dtype


class Dispatcher:
    """What fused experts and lists of them share: the ranks, and the way into and out of a layer.

    Args:
        experts: the modules whose code computes the experts.

    Attributes:
        peers: where the expert-parallel group lies in the handshake's.
        copies: how many context-parallel ranks have the tokens of the running call.
    """

    def __init__(
        self, module: nn.Module, name: str, experts: Sequence[nn.Module], handshake: Handshake
    ) -> None:
        dims = module_state.get_dims(module)
        assert dims is not None
        self.module, self.handshake, self.device = module, handshake, dims.device
        self.name = f"the experts of {fqn.display_name(name)}"
        self.group, self.tp = dims.group("ep"), dims.group("tp")
        self.copies = self._cp = dims.size("cp")
        first = handshake.group.rank - self.group.rank
        self.peers = slice(first, first + self.group.size)
        self._rng_tracker = RNGTracker(self.group.rank)
        rates = list(map(rng_usage.dropout_attributes, experts))
        self._rates = None if None in rates else [rate for each in rates for rate in each or ()]

    @dynamo_disable
    def note_inputs(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """The forward pre-hook of the "tokenwise" module around the experts."""
        is_split = any(map(get_seq_dim, signature.tensors_in((args, kwargs))))
        self.copies = 1 if is_split else self._cp

    def find_owners(self, layer: ExpertLayer) -> list[int]:
        """Return the rank of each of a layer's experts."""
        shares = balanced_split(range(layer.count), self.group.size)
        return [rank for rank, experts in enumerate(shares) for _ in experts]

    @property
    def has_all_tokens(self) -> bool:
        """Whether each rank of the group has all of the group's tokens."""
        return not self.tp.size % self.group.size and get_sp_state(self.module) is None

    def take_share(self, tokens: torch.Tensor) -> torch.Tensor:
        """Collective in backward: return this tensor-parallel rank's share of the tokens."""
        rows = _as_rows(tokens)
        return regions.scatter_tokens(rows, self.module) if self.tp.size > 1 else rows

    def gather_shares(self, rows: torch.Tensor, tokens: torch.Tensor, routes: Routes) -> Any:
        """Collective: return what ``routes`` has combined, for all tokens, in their shape."""
        shape = (*tokens.shape[:-1], rows.shape[1])
        if self.tp.size == 1 or isinstance(routes, SharedRoutes):
            return rows.view(shape)
        return regions.gather_tokens(rows, shape, self.module)

    @contextmanager
    def own_rng(self) -> Iterator[None]:
        """Keep the ranks' generators in step, however many numbers each one's experts draw."""
        has_rate = self._rates is None or any(getattr(*rate) for rate in self._rates)
        if not (self.module.training and has_rate):
            yield
            return
        with self._rng_tracker.opened(self.device):
            torch.rand(1, device=self.device)  # So that all ranks move on alike.
            yield


class FusedDispatcher(Dispatcher):
    """Takes the place of the ``forward`` of experts whose weights are stacked in a few tensors."""

    # Of a handshake, besides one value for each expert of a rank.
    MESSAGE_LENGTH = 4

    def __init__(self, module: nn.Module, layer: ExpertLayer, handshake: Handshake) -> None:
        super().__init__(module, layer.name, [module], handshake)
        self.layer, self.experts = layer, balanced_split(range(layer.count), self.group.size)
        # An index past the last expert becomes the count, and goes to the rank past the last.
        self._owners = torch.tensor([*self.find_owners(layer), self.group.size], device=self.device)

    @dynamo_disable
    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Collective: return what the module would with all of its experts."""
        call = self.layer.call
        assert call is not None
        named = signature.bind_arguments(self.module, args, kwargs)
        if named.keys() != set(call.arguments):
            raise TypeError(
                f"With ep > 1, {self.name} take {', '.join(call.arguments)}; found "
                f"{', '.join(named)}. Pass example_inputs that call them in this way."
            )
        tokens, *routing = (named[name] for name in call.arguments)
        if call.form == "routed":
            return self._run(
                tokens, *(each if each.dim() > 1 else each[:, None] for each in routing)
            )
        equal = [tokens.shape[:-1].numel() // self.layer.count] * self.layer.count
        index = local.expert_of_rows(routing[0] if routing else equal, tokens.device)
        return self._run(tokens, index.unsqueeze(1), None)

    def _run(
        self, tokens: torch.Tensor, index: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        is_shared, size = self.has_all_tokens, self.group.size
        # A rank without tokens must know the dtype of the results too.
        dtype = tokens.dtype if weights is not None else product_dtype(tokens)
        inputs = [each for each in (tokens, weights) if each is not None]
        inputs = list(map(_as_rows if is_shared else self.take_share, inputs))
        index = self.take_share(index)
        is_negative = index < 0
        index = index.long().clamp(max=self.layer.count).masked_fill_(is_negative, self.layer.count)
        is_sent = index.new_zeros(size + 1, len(index), dtype=torch.uint8)
        is_sent = is_sent.scatter_(0, self._owners[index].T, 1)[:size]
        flat = index.flatten()
        loads = flat.new_zeros(self.layer.count + 1).index_add_(0, flat, torch.ones_like(flat))
        # The layer's only wait for the device.
        *counts, negatives = torch.cat(
            [loads[:-1], is_sent.sum(1), is_negative.sum()[None]]
        ).tolist()
        sent = counts[self.layer.count :]
        received, served, needs_grads = self._exchange_counts(inputs, dtype, counts, negatives)

        order = is_sent.flatten().argsort(descending=True, stable=True)[: sum(sent)]
        sources = order % max(len(index), 1)
        routes = Routes(self.group, len(index), sources, sent, received, self.copies)
        if is_shared:
            routes, index = self._share_routes(routes, index, len(inputs[0]))
        else:
            index = routes.dispatch(index.int())
        flagged = zip(inputs, needs_grads, strict=False)
        inputs = [routes.dispatch(with_grad(each) if flag else each) for each, flag in flagged]
        output = routes.combine(self._run_local(index, served, *inputs).to(dtype))
        if output.requires_grad:
            (output,) = self.handshake.before_backward(self.name, [output])
        output = self.gather_shares(output, tokens, routes)
        # A change of a view in place would drop the hooks that gather and reduce the weights.
        return depend_on(output) if type(output) is torch.Tensor else output

    def _exchange_counts(
        self, inputs: list[torch.Tensor], dtype: torch.dtype, counts: list[int], negatives: int
    ) -> tuple[list[int], list[int], list[bool]]:
        """Collective: agree on the sizes of the all-to-alls.

        Args:
            counts: this rank's number of rows for each expert, and then for each rank.
            negatives: how many of its indices are negative.

        Returns:
            The number of rows from each rank, the number for each of this rank's experts, and for
            each input whether any rank needs its gradient.
        """
        flags = [each.requires_grad and torch.is_grad_enabled() for each in (inputs[0], inputs[-1])]
        header = [*flags, negatives]
        messages: list[Sequence[int]] = [header] * self.handshake.group.size
        messages[self.peers] = [
            [*header, rows, *counts[experts.start : experts.stop]]
            for rows, experts in zip(counts[self.layer.count :], self.experts, strict=True)
        ]
        must_match = {
            "inputs": [(each.shape[1], each.dtype) for each in inputs],
            "output": dtype,
            "autograd": torch.is_grad_enabled(),
        }
        self.handshake.request()
        replies = self.handshake.exchange(self.name, must_match, messages)
        if any(reply[2] for reply in replies):
            self.handshake.raise_on_all(local.negative_index_error(self.layer))
        _, _, _, rows, *columns = zip(*replies[self.peers], strict=True)
        totals = list(map(sum, columns[: len(self.experts[self.group.rank])]))
        return list(rows), totals, [any(reply[at] for reply in replies) for at in (0, 1)]

    def _share_routes(
        self, routes: Routes, index: torch.Tensor, count: int
    ) -> tuple[Routes, torch.Tensor]:
        """Collective: return routes on which no token is sent, and the indices of their rows."""
        # Each rank has the indices too, but a router that rounds differently must not cause a hang.
        shares = even_partition(count, self.tp.size)
        start = sum(map(shares.length, range(self.tp.rank)))
        rows = torch.cat([index[routes.tokens], routes.tokens.unsqueeze(1) + start], 1).int()
        rows = collectives.all_to_all_rows(rows, routes.received, routes.sent, self.group)
        shared = SharedRoutes(**vars(routes), needed=rows[:, -1], shares=shares, tp=self.tp)
        return shared, rows[:, :-1]

    def _run_local(
        self,
        index: torch.Tensor,
        loads: list[int],
        rows: torch.Tensor,
        weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return each row's weighted sum over those of its experts that this rank holds."""
        own, choices = self.experts[self.group.rank], index.flatten()
        keys = choices.where(choices >= own.start, self.layer.count)
        order = keys.argsort(stable=True)[: sum(loads)]
        row_of = order // index.shape[1]
        with self._summing_shared_grads(), self.own_rng():
            output = local.run_sorted(self.module, self.layer, rows.index_select(0, row_of), loads)
        if weights is None:
            return sum_rows(output, row_of, len(rows))
        return sum_weighted_rows(
            output, weights.flatten().index_select(0, order), row_of, len(rows)
        )

    def _summing_shared_grads(self) -> AbstractContextManager[None]:
        """Have the tensor-parallel ranks sum the gradients of the weights that all experts use."""
        weights = {}
        for name in self.layer.shared if self.tp.size > 1 else ():
            holder, (leaf,) = locate_attr(self.module, name)
            weights[name] = autograd.copy_to_tp_region(getattr(holder, leaf), self.tp)
        return local.replace_attrs(self.module, weights)


def _as_rows(tokens: torch.Tensor) -> torch.Tensor:
    return tokens.flatten(0, -2) if tokens.dim() > 1 else tokens.unsqueeze(0)
