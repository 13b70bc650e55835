"""What the hooks, the regions and the sharded activations of one model share."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import in_backward
from backendmap.distributed.consensus import CollectiveCall, compare_calls
from backendmap.model import module_state
from backendmap.parallel.sequence.grad_sync import SPGradReducer

_READ = CollectiveCall("an operation on an activation that sequence parallelism has sharded")
_READ_HINT = (
    "Outside the model's call, the first use of such a tensor gathers it. Use it on every rank, or "
    "take it from the model's output or with a forward hook, which get it whole."
)


class SPState:
    """The sequence parallelism of one model. Each of its modules' states refers to it.

    Attributes:
        control: a group of the tensor-parallel ranks, for messages between their hosts.
        running: the name of the outermost module that is being called, if one is.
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
        self.is_suspended = False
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

    def check_gather(self, cause: str) -> None:
        """Collective outside the model's passes, where a rank may have come here alone."""
        self.causes[cause] += 1
        if not self.is_running:
            compare_calls([self.control], _READ, _READ_HINT, order_hint=_READ_HINT)


def get_sp_state(module: nn.Module) -> SPState | None:
    """Return the sequence parallelism of the model that a module is in, if it has any."""
    attached = module_state.get_state(module)
    return None if attached is None else attached.sequence
