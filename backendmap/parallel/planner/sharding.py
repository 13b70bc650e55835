"""What share of a tensor, or of an operation's work, one rank has under a layout.

A step is recorded once, unsharded. Each of its bytes is filed under a `Share`, whose ``scale``
gives the factor for any layout.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from math import ceil, gcd, log, sqrt
from typing import NamedTuple, Protocol

from backendmap.parallel.context.attention.kernels import MAX_SCORES
from backendmap.parallel.context.attention.registry import (
    AttentionConfig,
    best_ulysses_degree,
    hybrid_degree,
)
from backendmap.parallel.loss.operands import get_chunk_size

# For each tensor-parallel size that is planned for, the fraction that the fullest rank holds.
Fractions = tuple[float, ...]
_LARGEST_TILE = 2048


class Sharding(NamedTuple):
    """How one micro-batch is computed.

    Attributes:
        tp_index: the position of ``tp`` in each `Fractions`.
        rows: the micro-batch's rows.
        recorded_rows: those of the recorded step.
        routed: the most choices of experts that one row makes in a layer.
    """

    tp: int
    tp_index: int
    cp: int
    ep: int
    sequence_parallel: bool
    loss_parallel: bool
    attention: str
    rows: int
    recorded_rows: int
    routed: float
    ranks_per_node: int

    @property
    def imbalance(self) -> float:
        """The fullest rank's tokens for each of an even share, if the router chose at random."""
        mean = max(self.routed * self.rows / (self.tp * self.cp), 1)
        return 1 + sqrt(2 * log(self.ep) * (1 - 1 / self.ep) / mean)

    def fraction(self, fractions: Fractions | None) -> float:
        return 1.0 if fractions is None else fractions[self.tp_index]


class Share(Protocol):
    """A class of bytes or of operations, which a layout divides alike."""

    def scale(self, sharding: Sharding) -> float:
        """Return the factor from the recorded amount to the fullest rank's."""


class Role(Enum):
    """What a tensor is, where that changes its size or that of what is computed from it."""

    # Weights. A row's product is summed over the ranks, and a gathered one's is all-gathered.
    COLUMN = auto()
    ROW = auto()
    GATHERED = auto()
    HEAD = auto()
    # An adapter's weight, which each rank has whole. On a row, its product is a partial sum.
    ADAPTER = auto()
    # The stacked weights of experts, which are rows if their input is sharded, or else columns.
    EXPERTS = auto()
    # A tensor with all features, in a block.
    WHOLE = auto()
    # Loss parallelism never builds these.
    LOGITS = auto()
    # It computes them a second time instead.
    RECOMPUTED_LOGITS = auto()
    # Scores and masks with an entry for each pair of tokens. Context parallelism builds tiles.
    PAIRS = auto()
    # The buffers of collectives, which exist only with tp, with sequence_parallel, or for logits.
    TP_BUFFER = auto()
    SP_BUFFER = auto()
    LOGITS_BUFFER = auto()


class Label(NamedTuple):
    """How a tensor is sharded.

    Attributes:
        has_rows: whether it grows with the batch.
        tp: its fractions, if it is sharded by heads or features.
        is_sp: whether sequence parallelism shards its tokens.
        is_cp: whether context parallelism does.
        experts: the number of experts, if it belongs to a layer that ``ep`` places.
    """

    has_rows: bool = False
    tp: Fractions | None = None
    is_sp: bool = False
    is_cp: bool = False
    experts: int = 0
    role: Role | None = None

    def scale(self, sharding: Sharding) -> float:
        if not self._exists(sharding):
            return 0.0
        factor = 1.0 if self.role is Role.WHOLE else sharding.fraction(self.tp)
        if self.experts:
            factor *= ceil(self.experts / sharding.ep) / self.experts
        if not self.has_rows:
            return factor
        if self.experts:  # Each rank of the group sends its share of its replica's tokens.
            factor *= sharding.ep / sharding.tp * sharding.imbalance
        elif self.is_sp and sharding.sequence_parallel:
            factor /= sharding.tp
        return factor * sharding.rows / sharding.recorded_rows / (sharding.cp if self.is_cp else 1)

    def _exists(self, sharding: Sharding) -> bool:
        match self.role:
            case Role.LOGITS:
                return not sharding.loss_parallel
            case Role.RECOMPUTED_LOGITS:
                return sharding.loss_parallel
            case Role.PAIRS:
                return sharding.cp == 1
            case Role.TP_BUFFER:
                return sharding.tp > 1
            case Role.SP_BUFFER:
                return sharding.sequence_parallel
            case Role.LOGITS_BUFFER:
                return sharding.tp > 1 and not sharding.loss_parallel
        return True


@dataclass(frozen=True)
class Gradient:
    """The finished gradient of a weight."""

    weight: Label

    def scale(self, sharding: Sharding) -> float:
        return self.weight.scale(sharding)


