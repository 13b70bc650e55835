"""The context-parallel group of a model, and the state of its current forward call."""

from __future__ import annotations

import os
import weakref
from dataclasses import dataclass, field
from math import gcd
from typing import Any

import torch

from backendmap._compat.autograd import in_backward, next_sequence_nr
from backendmap.distributed import state
from backendmap.distributed.consensus import all_equal
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.rng import RNGTracker
from backendmap.parallel.context.seq_layout import SeqLayout

GATHER_HINT = (
    "Change the cp_plan to gather the sequence before that, to split it after, or to give the "
    'module the entry "gathered".'
)
TOKENWISE_HINT = (
    'If a module does this for each token alone, give it the entry "tokenwise" in the cp_plan.'
)


class ContextParallelError(NotImplementedError):
    """An operation would treat this rank's tokens as the full sequence."""


@dataclass
class ForwardState:
    """The state of one outermost forward call of a model.

    Attributes:
        name: the name of the module that was called.
        grad_enabled: whether autograd was on as the call began.
        shards_inputs: false while the plan is suspended, and each rank computes all tokens.
        layouts: the sequences that the plan has met, including those too short to shard.
        has_combined: whether any sequence has been gathered or reduced across the ranks.
        has_vmapped: whether ``vmap``, which drops the tag, was given a sharded tensor.
        sharded_outputs: the outputs that are returned without being gathered.
        first_node: the number of the first node that the call added to autograd's graph.
        replicated_nodes: the nodes of the replicated tensors that have met a sharded one.
    """

    name: str
    grad_enabled: bool
    shards_inputs: bool = True
    layouts: set[SeqLayout] = field(default_factory=set)
    has_combined: bool = False
    has_vmapped: bool = False
    sharded_outputs: list[torch.Tensor] = field(default_factory=list)
    first_node: int = field(default_factory=next_sequence_nr)
    replicated_nodes: list[Any] = field(default_factory=list)


class CPState:
    """The context-parallel group of one model, and what its hooks share.

    Attributes:
        attention: the name of an attention implementation, or "auto".
        ranks_per_node: how many consecutive ranks of the group are on one node.
        call: the outermost forward call in progress, if any.
        has_split: whether any call has sharded a sequence.
        num_operations: how many operations have run on sharded tensors.
        no_grad_mean_sites: the call sites in the model that have taken a mean with autograd off.
        memo: what the layers of the latest call share, such as a mask; also for a recomputation.
        grad_reducer: a weak reference to the ``CPGradReducer``, or each shard would hold the model.
    """

    def __init__(self, dims: ParallelDims, attention: str, ranks_per_node: int) -> None:
        self.dims, self.attention, self.ranks_per_node = dims, attention, ranks_per_node
        self.call: ForwardState | None = None
        self.has_split = False
        self.num_operations = 0
        self.no_grad_mean_sites: set[object] = set()
        self.memo: dict[object, Any] = {}
        self.grad_reducer: weakref.ref[Any] | None = None
        self.group = dims.group("cp")
        self.rng_tracker = RNGTracker(self.group.rank)

    def __getstate__(self) -> dict[str, Any]:
        # Each call sets these.
        return vars(self) | {"memo": {}, "grad_reducer": None}

    @property
    def is_running(self) -> bool:
        """Whether this is within a call of the model, or within a backward pass."""
        return self.call is not None or in_backward()

    def mark_combined(self) -> None:
        """Record that the current call has gathered or reduced a sequence across the ranks."""
        if self.call is not None:
            self.call.has_combined = True


def ranks_per_node(tp: int, cp: int) -> int:
    """Collective: return how many consecutive ``cp`` ranks share a node; 1 if nodes differ."""
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", tp * cp))
    count = gcd(cp, local_world_size // tp) if not local_world_size % tp else 1
    return count if all_equal(state.world_groups(), count) else 1
