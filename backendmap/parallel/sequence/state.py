"""What the hooks, the regions and the sharded activations of one model share."""

from __future__ import annotations

from collections import Counter
from types import FrameType
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import in_backward
from backendmap.distributed.consensus import CollectiveCall, compare_calls
from backendmap.model import module_state
from backendmap.parallel import digests
from backendmap.parallel.sequence.grad_sync import SPGradReducer

_READ = "an operation on an activation that sequence parallelism has sharded"
_EXCHANGE = "the next collective of a tensor-parallel block"
_HINT = (
    "Such an operation needs the tokens of the other ranks. Run it on every rank, or take the "
    "tensor from the model's output or with a forward hook, which get it whole."
)


class SPState:
    """The sequence parallelism of one model. Each of its modules' states refers to it.

    Attributes:
        control: a group of the tensor-parallel ranks, for messages between their hosts.
        running: the name of the outermost module that is being called, if one is.
        calls: how many outermost calls have begun.
        is_suspended: whether the latest call keeps all tokens on each rank.
        open_regions: the blocks that are between their first column and their row.
        gathered: the shard that has last entered a region, with all ranks' tokens of it.
        entries: how many activations have entered a region in this call, by whether as a shard.
        causes: how often each operation has gathered an activation in this call.
    """

    def __init__(self, grad_reducer: SPGradReducer) -> None:
        self.grad_reducer = grad_reducer
        self.group, self.control = grad_reducer.dims.group("tp"), grad_reducer.group
        self.running: str | None = None
        self.calls, self.is_suspended = 0, False
        self.open_regions: set[object] = set()
        self.gathered: tuple[torch.Tensor, torch.Tensor] | None = None
        self.entries: Counter[bool] = Counter()
        self.causes: Counter[str] = Counter()

    def __deepcopy__(self, memo: dict[int, Any]) -> SPState:
        # A copy of one layer, as PEFT makes of a head, must not bring a copy of the model along.
        reducer = self.grad_reducer
        if id(reducer.model) not in memo:
            return self
        return SPState(SPGradReducer(memo[id(reducer.model)], reducer.dims, self.control))

    @property
    def is_running(self) -> bool:
        """Whether this is within a call of the model, or within a backward pass."""
        return self.running is not None or in_backward()

    def shards(self, tokens: int) -> bool:
        """Whether a region that ends now leaves this many tokens sharded."""
        is_allowed = self.is_running and not (self.is_suspended or self.open_regions)
        return is_allowed and tokens >= self.group.size

    def check_gather(self, cause: str, elements: int) -> None:
        """Collective: call it before an operation gathers an activation."""
        self.causes[cause] += 1
        self._compare(_READ, ("gather", elements))

    def check_exchange(self) -> None:
        """Collective: call it before a region's all-gather or reduce-scatter."""
        self._compare(_EXCHANGE)

    def complete_sum(self, partial: torch.Tensor, caller: FrameType) -> torch.Tensor:
        """Collective: return a sum over all tokens, given that over this rank's."""
        self._compare(_READ, ("sum", partial.numel()))
        return self.grad_reducer.complete(partial, caller)

    def check_operands(self, operation: object, whole: list[torch.Tensor]) -> None:
        """Collective in the first call: raise if an operation's whole operands differ by rank."""
        if self.calls != 1 or not whole or in_backward():
            return
        self._compare(_READ, str(operation))
        digest = digests.input_digest([("", whole)])
        first, *others = digests.all_gather_values(digest, self.control)
        if not all(digests.digests_match(first, other) for other in others):
            raise ValueError(
                f"Between tensor-parallel blocks, {operation} mixes an activation with values that "
                "differ between the ranks, but under sequence_parallel each rank computes its "
                "tokens for all. Make the values the same, or put a forward hook on that module."
            )

    def _compare(self, action: str, must_match: object = None) -> None:
        # A rank may have come here alone. Within the passes, the hosts check that ever more rarely.
        if not self.is_running or self.calls.bit_count() == 1:
            compare_calls(
                [self.control], CollectiveCall(action, must_match), _HINT, order_hint=_HINT
            )


def get_sp_state(module: nn.Module) -> SPState | None:
    """Return the sequence parallelism of the model that a module is in, if it has any."""
    attached = module_state.get_state(module)
    return None if attached is None else attached.sequence