@dataclass(frozen=True)
class LossChunk:
    """The bytes of the logits that loss parallelism holds at once, and of a copy of the head.

    Attributes:
        tokens: the label of the head's input.
        count: the number of its tokens.
        shape: the vocabulary's size, and the head's width.
        itemsize: that of the product.
    """

    weight: Label
    tokens: Label
    count: int
    shape: tuple[int, int]
    itemsize: int
    is_backward: bool

    def scale(self, sharding: Sharding) -> float:
        if not sharding.loss_parallel:
            return 0.0
        chunk = get_chunk_size(round(self.count * self.tokens.scale(sharding)))
        is_half = self.itemsize < 4
        # Logits that outlive the call copy the weight; its gradient is summed in float32.
        copy = 4 * is_half if self.is_backward else self.itemsize
        each_id = chunk * (self.itemsize + 4 * is_half) + copy * self.shape[1]
        return each_id * self.shape[0] * self.weight.scale(sharding)


@dataclass(frozen=True)
class AttentionCall:
    """The sizes of one call of attention, from which its costs under ``cp`` follow.

    Attributes:
        query_bytes: the recorded size of the queries.
        key_bytes: that of the keys and values together.
        fuses_tiles: whether a ring has a kernel for its tiles that builds no scores.
        is_plain: whether Ulysses alone leaves it to torch's attention.
    """

    query: Label
    key: Label
    query_bytes: int
    key_bytes: int
    heads: int
    kv_heads: int
    length: int
    itemsize: int
    is_causal: bool
    fuses_tiles: bool
    is_plain: bool

    def degrees(self, sharding: Sharding) -> tuple[int, int]:
        """Return the sizes of the Ulysses group and of the ring."""
        if not (self.query.is_cp and sharding.cp > 1):
            return 1, 1
        per_node, rest = divmod(sharding.ranks_per_node, sharding.tp)
        config = AttentionConfig(
            ranks=sharding.cp,
            heads=max(round(self.kv_heads * sharding.fraction(self.key.tp)), 1),
            device="cuda",
            ranks_per_node=1 if rest else gcd(sharding.cp, per_node),
        )
        degree = {"ring": 1, "ulysses": sharding.cp}.get(
            sharding.attention, best_ulysses_degree(config)
        )
        if sharding.attention == "hybrid":
            degree = hybrid_degree(config)
        return degree, sharding.cp // degree

    def local_bytes(self, sharding: Sharding) -> tuple[float, float]:
        """Return the bytes of a rank's queries, and those of its keys and values."""
        queries, keys = self.query.scale(sharding), self.key.scale(sharding)
        return self.query_bytes * queries, self.key_bytes * keys


@dataclass(frozen=True)
class AttentionBuffers:
    """The bytes that context parallelism adds to attention in one pass."""

    call: AttentionCall
    is_backward: bool

    def scale(self, sharding: Sharding) -> float:
        call = self.call
        (ulysses, ring), (queries, keys) = call.degrees(sharding), call.local_bytes(sharding)
        # An all-to-all has a buffer on each side, and its operands are still alive.
        exchanged = (ulysses > 1) * (2 * queries + (0 if self.is_backward else queries + keys))
        if ring == 1 and (ulysses == 1 or call.is_plain):
            return exchanged
        # Tiles are summed in float32. On a ring, half of the keys arrive while half are in use, and
        # so do their gradients.
        wide = max(4 // call.itemsize, 1)
        total = keys * (ring > 1) + (queries + 2 * keys * self.is_backward) * wide
        if not call.fuses_tiles:
            heads = sharding.rows * ceil(call.heads * sharding.fraction(call.query.tp) / ulysses)
            pairs = (call.length / ring) ** 2 / (1 if ring == 1 else 4 if call.is_causal else 2)
            tile = min(pairs, MAX_SCORES / heads, _LARGEST_TILE**2)
            # In float32: the scores, a dropout mask, two steps to their gradient, and the last
            # tile's gradient.
            total += (4 + (tile < call.length**2)) * 4 * heads * tile
        return max(total, exchanged)


@dataclass(frozen=True)
class UlyssesOutput:
    """Attention's output for a rank's heads, which is saved beside that for its tokens."""

    call: AttentionCall

    def scale(self, sharding: Sharding) -> float:
        return self.call.query.scale(sharding) * (self.call.degrees(sharding)[0] > 1)


@dataclass(frozen=True)
class Dispatched:
    """The copies of the tokens that ``ep`` sends: one to each rank that has any of its experts."""

    tokens: Label
    choices: int

    def scale(self, sharding: Sharding) -> float:
        ranks = sharding.ep * (1 - (1 - 1 / sharding.ep) ** self.choices)
        return ranks * self.tokens.scale(sharding) / sharding.tp
