"""The arguments of one attention call, and the tiles that it is computed in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from backendmap.distributed.process_group import Group
from backendmap.parallel.context.seq_layout import Ranges


class Mask(NamedTuple):
    """A boolean or additive mask, or a bias, in four dimensions that broadcast.

    Attributes:
        is_sharded: whether it has the rows of this rank's queries alone. It has all keys.
    """

    values: torch.Tensor
    is_sharded: bool = False


@dataclass(frozen=True)
class AttentionArgs:
    """The arguments of one attention call, apart from its queries, keys and values.

    Those three have the shape (batch, heads, tokens, features).

    Attributes:
        queries: the positions of each rank's queries, which may overlap.
        keys: the positions of each rank's keys; each position comes once.
        masks: the mask and then the bias, if there are any.
        seed: the seed for dropout.
        softcap: the bound to which ``tanh`` squeezes the scores, before they are masked.
        sinks: for each head, one more score in every row, which has no value.
    """

    group: Group
    queries: Sequence[Ranges]
    keys: Sequence[Ranges]
    causal: bool
    masks: Sequence[Mask]
    scale: float
    dropout: float
    seed: int
    softcap: float | None = None
    sinks: torch.Tensor | None = None


class Tile(NamedTuple):
    """Local queries and keys that one call of a kernel takes.

    Attributes:
        rows: an index into the queries; ``columns`` is one into the keys.
        causal: whether it is a square on the diagonal.
        bias: an additive mask for the scores.
        origin: the first position of its queries and of its keys.
        drowned: the rows whose scores are rounded away by a mask that hides all their keys.
    """

    rows: tuple[slice, ...]
    columns: tuple[slice, ...]
    origin: tuple[int, int]
    causal: bool = False
    bias: torch.Tensor | None = None
    drowned: torch.Tensor | None = None
