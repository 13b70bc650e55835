"""One call of attention, apart from its queries, keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from backendmap.distributed.process_group import Group
from backendmap.parallel.context.seq_layout import Spans


@dataclass(frozen=True)
class AttentionArgs:
    """Tensors are (batch, heads, tokens, features).

    Attributes:
        queries: the positions of each rank's, which may overlap.
        keys: likewise; each comes once.
        mask: over the whole sequences, in four dimensions that broadcast.
        seed: for dropout.
    """

    group: Group
    queries: Sequence[Spans]
    keys: Sequence[Spans]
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
        bias: what is added to the scores.
        origin: the first position of its queries and of its keys.
    """

    rows: tuple[slice, ...]
    columns: tuple[slice, ...]
    origin: tuple[int, int]
    causal: bool = False
    bias: torch.Tensor | None = None
