"""All the boxes of one tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from backendmap.layout import visualize
from backendmap.layout.boxes import ShardMetadata, as_shards, as_sizes
from backendmap.layout.validation import nonempty_shards
from backendmap.layout.visualize import LayoutTable, build_table


@dataclass(frozen=True, init=False)
class Layout:
    """A tensor's shape and its shards, over which it iterates. It draws itself as a grid of ranks.

    ``print`` gives plain text; ``show``, ``rich.print`` and a notebook give colours. A gap or
    an overlap is noted under the grid, not refused.

    Attributes:
        pending_sum: whether ranks with the same box hold terms of a sum, not just copies.
    """

    shape: tuple[int, ...]
    shards: tuple[ShardMetadata, ...]
    pending_sum: bool

    def __init__(
        self, shape: Sequence[int], shards: Iterable[ShardMetadata], *, pending_sum: bool = False
    ) -> None:
        boxes = tuple(as_shards(shards))
        vars(self).update(shape=as_sizes(shape, "the shape"), shards=boxes, pending_sum=pending_sum)
        nonempty_shards(boxes, self.shape)

    def of_rank(self, rank: int) -> list[ShardMetadata]:
        """Return one rank's boxes, in the order in which it stores them."""
        return [shard for shard in self.shards if shard.rank == rank]

    def show(self) -> None:
        """Print the grid, in colour if the output is a terminal or a notebook."""
        visualize.show(self._grid())

    def __len__(self) -> int:
        return len(self.shards)

    def __iter__(self) -> Iterator[ShardMetadata]:
        return iter(self.shards)

    def __getitem__(self, position: int) -> ShardMetadata:
        return self.shards[position]

    def __str__(self) -> str:
        return visualize.as_text(self._grid())

    def __rich__(self) -> Any:
        return visualize.as_rich(self._grid())

    def _repr_html_(self) -> str:
        return visualize.as_html(self._grid())

    def _grid(self) -> LayoutTable:
        return build_table(self.shape, self.shards, self.pending_sum)
