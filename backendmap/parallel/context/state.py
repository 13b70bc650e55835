"""The ranks that share a sequence, and what they know of the model's current call."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from math import gcd

import torch

from backendmap.distributed import state
from backendmap.distributed.consensus import all_equal
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.rng import RNGTracker
from backendmap.parallel.context.seq_layout import SeqLayout

GATHER_HINT = "Change the cp_plan to gather the sequence before that, or to split it after."
TOKENWISE_HINT = (
    'If a module does this for each token alone, give it the entry "tokenwise" in the cp_plan.'
)


class ContextParallelError(NotImplementedError):
    """The model would take this rank's tokens for the whole sequence."""


@dataclass
class ForwardState:
    """One outermost call of a model.

    Attributes:
        name: of the module that was called.
        records: whether autograd was on as it began.
        splits: false while the plan is set aside, and each rank computes all tokens.
        seen: the sequences that the plan has met, also those too short to split.
        is_joined: whether any sequence has been gathered or reduced.
        kept: the outputs that stay split.
    """

    name: str
    records: bool
    splits: bool = True
    seen: set[SeqLayout] = field(default_factory=set)
    is_joined: bool = False
    kept: list[torch.Tensor] = field(default_factory=list)


class CPState:
    """The ranks that split one model's sequences.

    Attributes:
        attention: the name of an implementation, or "auto".
        per_node: how many neighbours in the group are on one machine.
        means: the places in the model's code that have taken a mean with autograd off.
    """

    def __init__(self, dims: ParallelDims, attention: str, per_node: int) -> None:
        self.dims, self.attention, self.per_node = dims, attention, per_node
        self.call: ForwardState | None = None
        self.has_split = False
        self.means: set[object] = set()
        self.group = dims.group("cp")
        self.fork = RNGTracker(self.group.rank)

    def note_joined(self) -> None:
        if self.call is not None:
            self.call.is_joined = True


def ranks_per_node(tp: int, cp: int) -> int:
    """Collective: return how many neighbours along ``cp`` are on one machine, on all machines."""
    here = int(os.environ.get("LOCAL_WORLD_SIZE", tp * cp))
    own = gcd(cp, here // tp) if not here % tp else 1
    return own if all_equal(state.world_groups(), own) else 1
