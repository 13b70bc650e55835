"""The arguments of one attention call, and the tiles that it is computed in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from backendmap.distributed.process_group import Group
from backendmap.parallel.context.seq_layout import Ranges


@dataclass(frozen=True)
class AttentionArgs:
    """The arguments of one attention call, apart from its queries, keys and values.

    Those three have the shape (batch, heads, tokens, features).

    Attributes:
        queries: the positions of each rank's queries, which may overlap.
        keys: the positions of each rank's keys; each position comes once.
        mask: the mask over the full sequences, in four dimensions that broadcast.
        seed: the seed for dropout.
    """

    group: Group
    queries: Sequence[Ranges]
    keys: Sequence[Ranges]
    causal: bool
    mask: torch.Tensor | None
    scale: float
    dropout: float
    seed: int


class Tile(NamedTuple):
    """Local queries and keys that one call of a kernel takes.

    Attributes:
        rows: an index into the queries; ``columns`` is one into the keys.
        causal: whether it is a square on the diagonal.
        bias: an additive mask for the scores.
        origin: the first position of its queries and of its keys.
    """

    rows: tuple[slice, ...]
    columns: tuple[slice, ...]
    origin: tuple[int, int]
    causal: bool = False
    bias: torch.Tensor | None = None
